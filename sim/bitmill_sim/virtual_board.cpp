// A board's top level, with a USB serial bridge on its UART pins.
// Arguments: the pseudo-terminal's descriptor, cycles in a bit, the share of bytes to damage, a seed.
// It runs until its standard input closes, so it cannot outlive its parent.

#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <vector>

#include "Vtop.h"

// The wire, which now and then loses a byte or flips one of its bits.
struct Noise {
  std::mt19937 random;
  std::bernoulli_distribution strikes;

  template <class Bytes>
  void carry(unsigned char byte, Bytes &to) {
    if (!strikes(random)) to.push_back(byte);
    else if (random() % 2) to.push_back(byte ^ 1 << random() % 8);
  }
};

// The bridge keeps time by its own crystal: a bit need not last a whole number of cycles.
struct Bridge {
  double bits_per_cycle;
  Noise noise;
  std::deque<unsigned char> to_board;
  std::vector<unsigned char> to_host;
  double sent = 0, received = -1;  // in bits, since the start bit began
  int sampled = 0, shifter = 0;

  bool drive() {
    if (to_board.empty()) return 1;
    bool level = (to_board.front() << 1 | 1 << 9) >> int(sent) & 1;
    if ((sent += bits_per_cycle) >= 10) sent -= 10, to_board.pop_front();
    return level;
  }

  void sample(bool level) {
    if (received < 0) {
      if (!level) received = sampled = shifter = 0;
    } else if ((received += bits_per_cycle) >= sampled + 0.5) {
      shifter |= level << sampled;
      if (++sampled < 10) return;
      if (level && !(shifter & 1)) noise.carry(shifter >> 1, to_host);
      received = -1;
    }
  }
};

int main(int, char **arguments) {
  const int terminal = atoi(arguments[1]), seed = atoi(arguments[4]);
  const double cycles_per_bit = atof(arguments[2]);
  Bridge bridge{1 / cycles_per_bit, {std::mt19937(seed), std::bernoulli_distribution(atof(arguments[3]))}};

  VerilatedContext context;
  context.randReset(2);
  context.randSeed(seed + 1);
  Vtop top(&context);
  top.rx = 1;
  auto tick = [&] {
    for (int level : {0, 1}) top.oscillator = level, top.eval();
  };
  for (int cycle = 0; cycle < 1000; cycle++) tick();
  puts("ready");
  fflush(stdout);

  // A host polls while it waits for a job, so a long silence means that the clock can rest.
  const int stretch = 1024, restful = 100000;
  for (int quiet = 0;; quiet += stretch) {
    pollfd waiting[] = {{terminal, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    poll(waiting, 2, quiet > restful ? -1 : 0);
    if (waiting[1].revents) return 0;
    unsigned char bytes[4096];
    ssize_t count = waiting[0].revents & POLLIN ? read(terminal, bytes, sizeof bytes) : 0;
    for (ssize_t index = 0; index < count; index++) bridge.noise.carry(bytes[index], bridge.to_board);

    for (int cycle = 0; cycle < stretch; cycle++) {
      if (!bridge.to_board.empty() || bridge.received >= 0) quiet = 0;
      top.rx = bridge.drive();
      tick();
      bridge.sample(top.tx);
    }
    // With no host reading, the terminal fills up and the rest is lost, as on a real port.
    if (!bridge.to_host.empty() && write(terminal, bridge.to_host.data(), bridge.to_host.size())) {
      bridge.to_host.clear();
    }
  }
}
