"""On-chip memories, and the port through which LOAD fills them a bus word at a time."""

from typing import Any

from amaranth import Module, Value
from amaranth.lib import data, memory

from bitmill_hw import isa
from bitmill_hw.design import Design
from bitmill_hw.gateware.pipeline import delay


def ram(m: Module, name: str, width: int, depth: int) -> memory.Memory:
    """A memory that is never read at an address being written, so it needs no collision logic."""
    block = memory.Memory(shape=width, depth=depth, init=[], attrs={"no_rw_check": 1})
    m.submodules[name] = block
    return block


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
) -> Any:
    """A memory that holds some of the beats of each word; returns its read port."""
    enable = fill.beat[beats]
    block = ram(m, name, len(enable) * len(fill.data), depth)
    write, read = block.write_port(granularity=len(fill.data)), block.read_port()
    m.d.comb += [
        write.addr.eq(fill.address),
        write.data.eq(fill.data.replicate(len(enable))),
        write.en.eq(enable),
        read.addr.eq(address),
    ]
    return read


def read_late(m: Module, port: Any, width: int) -> Value:
    """A read port's data, registered at once: a block RAM's output is slow."""
    return delay(m, port.data[:width], name="read_data")
