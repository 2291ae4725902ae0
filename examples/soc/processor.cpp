// Stands in for the processor: runs firmware.c against peripheral.v in Verilator.
#include "Vtop.h"
#include "firmware.c"

static void tick(Vtop &top) {
  for (int level : {0, 1}) top.clk = level, top.eval();
}

static uint32_t cycle(void *base, bool write, uint32_t address, uint32_t value) {
  Vtop &top = *static_cast<Vtop *>(base);
  top.valid = 1, top.write = write, top.address = address, top.write_data = value;
  do tick(top);
  while (!top.ready);
  uint32_t answer = top.read_data;
  tick(top);
  top.valid = 0;
  return answer;
}

uint32_t peek(void *base, uint32_t address) { return cycle(base, false, address, 0); }
void poke(void *base, uint32_t address, uint32_t value) { cycle(base, true, address, value); }

int main() {
  Vtop top;
  top.rst = 1;
  tick(top);
  top.rst = 0;
  return firmware(&top);
}
