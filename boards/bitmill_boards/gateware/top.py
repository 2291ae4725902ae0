"""A board's top level: the PLL, a reset, the link and the accelerator."""

from typing import Any

from amaranth import ClockDomain, ClockSignal, Instance, Module, ResetSignal, Signal
from amaranth.lib import wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out

from bitmill_boards import identity
from bitmill_boards.board import Board
from bitmill_boards.gateware.link import Link
from bitmill_boards.plan import buffers_in_luts
from bitmill_boards.pll import PLL_MODULE
from bitmill_hw.accelerator import Accelerator
from bitmill_hw.design import Design
from bitmill_hw.verilog import TOP

_RESET_BITS = 8
"""An iCE40's block RAMs read as zero for the first few microseconds."""


def core_signature(design: Design) -> wiring.Signature:
    accelerator = Accelerator(design)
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
        return Instance(TOP, *ports, i_clk=ClockSignal(), i_rst=ResetSignal())


class Top(wiring.Component):
    """It stays in reset until the PLL has been locked for a while."""

    def __init__(self, design: Design, board: Board) -> None:
        self._design, self._board = design, board
        high = {f"high{index}": Out(1, init=1) for index in range(len(board.held_high))}
        super().__init__({"oscillator": In(1), "rx": In(1), "tx": Out(1), **high})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, board = self._design, self._board
        m.domains.sync = sync = ClockDomain()
        locked, steady = Signal(), Signal()
        m.submodules.pll = Instance(
            PLL_MODULE, i_oscillator=self.oscillator, o_clock=sync.clk, o_locked=locked
        )
        m.submodules.lock = FFSynchronizer(locked, steady)
        age = Signal(_RESET_BITS + 1, reset_less=True)
        with m.If(~steady):
            m.d.sync += age.eq(0)
        with m.Elif(~age[-1]):
            m.d.sync += age.eq(age + 1)
        m.d.comb += sync.rst.eq(~age[-1])

        m.submodules.link = link = Link(
            board.divisor, design.bus_bits, board.frame_bytes, buffers_in_luts(board)
        )
        m.submodules.core = core = VerilogAccelerator(design)
        wiring.connect(m, link.registers, core.s_axi)
        wiring.connect(m, link.inputs, core.s_axis)
        wiring.connect(m, link.outputs, core.m_axis)
        stamp = Signal(32)
        m.submodules.identity = Instance(identity.MODULE, o_value=stamp)
        with m.If(link.registers.araddr == identity.ADDRESS):
            m.d.comb += link.registers.rdata.eq(stamp)
        m.d.comb += [getattr(self, f"high{index}").eq(1) for index in range(len(board.held_high))]
        m.d.comb += [link.interrupt.eq(core.interrupt), link.rx.eq(self.rx), self.tx.eq(link.tx)]
        return m
