"""Transfers: what they can carry, and how they walk a tensor in raster order."""

from enum import Enum
from typing import Any, ClassVar, NamedTuple, Self

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data

from bitmill_hw.fabric import Logic, index_bits
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.pipeline import countdown, gate, wire
from bitmill_hw.units.unit import Unit


class Format(NamedTuple):
    """How a tensor travels: a chunk in each cycle, of `count` elements that have `bits`."""

    memory: str
    """The `key` of a tensor memory."""
    bits: int
    count: int  # type: ignore[assignment]

    @property
    def size(self) -> int:
        return self.bits * self.count

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.memory}"


class Flush(Enum):
    """After what the rest of a beat is left empty, besides the transfer's end. Each has a bit."""

    NEVER = 0
    LINE = 1
    PIXEL = 2


class Transfers(Unit):
    """The formats in which tensors can come in and go out."""

    title: ClassVar = "transfer engine"

    loads: tuple[Format, ...] = ()
    stores: tuple[Format, ...] = ()

    def widest(self, other: Self) -> Self:
        return self.model_copy(
            update={key: tuple(sorted({*ours, *getattr(other, key)})) for key, ours in self}
        )

    def logic(self, frame: Frame) -> Logic:
        walkers, address = 1 + frame.has_axi_master, index_bits(max(frame.depths.values()))
        counters = 24 + address + 2 * frame.extent_bits + frame.span_bits
        formats = (len(self.loads) + len(self.stores)) * frame.bus_bits
        read = frame.lanes * sum({x.memory: min(x.bits, 16) for x in sorted(self.stores)}.values())
        return Logic(
            adders=walkers * counters + 20,
            choices=walkers * (2 * counters + 3 * address)
            + 2 * formats
            + read * (frame.rows > 1)
            + 4 * frame.bus_bits * bool(frame.backing),
            gates=80 + 90 * (not frame.frugal),
            delays=frame.bus_bits + address + 20,
        )


class Extents(NamedTuple):
    """The widths of a transfer's fields, which the design's memories decide."""

    address: int
    chunks: int
    parts: int
    pixel: int


def transfer_layout(frame: Frame, transfers: Transfers, extents: Extents) -> data.StructLayout:
    """Return the layout of a transfer.

    A table moves as one pixel, whose slots are its words and whose chunks are their beats.
    """
    banked = frame.rows > 1
    counts = {
        "part": extents.parts,
        "chunk": extents.chunks,
        "phase": frame.span_bits * banked,
        "x": frame.extent_bits,
        "y": frame.extent_bits,
    }
    jumps = {
        "pixel": extents.pixel,
        "bank": extents.address * banked,
        "line": extents.address * banked,
    }
    fields = {
        "outward": 1,
        "memory": Memory,
        "format": range(max(len(transfers.loads), len(transfers.stores))),
        "address": extents.address,
        "counts": data.StructLayout(counts),
        "jumps": data.StructLayout(jumps),
        "flush": Flush,
        "ends": 1,
    }
    if frame.backing:
        fields |= {"backed": 1, "beats": backing_range(frame)}
    return data.StructLayout(fields)


def backing_range(frame: Frame) -> data.StructLayout:
    """Addresses of beats in the backing store."""
    return data.StructLayout(dict.fromkeys(("first", "last"), index_bits(frame.program_limit)))


class Raster:
    """A transfer's place in its tensor, which changes whenever `enable` is high.

    With `start` it goes to the first chunk, and otherwise to the next.

    Attributes
    ----------
    address, bank, part
        The chunk's slot, the bank that holds its pixel, and its number in the slot.
    slot_ends, flushes, last
        Whether it is the last of its slot, of its beat's contents, and of the transfer.
    """

    def __init__(
        self, m: Module, frame: Frame, order: Any, start: Value, enable: Value, paired: Value
    ):
        counts, jumps = order.counts, order.jumps
        self.running = Signal(name="running")
        self.address = Signal(len(order.address), reset_less=True, name="address")
        self.part = Signal(len(counts.part), reset_less=True, name="part")
        self.bank = Signal(range(frame.rows), reset_less=True, name="bank")
        pixel_ends = countdown(m, "chunk", counts.chunk, enable=enable, load=start)
        last_part = countdown(m, "part", counts.part, enable=enable, load=start | pixel_ends)
        last_x = countdown(m, "x", counts.x, enable=enable, load=start, steps=pixel_ends)
        line_ends = wire(m, pixel_ends & last_x, name="line_ends")
        last_y = countdown(m, "y", counts.y, enable=enable, load=start, steps=line_ends)
        self.slot_ends = wire(m, last_part | pixel_ends, name="slot_ends")
        self.last = wire(m, line_ends & last_y, name="last")
        lines, pixels = Value.cast(order.flush)
        self.flushes = wire(m, pixel_ends & (pixels | last_x & (lines | last_y)), name="flushes")
        m.d.sync += self.running.eq(start | self.running & ~(enable & self.last))

        jump = jumps.pixel
        if frame.rows > 1:
            restart = start | line_ends
            last_phase = countdown(
                m, "phase", counts.phase, enable=enable, load=restart, steps=pixel_ends
            )
            last_bank, turns = self.bank == frame.rows - 1, pixel_ends & last_phase
            with m.If(enable):
                m.d.sync += self.bank.eq(gate(self.bank + turns, ~(restart | turns & last_bank)))
            jump = Mux(last_x, jumps.line, Mux(last_phase & ~last_bank, jumps.bank, jump))
        with m.If(start):
            m.d.sync += self.address.eq(order.address)
        with m.Elif(enable & self.slot_ends):
            m.d.sync += self.address.eq(self.address + Mux(pixel_ends, jump, Cat(~paired, paired)))
        with m.If(enable):
            m.d.sync += self.part.eq(gate(self.part + 1, ~(start | self.slot_ends)))
