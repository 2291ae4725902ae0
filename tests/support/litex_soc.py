"""A LiteX SoC for Verilator: a VexRiscv, LiteDRAM on a model of a chip, and a port to print on."""

import re
import subprocess
from pathlib import Path

import litex
from litedram import modules
from litedram.phy.model import SDRAMPHYModel
from litex.build.generic_platform import Pins
from litex.build.io import CRG
from litex.build.sim import SimPlatform
from litex.gen import LiteXModule
from litex.soc.integration import export
from litex.soc.integration.soc_core import SoCCore
from litex.soc.interconnect.csr import CSRStorage

from bitmill_sim.executable import verilate
from support.devices import tool

HERTZ = 100_000_000
_LITEX = Path(litex.__file__).parent / "soc"

# Prints each word that the firmware says, until it says that it has ended.
_MAIN = b"""
#include <cstdio>
#include "Vtop.h"
int main() {
  Vtop top;
  for (long cycle = 0; cycle < 1500000; cycle++) {
    for (int level : {0, 1}) top.sys_clk = level, top.eval();
    if (top.says && top.word == 0x7fffffff) return 0;
    if (top.says) printf("%d\\n", int(top.word));
  }
  return 1;
}
"""
# The variables lie in DRAM, behind both of the processor's caches.
_LAYOUT = """
INCLUDE regions.ld
SECTIONS {
  .text : { *(.start) *(.text* .rodata* .srodata*) } > rom
  .bss (NOLOAD) : { *(.sbss* .bss*) } > main_ram
  stack = ORIGIN(sram) + LENGTH(sram);
}
"""
_START = '.section .start, "ax"\nla sp, stack\ncall main\n'


class Ddr3(modules.MT41K128M16):
    nbanks, nrows, ncols = 2, 2048, 256


class Sdr(modules.MT48LC16M16):
    nbanks, nrows, ncols = 2, 2048, 256


class Soc(SoCCore):
    def __init__(self, chip=None, **options):
        pins = [("sys_clk", 0, Pins(1)), ("says", 0, Pins(1)), ("word", 0, Pins(32))]
        platform = SimPlatform("SIM", pins)
        self.crg = CRG(platform.request("sys_clk"))
        super().__init__(
            platform, HERTZ, integrated_rom_size=0x10000, integrated_rom_init=[1], with_uart=False,
            **options,
        )  # fmt: skip
        if chip:
            module = chip(HERTZ, "1:1" if chip.memtype == "SDR" else "1:4")
            self.phy = SDRAMPHYModel(module, data_width=16, clk_freq=HERTZ)
            self.add_sdram(phy=self.phy, module=module, l2_cache_size=256)
        self.host = host = LiteXModule()
        host.say = CSRStorage(32, name="say")
        self.comb += [
            platform.request("says").eq(host.say.re),
            platform.request("word").eq(host.say.storage),
        ]


def compiler(soc, folder):
    """The command for the SoC's firmware, which has no C library. Writes LiteX's headers."""
    soc.finalize()
    (folder / "generated").mkdir(exist_ok=True)
    csr_base = soc.mem_regions["csr"].origin
    texts = {
        "generated/mem.h": export.get_mem_header(soc.mem_regions),
        "generated/soc.h": export.get_soc_header(soc.constants),
        "generated/csr.h": export.get_csr_header(soc.csr_regions, soc.constants, csr_base),
        "regions.ld": export.get_linker_regions(soc.mem_regions),
        "layout.ld": _LAYOUT,
        "start.s": _START,
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    includes = folder, _LITEX / "software" / "include", _LITEX / "cores" / "cpu" / "vexriscv"
    return [
        tool("riscv64-unknown-elf-gcc"), *soc.cpu.gcc_flags.split(), "-O2", "-ffreestanding",
        "-Wall", "-Wextra", "-Werror", *(f"-I{path}" for path in includes),
    ]  # fmt: skip


def run(soc, firmware, folder):
    """The words that a C program says. It is linked without even soft floating point."""
    link = "-nostdlib", "-Tlayout.ld", "start.s", firmware
    subprocess.run([*compiler(soc, folder), *link], cwd=folder, check=True)
    extract = tool("riscv64-unknown-elf-objcopy"), "-Obinary", "a.out", "rom.bin"
    subprocess.run(extract, cwd=folder, check=True)
    output = soc.platform.get_verilog(soc, name="soc", regular_comb=False)
    for name, text in output.data_files.items():
        (folder / name).write_text(text)
    rom, size = (folder / "rom.bin").read_bytes(), soc.bus.data_width // 8
    words = (rom[k : k + size][::-1].hex() + "\n" for k in range(0, len(rom), size))
    (folder / "soc_rom.init").write_text("".join(words))
    sources = {Path(path).name: Path(path).read_bytes() for path, *_ in soc.platform.sources}
    # LiteX's comments hold the time, which would keep the simulator out of the cache.
    sources["soc.v"] = re.sub(r"(?m)^//.*", "", output.main_source).encode()
    simulator = verilate("soc", sources | {"main.cpp": _MAIN})
    return [int(word) for word in subprocess.check_output([simulator], cwd=folder).split()]
