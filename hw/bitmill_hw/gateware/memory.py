"""On-chip memories, and the port through which LOAD fills them a bus word at a time."""

from pathlib import Path
from typing import Any

from amaranth import ClockSignal, Instance, Module, Mux, Signal, Value
from amaranth.lib import data

from bitmill_hw import isa, timing
from bitmill_hw.design import Design, index_bits
from bitmill_hw.gateware.pipeline import delay, gate

VERILOG = Path(__file__).with_suffix(".v")
"""The RAM modules. Amaranth's own memories spell out every bit, which takes minutes."""


def instantiate(m: Module, module: str, name: str, depth: int, **connections: Any) -> None:
    m.submodules[name] = Instance(
        module, p_DEPTH=depth, p_ADDRESS_BITS=index_bits(depth), i_clk=ClockSignal(), **connections
    )


def tail_words(depth: int) -> int:
    """A few words past a whole number of blocks are a RAM of their own, which LUTs can hold."""
    blocks, rest = divmod(depth, 512)
    return rest if blocks and rest <= 128 else 0


class Ram:
    """Gives `read_data` a cycle after `read_address`. Each part of a word has its own enable."""

    def __init__(self, m: Module, name: str, depth: int, parts: int, part_bits: int) -> None:
        self.write_address, self.read_address = Signal(index_bits(depth)), Signal(index_bits(depth))
        self.write_data, self.read_data = Signal(parts * part_bits), Signal(parts * part_bits)
        self.write_enable = Signal(parts)
        self._m, self._parts, self._part_bits = m, parts, part_bits
        tail = tail_words(depth)
        if not tail:
            m.d.comb += self.read_data.eq(self._bank(name, depth, self.write_enable))
            return
        head = depth - tail
        writes_tail = self.write_address >= head
        main = self._bank(name, head, gate(self.write_enable, ~writes_tail))
        rest = self._bank(f"{name}_tail", tail, gate(self.write_enable, writes_tail))
        m.d.comb += self.read_data.eq(Mux(delay(m, self.read_address >= head), rest, main))

    def _bank(self, name: str, depth: int, enable: Value) -> Signal:
        read_data, bits = Signal.like(self.read_data), index_bits(depth)
        instantiate(
            self._m, "bitmill_ram", name, depth, p_PARTS=self._parts, p_PART_BITS=self._part_bits,
            i_write_address=self.write_address[:bits], i_write_data=self.write_data,
            i_write_enable=enable, i_read_address=self.read_address[:bits], o_read_data=read_data,
        )  # fmt: skip
        return read_data


def fill_layout(design: Design, target: isa.Memory) -> data.StructLayout:
    """A write of one beat. `beat` is one-hot, or zero for no write."""
    return data.StructLayout(
        {
            "address": isa.address_bits(design, target),
            "beat": isa.word_beats(design, target),
            "data": design.bus_bits,
        }
    )


def filled_ram(
    m: Module, name: str, depth: int, fill: Any, address: Value, beats: slice = slice(None)
) -> Signal:
    """A memory that holds some of the beats of each word; returns its read data."""
    enable = fill.beat[beats]
    ram = Ram(m, name, depth, len(enable), len(fill.data))
    m.d.comb += [
        ram.write_address.eq(fill.address),
        ram.write_data.eq(fill.data.replicate(len(enable))),
        ram.write_enable.eq(enable),
        ram.read_address.eq(address),
    ]
    return ram.read_data


def table(
    m: Module,
    design: Design,
    name: str,
    memory: isa.Memory,
    fill: Any,
    address: Value,
    beats: slice = slice(None),
) -> Any:
    """Like `filled_ram`, with two cycles from address to data: a block RAM's output is slow.

    Where flip-flops are scarcer than time, the extra register is on the narrow side.
    """
    depth = isa.depth(design, memory)
    if timing.frugal(design):
        return filled_ram(m, name, depth, fill, delay(m, address), beats)
    return delay(m, filled_ram(m, name, depth, fill, address, beats), name=name)
