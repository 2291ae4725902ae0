"""On-chip memories, and the port through which a transfer fills a table a bus word at a time."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, ClockSignal, Instance, Module, Signal, Value
from amaranth.lib import data

from bitmill_hw.fabric import Bank, Ram, ceil_div, index_bits
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.pipeline import any_of, delay, gate

_NEARBY_BLOCKS = 4
"""More blocks than this lie too far apart to be chosen and written in one cycle."""

_MOST_GATHERED_BITS = 160

FILL_LATENCY = 1
"""The most cycles that `table_ram` adds to a write."""


def instantiate(m: Module, module: str, name: str, depth: int, **connections: Any) -> None:
    m.submodules[name] = Instance(
        module, p_DEPTH=depth, p_ADDRESS_BITS=index_bits(depth), i_clk=ClockSignal(), **connections
    )


class RamPorts:
    """A RAM that gives `read_data` a cycle after `read_address`. Each part of a word has its own
    write enable.

    A `registered` one takes a cycle more, and chooses among its banks only after that.
    """

    def __init__(
        self, m: Module, name: str, banks: Sequence[Bank], bits: int, part_bits: int,
        registered: bool = False,
    ) -> None:  # fmt: skip
        address_bits, parts = index_bits(banks[-1].words.stop), ceil_div(bits, part_bits)
        self.write_address = Signal(address_bits, name=f"{name}_write_address")
        self.read_address = Signal(address_bits, name=f"{name}_read_address")
        self.write_data = Signal(bits, name=f"{name}_write_data")
        self.read_data = Signal(bits, name=f"{name}_read_data")
        self.write_enable = Signal(parts, name=f"{name}_write_enable")
        outputs = []
        for index, bank in enumerate(banks):
            low, stored = index_bits(len(bank.words)), Signal(bits, name=f"{name}_stored")
            written, read = (
                address[low:] == bank.words.start >> low
                for address in (self.write_address, self.read_address)
            )
            instantiate(
                m, "bitmill_ram", f"{name}_bank{index}", len(bank.words), p_WIDTH=bits,
                p_PARTS=parts, p_PART_BITS=part_bits,
                p_STYLE="distributed" if bank.in_luts else "block",
                i_write_address=self.write_address[:low], i_write_data=self.write_data,
                i_write_enable=gate(self.write_enable, written),
                i_read_address=self.read_address[:low], o_read_data=stored,
            )  # fmt: skip
            stored = delay(m, stored, registered)
            if banks[1:]:
                stored = gate(stored, delay(m, read, 1 + registered, name=f"{name}_chosen"))
            outputs.append(stored)
        m.d.comb += self.read_data.eq(any_of(outputs))


def frame_ram(
    m: Module, frame: Frame, name: str, memory: Memory, bits: int, part_bits: int,
    registered: bool | None = None,
) -> RamPorts:  # fmt: skip
    """Return a RAM of one of the design's memories.

    By default it has the frame's `read_latency`.
    """
    banks = frame.fabric.banks(
        Ram(frame.depth(memory), bits, part_bits, memory.key in frame.in_luts)
    )
    registered = frame.read_latency > 1 if registered is None else registered
    return RamPorts(m, name, banks, bits, part_bits, registered)


def fill_layout(frame: Frame, memory: Memory, sections: Sequence[int]) -> data.StructLayout:
    """Return the layout of a write of one beat of a table's word, which has sections of the given
    widths.
    """
    return data.StructLayout(
        {
            "address": frame.address_bits(memory),
            "beat": range(sum(map(frame.beats, sections))),
            "valid": 1,
            "data": frame.bus_bits,
        }
    )


def table_part_bits(frame: Frame, bits: int) -> int:
    """Return how much of a table's word is written at once: a beat, or else all of it.

    A beat leaves a block's parity bits unused. Where that would cost a block, a narrow word is
    first gathered in flip-flops.
    """
    words, widest = frame.fabric.block_shapes[0]
    saves = ceil_div(bits, widest) < ceil_div(bits, frame.fabric.block_bits // words)
    return bits if saves and frame.bus_bits < bits <= _MOST_GATHERED_BITS else frame.bus_bits


def table_ram(
    m: Module, frame: Frame, name: str, memory: Memory, fill: Any, address: Value,
    sections: Sequence[int], section: int = 0, registered: bool | None = None,
) -> Signal:  # fmt: skip
    """Add a RAM for one section of a table's words, and return its data.

    Each section starts on a beat.
    """
    first, bits = sum(map(frame.beats, sections[:section])), sections[section]
    numbers = range(first, first + frame.beats(bits))
    enable = Cat(fill.valid & (fill.beat == number) for number in numbers)
    if len(enable) > _NEARBY_BLOCKS and not frame.frugal:
        enable = delay(m, enable, FILL_LATENCY, name=f"{name}_enable")
        fill = delay(m, fill, FILL_LATENCY, name=f"{name}_fill")
    word, part_bits = fill.data.replicate(len(enable)), table_part_bits(frame, bits)
    if part_bits > frame.bus_bits:
        earlier = Signal(len(word) - frame.bus_bits, reset_less=True, name=f"{name}_beats")
        word = Cat(earlier, fill.data)
        with m.If(enable.any()):
            m.d.sync += earlier.eq(word[frame.bus_bits :])
        enable = enable[-1]
    ram = frame_ram(m, frame, name, memory, bits, part_bits, registered)
    m.d.comb += [
        ram.write_address.eq(fill.address),
        ram.write_data.eq(word),
        ram.write_enable.eq(enable),
        ram.read_address.eq(address),
    ]
    return ram.read_data
