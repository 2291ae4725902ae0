// An SPI flash that starts in deep power-down, as an iCE40 leaves it. It holds the file flash.bin
// at the setting `address`, and is blank elsewhere.
#pragma once

#include <fstream>
#include <iterator>

#include "board.h"

inline Bytes read_file(const char *name) {
  std::ifstream file(name, std::ios::binary);
  return Bytes(std::istreambuf_iterator<char>(file), {});
}

class Flash {
  // The slowest of Winbond's W25Q and Micron's MT25Q. The delay includes the FPGA's pins.
  static constexpr double WAKE = 30e3, DESELECTED = 50, SHORTEST_PERIOD = 20, OUTPUT_DELAY = 25;
  static constexpr int RELEASE_POWER_DOWN = 0xAB, READ = 0x03;
  const Bytes contents = read_file("flash.bin");
  const uint32_t start;
  std::minstd_rand noise;
  double awake_from = 1e300, deselected_at = -1e9, rose_at = -1e9, valid_from = 1e300;
  long bits = 0;
  uint32_t shifter = 0, command = 0, address = 0;
  bool selected = false, clock = false, heard = false, output = false;

  void require(bool condition, const char *rule) const {
    if (!condition) fail(std::string("the flash's rule was broken: ") + rule);
  }

 public:
  explicit Flash(const Settings &settings) : start(settings["address"]) {}

  void see(double now, bool cs_n, bool clk, bool copi) {
    if (cs_n && selected) {
      if (command == RELEASE_POWER_DOWN && bits == 8) awake_from = std::min(awake_from, now + WAKE);
      deselected_at = now, valid_from = 1e300;
    } else if (!cs_n && !selected) {
      require(now - deselected_at >= DESELECTED, "it must stay deselected for 50 ns");
      bits = command = 0, heard = now >= awake_from;
    }
    if (!cs_n && clk && !clock) {
      require(now - rose_at >= SHORTEST_PERIOD, "a plain read allows 50 MHz");
      rose_at = now, shifter = shifter << 1 | copi;
      if (++bits == 8) {
        command = shifter & 0xFF;
        require(command == READ || command == RELEASE_POWER_DOWN, "that command could change it");
      }
      if (bits == 32) address = shifter;
    } else if (!cs_n && !clk && clock && bits >= 32 && command == READ && heard) {
      const uint32_t place = (address + (bits - 32) / 8 & 0xFFFFFF) - start;
      output = (place < contents.size() ? contents[place] : 0xFF) >> (7 - bits % 8) & 1;
      valid_from = now + OUTPUT_DELAY;
    }
    selected = !cs_n, clock = clk;
  }

  bool cipo(double now) { return now >= valid_from ? output : noise() >> 8 & 1; }
};
