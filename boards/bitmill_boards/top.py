"""A board's top level: the PLL, a reset, the accelerator, its memory and its link."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from amaranth import ClockDomain, ClockSignal, Const, Instance, Module, ResetSignal, Signal, Value
from amaranth.hdl import IOBufferInstance, IOPort
from amaranth.lib import wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In

import bitmill_hw
from bitmill_boards import families, identity, memories, sources
from bitmill_boards.board import Board
from bitmill_boards.pins import Port
from bitmill_boards.pll import PLL_MODULE
from bitmill_hw import verilog
from bitmill_hw.design import Design

Pads = Mapping[str, IOPort]
LinkBuilder = Callable[[Module, Pads, Any, Mapping[int, Value], Value], None]
"""Takes the core, the top level's own registers, and whether the memory is ready."""

_RESET_BITS = 8
"""An iCE40's block RAMs read as zero for the first few microseconds."""


def sense(m: Module, pad: IOPort) -> Signal:
    level = Signal(len(pad))
    m.submodules += IOBufferInstance(pad, i=level)
    return level


def drive(m: Module, pad: IOPort, level: Value) -> None:
    m.submodules += IOBufferInstance(pad, o=level)


def core_signature(design: Design) -> wiring.Signature:
    accelerator = bitmill_hw.Accelerator(design)
    accelerator._MustUse__used = True  # or Amaranth warns that it was never elaborated
    return accelerator.signature


class VerilogAccelerator(wiring.Component):
    """The ports of `Accelerator`, on an instance of the module in ``bitmill_accelerator.v``."""

    def __init__(self, design: Design) -> None:
        super().__init__(core_signature(design))

    def elaborate(self, platform: Any) -> Instance:
        ports = [
            ("i" if member.flow == In else "o", "_".join(map(str, path)), value)
            for path, member, value in self.signature.flatten(self)
        ]
        return Instance(verilog.TOP, *ports, i_clk=ClockSignal(), i_rst=ResetSignal())


class Top(wiring.Component):
    """It stays in reset until the PLL has been locked for a while. Its only ports are pads."""

    def __init__(
        self, design: Design, board: Board, link_ports: Mapping[str, Port], build_link: LinkBuilder
    ) -> None:
        assert board.pins is not None
        self._design, self._build_link = design, build_link
        self._memory = memories.used_by(board, design)
        oscillator = families.of(board).oscillator_pins(board.pins.oscillator)
        self._high = {f"high{index}": Port((pin,)) for index, pin in enumerate(board.held_high)}
        self.ports = {"oscillator": Port(oscillator, board.oscillator_mhz)}
        self.ports |= {**link_ports, **self._memory.ports(), **self._high}
        super().__init__({})

    def verilog(self) -> str:
        """Without the plain Verilog modules, which the accelerator's file has already."""
        modules = re.finditer(r"(?ms)^module .*?^endmodule\n", verilog.convert(self, sources.TOP))
        return "\n".join(x[0] for x in modules if sources.TOP in x[0].partition("(")[0])

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        pads = {name: IOPort(len(port.pins), name=name) for name, port in self.ports.items()}
        m.domains.sync = sync = ClockDomain()
        locked, steady = Signal(), Signal()
        m.submodules.pll = Instance(
            PLL_MODULE, i_oscillator=pads["oscillator"], o_clock=sync.clk, o_locked=locked
        )
        m.submodules.lock = FFSynchronizer(locked, steady)
        age = Signal(_RESET_BITS + 1, reset_less=True)
        with m.If(~steady):
            m.d.sync += age.eq(0)
        with m.Elif(~age[-1]):
            m.d.sync += age.eq(age + 1)
        resetting = Signal(init=1, reset_less=True)
        m.d.sync += resetting.eq(~age[-1])
        m.d.comb += sync.rst.eq(resetting)
        for name in self._high:
            drive(m, pads[name], Const(1))

        stamp = Signal(32)
        m.submodules.identity = Instance(identity.MODULE, o_value=stamp)
        m.submodules.core = core = VerilogAccelerator(self._design)
        ready, registers = self._memory.build(m, pads, core)
        self._build_link(m, pads, core, {identity.ADDRESS: stamp, **registers}, ready)
        return m
