"""The call that gives a core its place in a SoC: addresses, an interrupt and memory."""

from pathlib import Path
from typing import Any

from litex.soc.integration.soc import SoC, SoCRegion

from bitmill.errors import BitmillError
from bitmill.support.arguments import checked
from bitmill_hw import registers
from bitmill_hw.design import Design
from bitmill_hw.folder import read_verilog
from bitmill_hw.litex.dram import DramPort
from bitmill_hw.litex.peripheral import Peripheral

_PAGE = 1 << registers.PAGE_BITS


@checked
def add_accelerator(soc: SoC, design: str | Path, memory_bytes: int | None = None) -> Any:
    """Add the core in a design folder to a LiteX SoC, under the design's name, and return it.

    It gets a bus region for its registers, an interrupt, and DMA for both streams. A design with
    external memory also gets a LiteDRAM port, so call `add_sdram` first.

    Parameters
    ----------
    memory_bytes
        The external memory, which is taken from the top of ``main_ram``. By default, half of that.
    """
    parameters = Design.load(design)
    read_verilog(parameters, design)
    name = parameters.name.lower()
    if hasattr(soc, name) or name in soc.bus.regions:
        raise BitmillError(
            f"the SoC already has a part named '{name}'. Give this core a name of its own: "
            "bitmill generate --name NAME."
        )
    if memory_bytes is not None and not parameters.has_axi_master:
        raise BitmillError(
            f"design '{design}' has no external memory. Leave memory_bytes out, or generate the "
            "design with --external-memory."
        )
    core = Peripheral(parameters, soc.cpu.endianness)
    if parameters.has_axi_master:
        origin = _reserve(soc, parameters, memory_bytes)
        crossbar = soc.sdram.crossbar
        port = crossbar.get_port(
            data_width=max(parameters.bus_bits, crossbar.controller.data_width)
        )
        core.dram = DramPort(core.memory, port, origin)
    soc.platform.add_source(str(Path(design, parameters.verilog_file)))
    soc.add_module(name=name, module=core)
    soc.bus.add_slave(name, core.registers, SoCRegion(size=_PAGE, cached=False))
    # Some processors have a port through which DMA sees their caches.
    masters = getattr(soc, "dma_bus", soc.bus)
    masters.add_master(f"{name}_reader", core.reader.bus)
    masters.add_master(f"{name}_writer", core.writer.bus)
    if soc.irq.enabled:
        soc.irq.add(name, use_loc_if_exists=True)
    return core


def _reserve(soc: Any, design: Design, wanted: int | None) -> int:
    """Take the core's memory out of ``main_ram``, and return the address of the DRAM's start.

    The linker and the BIOS go by the region's size, so no cache ever holds what the core writes.
    """
    if not hasattr(soc, "sdram") or "main_ram" not in soc.bus.regions:
        raise BitmillError(
            f"core '{design.name}' has external memory, and the SoC has no LiteDRAM. Call "
            "add_sdram first, or generate the design without --external-memory."
        )
    ram = soc.bus.regions["main_ram"]
    if wanted is None:
        wanted = min(ram.size // 2, design.program_limit * design.bus_bits // 8)
    kept = (ram.size - wanted) // _PAGE * _PAGE
    if wanted <= 0 or kept <= 0:
        raise BitmillError(
            f"core '{design.name}' cannot have {wanted:,} bytes of memory: main_ram has "
            f"{ram.size:,} left. Give a memory_bytes above 0 that leaves the processor 4 KiB."
        )
    for name, region in soc.bus.regions.items():
        top = ram.origin + ram.size
        if region is not ram and ram.origin + kept - region.size < region.origin < top:
            raise BitmillError(
                f"the top {wanted:,} bytes of main_ram, which core '{design.name}' would take, "
                f"hold the region '{name}'. Give a smaller memory_bytes, or move that region."
            )
    soc.add_constant(f"{design.name}_dram_base", ram.origin + kept)
    soc.add_constant(f"{design.name}_dram_size", ram.size - kept)
    ram.size = kept
    return int(ram.origin)
