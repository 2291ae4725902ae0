// A board's top level, with models of what is on its pins: WIRE, and with -DSDRAM a memory.
// Its settings are NAME=NUMBER arguments. Times are in nanoseconds.
// It runs until its standard input closes, so it cannot outlive its parent.

#include <poll.h>

#include <chrono>

#include "board.h"
#include "serial.h"
#include "rgmii.h"
#include "sdram.h"

// How long the wire must be quiet before the clock rests. A host polls while it waits for a job.
constexpr int RESTFUL_CYCLES = 2048, STRETCH_CYCLES = 256, POWER_UP_CYCLES = 1000;
constexpr int TURN_MILLISECONDS = 30;
constexpr auto HEARTBEAT = std::chrono::milliseconds(10);

int main(int count, char **arguments) {
  const Settings settings(count, arguments);
  const double half_period = 500 / settings["mhz"];
  VerilatedContext context;
  context.randReset(2);
  context.randSeed(int(settings["seed"]) + 1);
  Vtop top(&context);
  WIRE wire(top, settings);
  Memory memory(top, settings);

  double now = 0;
  auto run = [&](int cycles) {
    for (int edge = 0; edge < 2 * cycles; edge++) {
      const bool rising = edge % 2 == 0;
      wire.run_until(now += half_period);
      if (rising) wire.before_cycle(now), memory.before_cycle(now);
      top.oscillator = rising;
      top.eval();
      memory.after_edge(now);
    }
  };
  run(POWER_UP_CYCLES);
  for (wire.start(now); wire.busy();) run(RESTFUL_CYCLES);
  wire.started();
  puts("ready");
  fflush(stdout);

  auto last_beat = std::chrono::steady_clock::now();
  for (int quiet = RESTFUL_CYCLES;; quiet = wire.busy() ? 0 : quiet + STRETCH_CYCLES) {
    const bool resting = quiet >= RESTFUL_CYCLES;
    pollfd waiting[] = {{wire.descriptor, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    poll(waiting, 2, resting ? -1 : 0);
    if (waiting[1].revents) return 0;
    if (waiting[0].revents & POLLIN) wire.read_host(now), quiet = 0;
    if (auto time = std::chrono::steady_clock::now(); resting || time - last_beat > HEARTBEAT)
      wire.tell_host(STILL_SIMULATING), last_beat = time;
    run(STRETCH_CYCLES);
    // A host that has just been answered takes its turn, so that its speed does not count.
    if (wire.write_host(now) && wire.busy()) poll(waiting, 2, TURN_MILLISECONDS);
  }
}
