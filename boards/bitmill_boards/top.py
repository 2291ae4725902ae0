"""A board's top level: the PLL, a reset, the accelerator, its memory and its link."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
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
from bitmill_boards.pll import PLL_MODULE, pll_verilog
from bitmill_hw import verilog
from bitmill_hw.design import VERILOG_FILE, Design
from bitmill_hw.fabric import Area

Pads = Mapping[str, IOPort]
LinkBuilder = Callable[[Module, Pads, Any, Mapping[int, Value], Value], None]
"""Takes the core, the top level's own registers, and whether the memory is ready."""

_RESET_BITS = 8
"""An iCE40's block RAMs read as zero for the first few microseconds."""


class Shell(ABC):
    """What surrounds a core on a board: a link to a host, or all that replaces one."""

    def __init__(self, board: Board) -> None:
        self.board = board

    @abstractmethod
    def sources(self) -> tuple[str, ...]:
        """Return the names of the files that go into the bitstream, beside the core's."""

    @abstractmethod
    def files(self, design: Design) -> dict[str, str]:
        """Return the contents of the files that the tools need beside the core's, by name."""

    @abstractmethod
    def area(self) -> Area: ...

    @abstractmethod
    def seconds_to_move(self, sent: float, received: float) -> float:
        """Return the modelled time for so many bytes each way, within a long run."""


def source_names(board: Board) -> tuple[str, ...]:
    """Return the files of a `Top` that go into the bitstream."""
    return sources.PLL_FILE, sources.TOP_FILE, families.of(board).constraints_file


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


class Instantiated(wiring.Component):
    """A component's ports, on an instance of the Verilog module that was made from it."""

    def __init__(self, module: str, signature: wiring.Signature) -> None:
        self._module = module
        super().__init__(signature)

    def elaborate(self, platform: Any) -> Instance:
        ports = [
            ("i" if member.flow == In else "o", "_".join(map(str, path)), value)
            for path, member, value in self.signature.flatten(self)
        ]
        return Instance(self._module, *ports, i_clk=ClockSignal(), i_rst=ResetSignal())


def instantiated_core(design: Design) -> Instantiated:
    return Instantiated(verilog.TOP, core_signature(design))


def own_modules(component: Any, name: str) -> str:
    """Return Verilog without the plain modules, which the accelerator's file has already."""
    modules = re.finditer(r"(?ms)^module .*?^endmodule\n", verilog.convert(component, name))
    return "\n".join(x[0] for x in modules if name in x[0].partition("(")[0])


class Top(wiring.Component):
    """It stays in reset until the PLL has been locked for a while. Its only ports are pads."""

    def __init__(
        self, design: Design, board: Board, link_ports: Mapping[str, Port], build_link: LinkBuilder,
        core: Instantiated,
    ) -> None:  # fmt: skip
        assert board.pins is not None
        self._board, self._build_link, self._core = board, build_link, core
        self._memory = memories.used_by(board, design)
        oscillator = families.of(board).oscillator_pins(board.pins.oscillator)
        self._high = {f"high{index}": Port((pin,)) for index, pin in enumerate(board.held_high)}
        self.ports = {"oscillator": Port(oscillator, board.oscillator_mhz)}
        self.ports |= {**link_ports, **self._memory.ports(), **self._high}
        super().__init__({})

    def files(self, names: Sequence[str]) -> dict[str, str]:
        """Return its Verilog, and what the tools need to build it from the files with
        these names.
        """
        board, all_verilog = self._board, [VERILOG_FILE, *(x for x in names if x.endswith(".v"))]
        return {
            sources.TOP_FILE: own_modules(self, sources.TOP) + identity.VERILOG,
            sources.PLL_FILE: pll_verilog(board),
            **families.of(board).files(board, self.ports, all_verilog),
        }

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
        m.submodules.core = core = self._core
        ready, registers = self._memory.build(m, pads, core)
        self._build_link(m, pads, core, {identity.ADDRESS: stamp, **registers}, ready)
        return m
