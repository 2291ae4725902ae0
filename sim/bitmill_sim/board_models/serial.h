// A USB serial bridge on the UART's pins, and a pseudo-terminal behind it.
#pragma once
#ifdef SERIAL
#define WIRE Serial

#include "board.h"

// It keeps time by its own crystal: a bit need not last a whole number of cycles.
class Serial {
  static constexpr char DELIMITER = char(0xC0);
  Vtop &top;
  Path inward, outward;
  const double bits_per_cycle;
  Bytes sending, packet;
  size_t next = 0;
  double sent = 0, received = -1;  // in bits, since the start bit began
  int sampled = 0, shifter = 0;
  bool listening = false;

  bool drive(double now) {
    while (next == sending.size() && inward.due(now)) sending = inward.take(), next = 0;
    if (next == sending.size()) return 1;
    bool level = (uint8_t(sending[next]) << 1 | 1 << 9) >> int(sent) & 1;
    if ((sent += bits_per_cycle) >= 10) sent -= 10, next++;
    return level;
  }

  void sample(bool level, double now) {
    if (received < 0) {
      if (!level) received = sampled = shifter = 0;
    } else if ((received += bits_per_cycle) >= sampled + 0.5) {
      shifter |= level << sampled;
      if (++sampled < 10) return;
      if (!level || shifter & 1) fail("the UART sent a byte without its start or stop bit");
      // Whole packets go to the host, so that a heartbeat never cuts one in two.
      packet += char(shifter >> 1);
      if (packet.back() == DELIMITER) outward.carry_bytes(packet, now), packet.clear();
      received = -1;
    }
  }

  // With no host reading, the terminal fills up and the rest is lost, as on a real port.
  void put(const Bytes &bytes) { [[maybe_unused]] auto _ = write(descriptor, bytes.data(), bytes.size()); }

 public:
  const int descriptor;

  Serial(Vtop &top, const Settings &settings)
      : top(top), inward(settings, 0), outward(settings, 1),
        bits_per_cycle(settings["baud"] / settings["mhz"] / 1e6), descriptor(settings["descriptor"]) {
    top.rx = 1;
  }

  void start(double) { listening = true; }
  void started() {}
  void run_until(double) {}

  void before_cycle(double now) {
    top.rx = drive(now);
    if (listening) sample(top.tx, now);
  }

  bool busy() const {
    return !inward.empty() || next < sending.size() || received >= 0 || !outward.empty();
  }

  void read_host(double now) {
    char bytes[4096];
    if (ssize_t count = read(descriptor, bytes, sizeof bytes); count > 0)
      inward.carry_bytes(Bytes(bytes, count), now);
  }

  bool write_host(double now) {
    const bool any = outward.due(now);
    while (outward.due(now)) put(outward.take());
    return any;
  }

  void tell_host(const Bytes &message) { put(DELIMITER + message + DELIMITER); }
};
#endif
