// A gigabit PHY on the RGMII pins. Behind it is a UDP socket or, with frames=1, a source of frames.
#pragma once
#ifdef RGMII
#define WIRE Rgmii

#include <sys/socket.h>

#include "board.h"
#include "host_card.h"

inline Bytes frame_check(const Bytes &frame) {
  uint32_t crc = ~0u;
  for (uint8_t byte : frame) {
    crc ^= byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  crc = ~crc;
  return {char(crc), char(crc >> 8), char(crc >> 16), char(crc >> 24)};
}

class Rgmii {
  static constexpr size_t SHORTEST = 60, GAP = 12;
  // The PHY's crystal is not the board's.
  static constexpr double HALF_PERIOD = 4 * (1 - 50e-6);
  const Bytes PREAMBLE = Bytes(7, 0x55) + char(0xD5);
  Vtop &top;
  Path inward, outward;
  HostCard card;
  const bool raw;
  bool listening = false, resolving = false;
  Bytes sending, heard;
  size_t next = GAP, idle = GAP;
  double next_edge = 1;
  int low_nibble = 0;

  Bytes on_the_wire(Bytes frame) const {
    frame.resize(std::max(frame.size(), SHORTEST));
    return frame + frame_check(frame);
  }

  void drive(bool rising) {
    if (rising && next >= sending.size() + GAP && inward.due(next_edge))
      sending = PREAMBLE + inward.take(), next = 0;
    top.rgmii_rx_ctl = next < sending.size();
    // Between frames, a PHY shows the link's state on the data lines.
    top.rgmii_rx_data = top.rgmii_rx_ctl ? sending[next] >> (rising ? 0 : 4) & 15 : 0b1101;
    if (!rising && next < sending.size() + GAP) next++;
  }

  void sample(bool rising) {
    if (top.rgmii_tx_clk != rising) fail("the RGMII transmit clock does not follow the PHY's");
    if (rising) low_nibble = top.rgmii_tx_data;
    else if (top.rgmii_tx_ctl) {
      if (heard.empty() && idle < GAP) fail("the gap between two Ethernet frames is too short");
      heard += char(low_nibble | top.rgmii_tx_data << 4), idle = 0;
    } else if (idle++ == 0) {
      const size_t size = heard.size() - PREAMBLE.size() - 4;
      if (heard.size() < PREAMBLE.size() + SHORTEST + 4) fail("an Ethernet frame is too short");
      const Bytes frame = heard.substr(PREAMBLE.size(), size);
      if (heard != PREAMBLE + on_the_wire(frame)) fail("an Ethernet frame has a bad preamble or FCS");
      heard.clear();
      if (raw) outward.carry_packet(frame, next_edge);
      else if (resolving) card.learn(frame);
      else outward.carry_packet(card.unwrap(frame), next_edge);
    }
  }

 public:
  const int descriptor;

  Rgmii(Vtop &top, const Settings &settings)
      : top(top), inward(settings, 0), outward(settings, 1), card(settings),
        raw(settings["frames"]), descriptor(settings["descriptor"]) {
    top.rgmii_rx_clk = top.rgmii_rx_ctl = 0;
  }

  void start(double) {
    listening = true, resolving = !raw;
    if (resolving) sending = PREAMBLE + on_the_wire(card.arp_request()), next = 0;
  }

  void started() {
    if (resolving && !card.knows_board()) fail("the board does not answer ARP");
    resolving = false;
  }

  void run_until(double now) {
    for (; next_edge <= now; next_edge += HALF_PERIOD) {
      const bool rising = !top.rgmii_rx_clk;
      drive(rising);
      top.rgmii_rx_clk = rising;
      top.eval();
      if (listening) sample(rising);
    }
  }

  void before_cycle(double) {}

  bool busy() const {
    return !inward.empty() || next < sending.size() || !heard.empty() || !outward.empty();
  }

  void read_host(double now) {
    char bytes[16384];
    for (;;) {
      const ssize_t count = raw ? read(descriptor, bytes, sizeof bytes)
                                : card.receive(descriptor, bytes, sizeof bytes);
      if (count <= 0) return;
      const Bytes packet(bytes, count);
      inward.carry_packet(on_the_wire(raw ? packet : card.wrap(packet)), now);
    }
  }

  bool write_host(double now) {
    const bool any = outward.due(now);
    while (outward.due(now)) {
      const Bytes packet = outward.take();
      if (!raw) card.deliver(descriptor, packet);
      else [[maybe_unused]] auto _ = write(descriptor, packet.data(), packet.size());
    }
    return any;
  }

  void tell_host(const Bytes &message) {
    if (!raw) card.tell(descriptor, message);
  }
};
#endif
