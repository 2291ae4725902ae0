// The stand-alone module between a source of samples, a sink, and any flash and AXI4 memory.
// samples.bin has 16 bits for each sample. Each event is printed as a word and a number.

#include <deque>
#include <unordered_map>

#include "flash.h"
#ifdef WAVES
#include "verilated_vcd_c.h"
#endif

constexpr int FIRST = 1 << 8, AWAIT_IDLE = 1 << 9, RESET_CYCLES = 4;

struct Stalls {
  std::minstd_rand random;
  std::bernoulli_distribution strikes;
  bool goes() { return strikes.p() == 0 || !strikes(random); }
};

#ifdef AXI
// It answers with an error outside the `memory_bytes` from its base.
class Memory {
  static constexpr uint32_t BASE = 1 << 28, BYTES = sizeof(Vtop::m_axi_wdata), OUTSTANDING = 8;
  struct Burst {
    long due;
    uint32_t address, left;
  };
  Vtop &top;
  Stalls &stalls;
  const long latency;
  const uint32_t size;
  std::unordered_map<uint32_t, uint64_t> words;
  std::deque<Burst> reads, writes, responses;
  bool read_taken = false;

  int response(const Burst &burst) const { return burst.address - BASE < size ? 0 : 3; }

 public:
  Memory(Vtop &top, const Settings &settings, Stalls &stalls)
      : top(top), stalls(stalls), latency(settings["latency"]), size(settings["memory_bytes"]) {
    top.memory_base = BASE, top.memory_ready = 1;
    top.m_axi_arready = top.m_axi_awready = top.m_axi_wready = top.m_axi_rvalid = top.m_axi_bvalid = 0;
  }

  void before_edge(long now) {
    if (top.m_axi_arvalid && top.m_axi_arready)
      reads.push_back({now + latency, top.m_axi_araddr, top.m_axi_arlen + 1u});
    if ((read_taken = top.m_axi_rvalid && top.m_axi_rready))
      if (reads[0].address += BYTES, !--reads[0].left) reads.pop_front();
    if (top.m_axi_wvalid && top.m_axi_wready) {
      words[writes[0].address] = top.m_axi_wdata;
      if (--writes[0].left) writes[0].address += BYTES;
      else responses.push_back({now + latency, writes[0].address, 0}), writes.pop_front();
    }
    if (top.m_axi_awvalid && top.m_axi_awready)
      writes.push_back({0, top.m_axi_awaddr, top.m_axi_awlen + 1u});
    if (top.m_axi_bvalid && top.m_axi_bready) responses.pop_front();
  }

  void after_edge(long now) {
    if (read_taken || !top.m_axi_rvalid) {
      if ((top.m_axi_rvalid = !reads.empty() && reads[0].due <= now && stalls.goes())) {
        top.m_axi_rdata = words.try_emplace(reads[0].address, stalls.random()).first->second;
        top.m_axi_rresp = response(reads[0]), top.m_axi_rlast = reads[0].left == 1;
      }
    }
    if ((top.m_axi_bvalid = !responses.empty() && responses[0].due <= now))
      top.m_axi_bresp = response(responses[0]);
    top.m_axi_arready = reads.size() < OUTSTANDING && stalls.goes();
    top.m_axi_awready = writes.size() < OUTSTANDING && stalls.goes();
    top.m_axi_wready = !writes.empty() && stalls.goes();
  }
};
#else
struct Memory {
  Memory(Vtop &, const Settings &, Stalls &) {}
  void before_edge(long) {}
  void after_edge(long) {}
};
#endif

int main(int count, char **arguments) {
  const Settings settings(count, arguments);
  const double period = 1000 / settings["mhz"];
  const long patience = settings["patience"];
  VerilatedContext context;
  context.randReset(2);
  context.randSeed(int(settings["seed"]) + 1);
  context.traceEverOn(true);
  Vtop top(&context);
  Stalls stalls{std::minstd_rand(int(settings["seed"]) + 1), std::bernoulli_distribution(settings["stalls"])};
  Memory memory(top, settings, stalls);
  Flash flash(settings);
  const Bytes file = read_file("samples.bin");
  const uint16_t *next = reinterpret_cast<const uint16_t *>(file.data()), *end = next + file.size() / 2;
#ifdef WAVES
  VerilatedVcdC waves;
  top.trace(&waves, 99);
  waves.open("waves.vcd");
#endif
  auto settle = [&](bool clock, [[maybe_unused]] long cycle) {
    top.clk = clock;
    top.eval();
#ifdef WAVES
    if (top.loaded) waves.dump(10 * cycle + 5 * clock);
#endif
  };

  top.s_axis_tvalid = top.m_axis_tready = top.abandon = 0;
  bool loaded = false, failed = false, was_idle = false;
  for (long cycle = 0, deadline = settings["load"]; cycle < deadline; cycle++) {
    auto event = [&](const char *name) { printf("%s %ld\n", name, cycle), deadline = cycle + patience; };
    top.rst = cycle < RESET_CYCLES;
    settle(0, cycle);
    const bool taken = !top.rst && top.s_axis_tvalid && top.s_axis_tready;
    if (!top.rst) {
      if (top.loaded && !loaded) event("loaded"), loaded = true;
      if (top.error && !failed) event("error"), failed = true;
      if (top.dropped) event("dropped");
      if (taken && loaded) deadline = cycle + patience;
      if (taken && top.s_axis_tuser) printf("first %ld\n", cycle);
      if (top.m_axis_tvalid && top.m_axis_tready) {
        printf("value %d\n", int32_t(top.m_axis_tdata)), deadline = cycle + patience;
        if (top.m_axis_tlast) printf("best %d\n", int(top.m_axis_tuser)), event("answer"), fflush(stdout);
      }
      memory.before_edge(cycle);
    }
    const bool rests = top.idle && !was_idle && !top.rst;
    was_idle = top.idle;
    settle(1, cycle);
    memory.after_edge(cycle);
#ifdef FLASH
    flash.see(cycle * period, top.flash_cs_n, top.flash_clk, top.flash_copi);
    top.flash_cipo = flash.cipo((cycle + 1) * period);
#endif
    top.m_axis_tready = stalls.goes();
    if (taken) top.s_axis_tvalid = 0;
    if (top.rst || top.s_axis_tvalid) continue;
    if (next == end) return event("finished"), 0;
    if (*next == AWAIT_IDLE) next += rests;
    else if ((top.s_axis_tvalid = stalls.goes())) top.s_axis_tdata = *next, top.s_axis_tuser = bool(*next++ & FIRST);
  }
}
