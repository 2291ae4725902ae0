// What the models of a virtual board share.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <string>

#include "Vtop.h"

using Bytes = std::basic_string<char>;
const Bytes STILL_SIMULATING = "simulating";

// The board has broken a rule of something on its pins. The parent shows the reason.
[[noreturn]] inline void fail(const std::string &reason) {
  puts(reason.c_str());
  exit(1);
}

class Settings {
  std::map<std::string, double> values;

 public:
  Settings(int count, char **arguments) {
    for (int k = 1; k < count; k++) {
      const std::string pair = arguments[k];
      values[pair.substr(0, pair.find('='))] = atof(arguments[k] + pair.find('=') + 1);
    }
  }
  double operator[](const std::string &name) const { return values.at(name); }
};

// One direction between the host's program and the board's pins. It takes half a round trip.
class Path {
  std::multimap<double, Bytes> travelling;
  std::mt19937 random;
  std::bernoulli_distribution strikes;
  const double latency;

 public:
  Path(const Settings &settings, int direction)
      : random(2 * int(settings["seed"]) + direction),
        strikes(settings["faults"]),
        latency(settings["round_trip"] / 2) {}

  bool empty() const { return travelling.empty(); }
  bool due(double now) const { return !empty() && travelling.begin()->first <= now; }
  Bytes take() { return std::move(travelling.extract(travelling.begin()).mapped()); }

  // A fault loses a byte, or flips one of its bits.
  void carry_bytes(const Bytes &bytes, double now) {
    Bytes left;
    for (char byte : bytes)
      if (!strikes(random)) left += byte;
      else if (random() % 2) left += char(byte ^ 1 << random() % 8);
    travelling.emplace(now + latency, left);
  }

  // A fault in any byte flips a bit, or has the whole packet lost, repeated or overtaken.
  void carry_packet(Bytes packet, double now) {
    const double delay = 20000 + 2 * latency;
    double arrival = now + latency;
    for (char &byte : packet) {
      if (strikes.p() == 0) break;
      if (!strikes(random)) continue;
      switch (random() % 4) {
        case 0: return;
        case 1: byte ^= 1 << random() % 8; break;
        case 2: travelling.emplace(arrival + delay * (random() % 4), packet); break;
        case 3: arrival += delay;
      }
    }
    travelling.emplace(arrival, packet);
  }
};
