"""On-chip memories, and the port through which LOAD fills them a bus word at a time."""

from typing import Any

from amaranth import Cat, ClockSignal, Instance, Module, Mux, Signal, Value
from amaranth.lib import data

from bitmill_hw import isa, timing
from bitmill_hw.area import FABRICS
from bitmill_hw.design import Design, index_bits
from bitmill_hw.gateware.pipeline import delay, gate

_NEARBY_BLOCKS = 4
"""More blocks than this lie too far apart to be chosen and written in one cycle."""


def instantiate(m: Module, module: str, name: str, depth: int, **connections: Any) -> None:
    m.submodules[name] = Instance(
        module, p_DEPTH=depth, p_ADDRESS_BITS=index_bits(depth), i_clk=ClockSignal(), **connections
    )


class Ram:
    """Gives `read_data` a cycle after `read_address`. Each part of a word has its own enable.

    The last `lut_words` are held in LUTs, and the rest in block RAM.
    """

    def __init__(
        self, m: Module, name: str, depth: int, lut_words: int, parts: int, part_bits: int
    ) -> None:
        self.write_address, self.read_address = Signal(index_bits(depth)), Signal(index_bits(depth))
        self.write_data, self.read_data = Signal(parts * part_bits), Signal(parts * part_bits)
        self.write_enable = Signal(parts)
        self._m, self._parts, self._part_bits = m, parts, part_bits
        head = depth - lut_words
        if not head or not lut_words:
            m.d.comb += self.read_data.eq(self._bank(name, depth, not head, self.write_enable))
            return
        writes_tail = self.write_address >= head
        main = self._bank(name, head, False, gate(self.write_enable, ~writes_tail))
        rest = self._bank(f"{name}_tail", lut_words, True, gate(self.write_enable, writes_tail))
        m.d.comb += self.read_data.eq(Mux(delay(m, self.read_address >= head), rest, main))

    def _bank(self, name: str, depth: int, in_luts: bool, enable: Value) -> Signal:
        read_data, bits = Signal.like(self.read_data), index_bits(depth)
        instantiate(
            self._m, "bitmill_ram", name, depth, p_PARTS=self._parts, p_PART_BITS=self._part_bits,
            p_STYLE="distributed" if in_luts else "block",
            i_write_address=self.write_address[:bits], i_write_data=self.write_data,
            i_write_enable=enable, i_read_address=self.read_address[:bits], o_read_data=read_data,
        )  # fmt: skip
        return read_data


def design_ram(
    m: Module, design: Design, name: str, memory: isa.Memory, parts: int, part_bits: int
) -> Ram:
    depth = isa.depth(design, memory)
    return Ram(m, name, depth, FABRICS[design.family].lut_words(depth), parts, part_bits)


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
) -> Signal:
    """A memory that holds some of the beats of each word; returns its read data."""
    numbers = range(isa.word_beats(design, memory))[beats]
    enable = Cat(fill.valid & (fill.beat == number) for number in numbers)
    if len(enable) > _NEARBY_BLOCKS and not timing.frugal(design):
        enable, fill = delay(m, enable, name="enable"), delay(m, fill, name="fill")
    ram = design_ram(m, design, name, memory, len(enable), len(fill.data))
    m.d.comb += [
        ram.write_address.eq(fill.address),
        ram.write_data.eq(fill.data.replicate(len(enable))),
        ram.write_enable.eq(enable),
        ram.read_address.eq(address),
    ]
    return ram.read_data


def table(m: Module, design: Design, memory: isa.Memory, fill: Any, address: Value) -> Any:
    """Like `filled_ram`, with two cycles from address to data: a block RAM's output is slow.

    Where flip-flops are scarcer than time, the extra register is on the narrow side.
    """
    name = memory.name.lower()
    if timing.frugal(design):
        return filled_ram(m, design, name, memory, fill, delay(m, address))
    return delay(m, filled_ram(m, design, name, memory, fill, address), name=name)
