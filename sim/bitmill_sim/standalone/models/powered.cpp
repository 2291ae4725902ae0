// A stand-alone board from power-up, with its flash, its memory, and a camera or a sender on the
// UART. frames.bin has their bytes. Each event is printed as a word, a time and a number.

#include "flash.h"
#include "sdram.h"

static bool flash_clock;
extern "C" void configuration_clock(unsigned char level) { flash_clock = level; }

// What both sources know: their frames, and how many answers have begun and ended on the UART.
struct Show {
  const size_t frame_bytes;
  const double loaded;
  size_t shown = 0, begun = 0, ended = 0;
  const Bytes frames = read_file("frames.bin");

  bool wanted(double time) const { return time >= loaded && ended == shown && !over(); }
  bool over() const { return shown * frame_bytes >= frames.size(); }
};

#ifdef CAMERA
// It begins a frame when one is wanted or, running freely, repeats the first until an answer begins.
class Source {
  static constexpr int LINE_GAP = 24, SYNC_LINES = 3, FRAME_GAP = 10;
  Vtop &top;
  Show &show;
  const int line_bytes, lines;
  const double half_period;
  const bool freely;
  std::minstd_rand noise;
  double next_edge = 0;
  int x = 0, y = 0;

 public:
  Source(Vtop &top, const Settings &settings, Show &show)
      : top(top), show(show), line_bytes(settings["line_bytes"]), lines(show.frame_bytes / line_bytes),
        half_period(500 / settings["pixel_mhz"]), freely(settings["free_running"]) {
    top.camera_pclk = top.camera_href = top.camera_vsync = 0;
  }

  void run_until(double time) {
    for (; next_edge < time; next_edge += half_period) {
      if (!(top.camera_pclk = !top.camera_pclk)) {
        top.camera_vsync = y < SYNC_LINES;
        top.camera_href = y >= FRAME_GAP && x < line_bytes && !show.over();
        const size_t place = show.shown * show.frame_bytes + (y - FRAME_GAP) * line_bytes + x;
        top.camera_data = top.camera_href ? show.frames[place] : noise();
        if (x || y || freely || show.wanted(time)) x++;
        if (x == line_bytes + LINE_GAP) x = 0, y++;
        if (y == FRAME_GAP + lines) y = 0, show.shown += (show.begun || !freely) && !show.over();
      }
      top.eval();
    }
  }
};
#else
// It sends a frame when one is wanted: once the model has had time to load, and after each answer.
class Source {
  Vtop &top;
  Show &show;
  const double bit;
  double began = -1;

 public:
  Source(Vtop &top, const Settings &settings, Show &show)
      : top(top), show(show), bit(1e9 / settings["baud"]) {
    top.rx = 1;
  }

  void run_until(double time) {
    if (began < 0) {
      if (show.wanted(time)) began = time;
    } else if (const size_t bits = (time - began) / bit; bits < 10 * show.frame_bytes) {
      const uint8_t byte = show.frames[show.shown * show.frame_bytes + bits / 10];
      top.rx = (byte << 1 | 1 << 9) >> bits % 10 & 1;
    } else {
      began = -1, show.shown++;
    }
  }
};
#endif

int main(int count, char **arguments) {
  const Settings settings(count, arguments);
  const double half_period = 500 / settings["mhz"], bit = 1e9 / settings["baud"];
  const double patience = settings["patience"], settling = settings["settling"];
  VerilatedContext context;
  context.randReset(2);
  context.randSeed(int(settings["seed"]) + 1);
  Vtop top(&context);
  Show show{size_t(settings["frame_bytes"]), settings["load"]};
  Source source(top, settings, show);
  Memory memory(top, settings);
  Flash flash(settings);

  double now = 0, deadline = settings["load"] + patience, start_bit = -1;
  int sampled = 0, shifter = 0;
  long leds = -1;
  for (bool rising = true, over = false; now < deadline; rising = !rising) {
    source.run_until(now += half_period);
    if (rising) memory.before_cycle(now);
#ifdef FLASH_CS_N
    top.flash_cipo = flash.cipo(now);
#endif
    top.oscillator = rising;
    top.eval();
    memory.after_edge(now);
    if (!rising) continue;
#ifdef FLASH_CLK
    flash_clock = top.flash_clk;
#endif
#ifdef FLASH_HOLD_N
    if (!top.flash_hold_n) fail("the flash is held");
#endif
#ifdef FLASH_CS_N
    flash.see(now, top.flash_cs_n, flash_clock, top.flash_copi);
#endif
#ifdef LEDS
    if (top.leds != leds) printf("leds %.0f %ld\n", now, leds = top.leds);
#endif
    if (show.over() && !over) over = true, deadline = now + settling;
    if (start_bit < 0) {
      if (!top.tx) start_bit = now, sampled = shifter = 0, show.begun = show.ended + 1;
    } else if (now - start_bit >= (sampled + 0.5) * bit) {
      shifter |= top.tx << sampled;
      if (++sampled < 10) continue;
      if (!top.tx || shifter & 1) fail("the UART sent a byte without its start or stop bit");
      printf("byte %.0f %d\n", now, shifter >> 1 & 0xFF);
      show.ended += (shifter >> 1 & 0xFF) == '\n', start_bit = -1;
      deadline = now + (over ? settling : patience);
    }
  }
}
