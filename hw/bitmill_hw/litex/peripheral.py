"""The core's Verilog as a LiteX module, with DMA on both of its streams."""

import re
from typing import Any

from amaranth.lib import wiring
from litex.gen import LiteXModule
from litex.soc.cores.dma import WishboneDMAReader, WishboneDMAWriter
from litex.soc.interconnect import axi, stream, wishbone
from litex.soc.interconnect.csr_eventmanager import EventManager, EventSourceProcess
from migen import ClockSignal, Instance, ResetInserter, ResetSignal, Signal

from bitmill_hw.design import Design
from bitmill_hw.naming import renamed
from bitmill_hw.units.backing import axi_master
from bitmill_hw.units.control import AXI_LITE
from bitmill_hw.verilog import TOP

_DMA_BITS = 32
_OUTPUT_WORDS = 16
_UNSWAPPED = "big"
"""The endianness for which LiteX's DMA leaves a word's bytes as the processor sees them."""


class Peripheral(LiteXModule):
    """A core in the ``sys`` domain. Disabling a DMA engine drops whatever words it holds.

    Attributes
    ----------
    registers
        The core's AXI4-Lite slave.
    reader, writer
        The DMA engines of the input and the output stream.
    memory
        The core's AXI4 master, in designs that have it.
    ev
        Its event ``done`` comes when a job has ended and its last output is in memory.
    """

    def __init__(self, design: Design, endianness: str) -> None:
        self.registers = axi.AXILiteInterface(data_width=32)
        ports = _axi_ports("s_axi", AXI_LITE.flip(), self.registers)
        if design.has_axi_master:
            self.memory = axi.AXIInterface(data_width=design.bus_bits)
            ports |= _axi_ports("m_axi", axi_master(design), self.memory)
        ports |= self._input(design.bus_bits, endianness == "big")
        ports |= self._output(design.bus_bits, endianness == "big")
        self.ev = EventManager()
        self.ev.done = EventSourceProcess(name="done", edge="rising")
        self.ev.finalize()
        ended = Signal()
        self.comb += self.ev.done.trigger.eq(ended & (self.outputs.level == 0))
        self.specials += Instance(
            renamed(TOP, design.name), i_clk=ClockSignal(), i_rst=ResetSignal(), o_interrupt=ended,
            **ports,
        )  # fmt: skip

    def _input(self, bits: int, reverse: bool) -> dict[str, Any]:
        bus = wishbone.Interface(data_width=_DMA_BITS)
        self.reader = reader = ResetInserter()(WishboneDMAReader(bus, _UNSWAPPED, with_csr=True))
        self.widener = widener = ResetInserter()(stream.Converter(_DMA_BITS, bits, reverse))
        self.comb += [
            reader.reset.eq(~reader.enable),
            widener.reset.eq(~reader.enable),
            reader.source.connect(widener.sink),
        ]
        return {
            "i_s_axis_tdata": widener.source.data,
            "i_s_axis_tlast": widener.source.last,
            "i_s_axis_tvalid": widener.source.valid,
            "o_s_axis_tready": widener.source.ready,
        }

    def _output(self, bits: int, reverse: bool) -> dict[str, Any]:
        self.writer = writer = WishboneDMAWriter(
            wishbone.Interface(data_width=_DMA_BITS), _UNSWAPPED
        )
        writer.add_ctrl(ready_on_idle=0)
        writer.add_csr()
        self.outputs = outputs = ResetInserter()(stream.SyncFIFO([("data", bits)], _OUTPUT_WORDS))
        self.narrower = narrower = ResetInserter()(stream.Converter(bits, _DMA_BITS, reverse))
        source = stream.Endpoint([("data", bits)])
        self.comb += [
            outputs.reset.eq(~writer.enable),
            narrower.reset.eq(~writer.enable),
            outputs.sink.data.eq(source.data),
            outputs.sink.valid.eq(source.valid),
            source.ready.eq(outputs.sink.ready & writer.enable),
            outputs.source.connect(narrower.sink),
            narrower.source.connect(writer.sink),
        ]
        return {
            "o_m_axis_tdata": source.data,
            "o_m_axis_tlast": source.last,
            "o_m_axis_tvalid": source.valid,
            "i_m_axis_tready": source.ready,
        }


def _axi_ports(prefix: str, signature: wiring.Signature, bus: Any) -> dict[str, Any]:
    """Join ports such as ``s_axi_awaddr`` to LiteX's signals, such as ``bus.aw.addr``."""
    ports = {}
    for name, member in signature.members.items():
        _, channel, field = re.split("^(aw|ar|w|r|b)", name)
        signal = getattr(getattr(bus, channel), field)[: member.shape]
        ports[f"{'o' if member.flow == wiring.Out else 'i'}_{prefix}_{name}"] = signal
    return ports
