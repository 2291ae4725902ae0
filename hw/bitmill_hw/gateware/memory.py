"""On-chip memories, and the port through which LOAD fills them a bus word at a time."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, ClockSignal, Instance, Module, Signal, Value
from amaranth.lib import data

from bitmill_hw import isa, timing
from bitmill_hw.area import FABRICS, Bank
from bitmill_hw.design import Design, index_bits
from bitmill_hw.gateware.pipeline import any_of, delay, gate

_NEARBY_BLOCKS = 4
"""More blocks than this lie too far apart to be chosen and written in one cycle."""


def instantiate(m: Module, module: str, name: str, depth: int, **connections: Any) -> None:
    m.submodules[name] = Instance(
        module, p_DEPTH=depth, p_ADDRESS_BITS=index_bits(depth), i_clk=ClockSignal(), **connections
    )


class Ram:
    """Gives `read_data` a cycle after `read_address`. Each part of a word has its own enable.

    A block RAM's output is slow, so a `registered` one takes a cycle more, and chooses among its
    banks only after that.
    """

    def __init__(
        self, m: Module, name: str, banks: Sequence[Bank], parts: int, part_bits: int,
        registered: bool = False,
    ) -> None:  # fmt: skip
        bits = index_bits(banks[-1].words.stop)
        self.write_address, self.read_address = Signal(bits), Signal(bits)
        self.write_data, self.read_data = Signal(parts * part_bits), Signal(parts * part_bits)
        self.write_enable = Signal(parts)
        outputs = []
        for index, bank in enumerate(banks):
            low, stored = index_bits(len(bank.words)), Signal.like(self.read_data)
            written, read = (
                address[low:] == bank.words.start >> low
                for address in (self.write_address, self.read_address)
            )
            instantiate(
                m, "bitmill_ram", f"{name}_bank{index}", len(bank.words), p_PARTS=parts,
                p_PART_BITS=part_bits, p_STYLE="distributed" if bank.in_luts else "block",
                i_write_address=self.write_address[:low], i_write_data=self.write_data,
                i_write_enable=gate(self.write_enable, written),
                i_read_address=self.read_address[:low], o_read_data=stored,
            )  # fmt: skip
            stored = delay(m, stored, registered, name=name)
            outputs.append(gate(stored, delay(m, read, 1 + registered)) if banks[1:] else stored)
        m.d.comb += self.read_data.eq(any_of(outputs))


def design_ram(
    m: Module, design: Design, name: str, memory: isa.Memory, parts: int, part_bits: int,
    registered: bool,
) -> Ram:  # fmt: skip
    banks = FABRICS[design.family].banks(isa.depth(design, memory), memory.name in design.in_luts)
    return Ram(m, name, banks, parts, part_bits, registered)


def fill_layout(design: Design, target: isa.Memory) -> data.StructLayout:
    """A write of one beat of a word."""
    return data.StructLayout(
        {
            "address": isa.address_bits(design, target),
            "beat": range(isa.word_beats(design, target)),
            "valid": 1,
            "data": design.bus_bits,
        }
    )


def filled_ram(
    m: Module,
    design: Design,
    name: str,
    memory: isa.Memory,
    fill: Any,
    address: Value,
    beats: slice = slice(None),
    registered: bool = False,
) -> Signal:
    """A memory that holds some of the beats of each word; returns its read data."""
    numbers = range(isa.word_beats(design, memory))[beats]
    enable = Cat(fill.valid & (fill.beat == number) for number in numbers)
    if len(enable) > _NEARBY_BLOCKS and not timing.frugal(design):
        enable, fill = delay(m, enable, name="enable"), delay(m, fill, name="fill")
    ram = design_ram(m, design, name, memory, len(enable), len(fill.data), registered)
    m.d.comb += [
        ram.write_address.eq(fill.address),
        ram.write_data.eq(fill.data.replicate(len(enable))),
        ram.write_enable.eq(enable),
        ram.read_address.eq(address),
    ]
    return ram.read_data


def table(m: Module, design: Design, memory: isa.Memory, fill: Any, address: Value) -> Any:
    """Like `filled_ram`, with two cycles from address to data.

    Where flip-flops are scarcer than time, the extra register is on the narrow side.
    """
    name = memory.name.lower()
    if timing.frugal(design):
        return filled_ram(m, design, name, memory, fill, delay(m, address))
    return filled_ram(m, design, name, memory, fill, address, registered=True)
