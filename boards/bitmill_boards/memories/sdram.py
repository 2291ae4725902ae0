"""SDRAM beside an ECP5, behind the core's AXI4 master."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from amaranth import ClockSignal, Const, Module, Value
from amaranth.lib import wiring

from bitmill.errors import MismatchError
from bitmill_boards.board import Board
from bitmill_boards.families import ecp5
from bitmill_boards.memories.base import Memory
from bitmill_boards.memories.gateware.controller import CAS_LATENCY, Controller, Geometry
from bitmill_boards.memories.gateware.port import AxiPort
from bitmill_boards.memories.gateware.self_test import SelfTest
from bitmill_boards.pins import LONGEST_DELAY_NS, Port, Sdram
from bitmill_hw.design import Backing
from bitmill_hw.fabric import Area
from bitmill_hw.registers import Register

FAULTS_ADDRESS = 0x38
"""The register with the data bits that failed the self-test."""

_LOST_CYCLES = 0.15
"""For each beat, to refreshes and changes of row."""
_LUTS = 900
_WINDOW_CENTRE_NS = 8.75
"""From a clock edge in the FPGA to the middle of the data that it calls for, less half a period.

It is the mean of the chip's access and hold times, and an estimate of 4.5 ns for the way there
and back.
"""
_SLOW_PERIOD_NS = 16


class Clocking(NamedTuple):
    """How the chip's clock lies against the core's, so that a rising edge can sample its data."""

    inverted: bool
    delay_ns: float

    @classmethod
    def at(cls, mhz: float) -> "Clocking":
        period = 1000 / mhz
        if period > _SLOW_PERIOD_NS:
            return cls(False, LONGEST_DELAY_NS)
        return cls(True, min(max(period - _WINDOW_CENTRE_NS, 0), LONGEST_DELAY_NS))

    @property
    def read_latency(self) -> int:
        """The cycles from a command at the controller to its data there."""
        return CAS_LATENCY + 1 + self.inverted


class SdramMemory(Memory):
    def __init__(self, board: Board, chip: Sdram) -> None:
        super().__init__(board)
        self._chip = chip
        widths = (len(chip.sites(name)) for name in ("dq", "ba", "a"))
        self.geometry = Geometry(board.bus_bits, chip.column_bits, *widths)
        self.clocking = Clocking.at(board.clock_mhz)

    def __str__(self) -> str:
        return f"{self._chip.bits >> 23} MiB SDRAM"

    def backing(self) -> Backing:
        words, cycles = self._chip.bits // self.board.bus_bits, self.geometry.burst + _LOST_CYCLES
        return Backing(kind="axi", words=words, cycles_per_beat=cycles)

    def area(self) -> Area:
        return Area(_LUTS * (32 + self.board.bus_bits) // 64, 0, 0, 0)

    def ports(self) -> dict[str, Port]:
        return self._chip.ports("sdram")

    def build(
        self, m: Module, pads: Mapping[str, Any], core: Any
    ) -> tuple[Value, dict[int, Value]]:
        geometry, clocking, axi = self.geometry, self.clocking, core.m_axi.signature
        m.submodules.memory_test = test = SelfTest(axi, geometry.address_bits)
        m.submodules.memory_port = port = AxiPort(axi, geometry)
        m.submodules.sdram = sdram = Controller(
            geometry, self.board.clock_mhz, clocking.read_latency
        )
        wiring.connect(m, core.m_axi, test.core)
        wiring.connect(m, test.memory, port.axi)
        wiring.connect(m, port.native, sdram.native)

        high, low = Const(not clocking.inverted, 1), Const(clocking.inverted, 1)
        ecp5.ddr_output(m, pads["sdram_clk"], ClockSignal(), high, low, clocking.delay_ns)
        outputs = {
            "ras_n": sdram.command[2], "cas_n": sdram.command[1], "we_n": sdram.command[0],
            "a": sdram.address, "ba": sdram.bank, "cke": Const(1), "cs_n": Const(0),
            "dqm": sdram.starting.replicate(4),
        }  # fmt: skip
        for name, value in outputs.items():
            if f"sdram_{name}" in pads:
                ecp5.registered_output(m, pads[f"sdram_{name}"], value)
        sampled = ecp5.registered_bus(m, pads["sdram_dq"], sdram.write_data, sdram.floating)
        m.d.comb += sdram.read_data.eq(sampled)
        return test.done, {FAULTS_ADDRESS: test.faults}

    def prepare(self, link: Any) -> bool:
        link.write(Register.MEMORY_BASE, 0)
        if faults := link.read(FAULTS_ADDRESS):
            width = self.geometry.data_bits
            lines = sorted({bit % width for bit in range(faults.bit_length()) if faults >> bit & 1})
            where = (
                f"on DQ{', DQ'.join(map(str, lines))}" if len(lines) < width else "on every line"
            )
            raise MismatchError(
                f"the SDRAM of board '{self.board.name}' failed its test, {where}. Check the "
                "board's revision against --board. If that is right, try a lower --clock."
            )
        return True
