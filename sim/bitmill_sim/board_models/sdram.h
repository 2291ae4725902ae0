// Single-data-rate SDRAM on the board's pins. It fails on any broken timing, or a missed refresh.
#pragma once

#include "board.h"

#ifndef SDRAM
struct Memory {
  Memory(Vtop &, const Settings &) {}
  void before_cycle(double) {}
  void after_edge(double) {}
};
#else

#include <deque>
#include <unordered_map>

class Memory {
  // Micron's MT48LC16M16 at its slowest grade, and ISSI's longer tWR and tRFC.
  static constexpr double POWER_UP = 200e3, RP = 20, RCD = 20, WR = 20, RFC = 70, RRD = 15;
  static constexpr double RAS = 44, RAS_MOST = 100e3, RC = 66, REFRESH = 64e6 / 8192;
  static constexpr double ACCESS = 6, HOLD = 2.5;
  // The way out of the FPGA and back may be anywhere between these, so data must suit both.
  static constexpr double SHORTEST_TRIP = 3.5, LONGEST_TRIP = 5.5;
  static constexpr int POSTPONED_REFRESHES = 8, NEVER = -1000000;
  enum { MODE, AUTO_REFRESH, PRECHARGE, ACTIVATE, WRITE, READ, BURST_STOP, NOTHING };

  struct Bank {
    int row = 0;  // or -1 once it is precharged
    double activated = NEVER, precharged = NEVER, written = NEVER;
  } banks[4];
  struct Output {
    double from, until;
    uint32_t value;
  };

  Vtop &top;
  const double period, clock_delay;
  const uint32_t columns, data_mask, stuck;
  std::mt19937 random;
  std::unordered_map<uint32_t, uint32_t> cells;
  std::deque<Output> outputs;
  double now = 0, refreshed = NEVER, any_activated = NEVER, configured = NEVER, bus_free = 0;
  long refreshes = 0, owed_from = 0;
  int burst = 0, latency = 0, left = 0, bank = 0;
  uint32_t address = 0;
  bool clock = 1, writing = false;

  void require(bool condition, const char *rule) const {
    if (!condition) fail("the SDRAM's rule was broken after " + std::to_string(long(now)) + " ns: " + rule);
  }
  void wait(double since, double least, const char *rule) const {
    require(now - since > least - 0.001, rule);
  }

  void require_idle() const {
    for (const Bank &each : banks) {
      require(each.row < 0, "every bank must be precharged first");
      wait(each.precharged, RP, "tRP");
    }
  }

  void obey(int command) {
    Bank &chosen = banks[top.sdram_ba];
    const bool all = top.sdram_a >> 10 & 1;
    wait(0, POWER_UP, "200 us must pass after power-up");
    wait(refreshed, RFC, "tRFC");
    wait(configured, 2 * period, "tMRD");
    require(left == 0, "a burst was cut short");
    switch (command) {
      case MODE:
        require_idle();
        require(refreshes >= 8, "eight refreshes must precede the mode");
        require((top.sdram_a & ~0x13) == 0x20 && !top.sdram_ba, "the mode is not a sequential burst");
        burst = 1 << (top.sdram_a & 3), latency = top.sdram_a >> 4;
        require(latency == 3 || period >= 10, "CAS latency 2 allows 100 MHz");
        configured = now, owed_from = refreshes;
        break;
      case AUTO_REFRESH:
        require_idle();
        refreshed = now, refreshes++;
        break;
      case PRECHARGE:
        for (Bank &each : banks) {
          if (!all && &each != &chosen) continue;
          wait(each.activated, RAS, "tRAS");
          wait(each.written, std::max(WR, 2 * period), "tWR");
          each.row = -1, each.precharged = now;
        }
        break;
      case ACTIVATE:
        require(burst, "the mode must be set first");
        require(chosen.row < 0, "a bank with an open row was activated");
        wait(chosen.precharged, RP, "tRP");
        wait(chosen.activated, RC, "tRC");
        wait(any_activated, RRD, "tRRD");
        chosen.row = top.sdram_a, any_activated = chosen.activated = now;
        break;
      case READ:
      case WRITE:
        require(burst && chosen.row >= 0, "a bank with no open row was accessed");
        require(!all, "automatic precharge is not modelled");
        require(top.sdram_a % burst == 0, "a burst must be aligned, or it wraps");
        wait(chosen.activated, RCD, "tRCD");
        bank = top.sdram_ba, writing = command == WRITE, left = burst;
        address = (chosen.row * 4 + bank) * columns + top.sdram_a % columns;
        break;
      default: require(false, "burst stop is not modelled");
    }
  }

  void move() {
    if (writing) {
      require((top.sdram_dq__en & data_mask) == data_mask, "the data lines float in a write");
      cells[address] = top.sdram_dq__out, banks[bank].written = now;
    } else {
      const double launched = now + (latency - 1) * period;
      bus_free = launched + period + ACCESS + LONGEST_TRIP;
      outputs.push_back({launched + ACCESS + LONGEST_TRIP, launched + period + HOLD + SHORTEST_TRIP,
                         cells.try_emplace(address, random()).first->second});
    }
#ifdef SDRAM_DQM
    require(!top.sdram_dqm, "data is masked");
#endif
    address++, left--;
  }

 public:
  Memory(Vtop &top, const Settings &settings)
      : top(top), period(1000 / settings["mhz"]), clock_delay(settings["clock_delay"]),
        columns(1 << int(settings["column_bits"])), data_mask((1ull << int(settings["data_bits"])) - 1),
        stuck(settings["stuck"]), random(int(settings["seed"])) {}

  // Outside the window in which they are valid, the data lines hold noise.
  void before_cycle(double time) {
    while (!outputs.empty() && outputs.front().until < time) outputs.pop_front();
    const bool valid = !outputs.empty() && outputs.front().from <= time;
    top.sdram_dq = ((valid ? outputs.front().value : random()) | stuck) & data_mask;
  }

  void after_edge(double time) {
    const bool rose = top.sdram_clk && !clock;
    clock = top.sdram_clk, now = time + clock_delay;
    if (time < 10 * period) return;  // the registers at the pins start at random
    require(!top.sdram_dq__en || time >= bus_free, "both sides drive the data lines");
    if (!rose) return;
    int command = top.sdram_ras_n << 2 | top.sdram_cas_n << 1 | top.sdram_we_n;
#ifdef SDRAM_CS_N
    if (top.sdram_cs_n) command = NOTHING;
#endif
#ifdef SDRAM_CKE
    require(top.sdram_cke, "the clock is disabled");
#endif
    if (command != NOTHING) obey(command);
    if (left) move();
    if (!burst) return;
    require(refreshes - owed_from + POSTPONED_REFRESHES >= (now - configured) / REFRESH, "a refresh was missed");
    for (const Bank &each : banks) require(each.row < 0 || now - each.activated < RAS_MOST, "a row stayed open too long");
  }
};
#endif
