"""The threshold units, which fold a batch norm and a quantizer into comparisons, and their pool."""

from typing import Any, ClassVar

from amaranth import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data, memory, wiring
from amaranth.lib.wiring import In, Out
from pydantic import Field

from bitmill_hw.fabric import Logic
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.core import lane_layout
from bitmill_hw.units.memory import table_ram
from bitmill_hw.units.part import Lanes, Part, Surroundings, each
from bitmill_hw.units.pipeline import below, delay
from bitmill_hw.units.slots import Move

QUANTIZER_LATENCY = 2
_PACKED_COMPARISON = 0.7
"""The LUTs for each bit, where one can compare several."""


class Thresholds(Part):
    """A code is a base, plus the comparators that fire. More levels than that take more rounds."""

    title: ClassVar = "threshold unit"
    wants: ClassVar = {
        "bits": "{}-bit thresholds",
        "code_bits": "thresholds that give {} bits",
        "levels": "{} thresholds a channel",
        "pool_bits": "max pools with {}-bit counters",
    }

    comparators: int = Field(default=1, ge=1, le=8)
    bits: int = Field(ge=1, le=34)
    code_bits: int = Field(ge=1, le=8)
    levels: int = Field(ge=1, le=1 << 16)
    """The most that a channel may have."""
    pool_bits: int = Field(default=0, ge=0, le=16)
    """Of the count of a fused max pool's positions. 0 leaves the pool out."""

    def fields(self, frame: Frame) -> dict[str, Any]:
        return {"thresholds": frame.address_bits(Memory.THRESHOLDS)}

    def entry(self) -> data.StructLayout:
        """Return the layout of a threshold.

        A comparator counts a value that reaches `level` or, if `falling`, one that does not.
        """
        comparator = data.StructLayout({"level": signed(self.bits), "falling": 1})
        return data.StructLayout(
            {
                "minimum": int(self.pool_bits > 0),
                "base": self.code_bits,
                "comparators": data.ArrayLayout(comparator, self.comparators),
            }
        )

    def tables(self, frame: Frame) -> dict[Memory, list[int]]:
        return {Memory.THRESHOLDS: [self.entry().size * frame.channels]}

    def latency(self, frame: Frame) -> int:
        return QUANTIZER_LATENCY + (self.pool_bits > 0)

    def logic(self, frame: Frame) -> Logic:
        address, pools = frame.address_bits(Memory.THRESHOLDS), self.pool_bits > 0
        comparator = (self.bits + 2) * (_PACKED_COMPARISON if frame.fabric.gates_in_adders else 1)
        return Logic(
            adders=frame.lanes * (self.comparators * comparator + self.code_bits) + address,
            choices=frame.lanes * self.code_bits * (2 + 12 * pools) + 6 * address,
            delays=frame.channels * (self.code_bits + 3) + frame.lanes * self.code_bits * 8 * pools,
        )

    def build(self, around: Surroundings, time: int, lanes: Lanes, slots: int = 1) -> Lanes:
        """Build the gateware. `slots` is the most that a tile has."""
        m, frame, timeline = around.m, around.frame, around.timeline
        address = timeline.pointer(time - frame.read_latency, "thresholds", lambda order, tag: 1)
        fill, sections = around.fills[Memory.THRESHOLDS], self.tables(frame)[Memory.THRESHOLDS]
        word = table_ram(m, frame, "thresholds", Memory.THRESHOLDS, fill, address, sections)
        entries = data.ArrayLayout(self.entry(), frame.channels)(word)
        m.submodules.threshold_units = units = ThresholdUnits(self, frame)
        tag, resumes = timeline.tag(time), Signal()
        m.d.sync += resumes.eq(tag.valid & ~tag.slot_ends)
        m.d.comb += [units.entries.eq(entries), units.resumes.eq(resumes)]
        for row, values in enumerate(lanes):
            m.d.comb += units.values[row].eq(Cat(value[: self.bits] for value in values))
        codes = [list(row) for row in units.codes]
        if not self.pool_bits:
            return codes
        minima = [delay(m, entry.minimum, QUANTIZER_LATENCY, name="minimum") for entry in entries]
        return _pooled(m, timeline.tag(time + QUANTIZER_LATENCY), slots, codes, minima)


class ThresholdUnits(wiring.Component):
    """Gives `codes` two cycles after `values`. A round that `resumes` adds to the last code."""

    def __init__(self, thresholds: Thresholds, frame: Frame) -> None:
        self._fabric = frame.fabric
        super().__init__(
            {
                "entries": In(data.ArrayLayout(thresholds.entry(), frame.channels)),
                "values": In(lane_layout(frame, signed(thresholds.bits))),
                "resumes": In(1),
                "codes": Out(lane_layout(frame, thresholds.code_bits)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        resumes = delay(m, self.resumes)
        for channel, entry in enumerate(self.entries):
            base = delay(m, entry.base, name="base")
            for values, codes in zip(self.values, self.codes, strict=True):
                fires = (
                    below(self._fabric, values[channel], x.level) == x.falling
                    for x in entry.comparators
                )
                fired = delay(m, Cat(fires), name="fired")
                code = Signal(len(base), reset_less=True)
                m.d.sync += code.eq(Mux(resumes, code, base) + sum(fired))
                m.d.comb += codes[channel].eq(code)
        return m


def _pooled(m: Module, tag: Any, slots: int, codes: Lanes, minima: list[Value]) -> Lanes:
    """Return the best code of each pool so far, a cycle later.

    Each engine's slots have their own.
    """
    slot = Signal(range(slots))
    begun = Signal(1 << len(tag.engine))
    with m.If(tag.valid & tag.slot_ends):
        m.d.sync += slot.eq(Mux(tag.tile_ends, 0, slot + 1))
    with m.If(tag.valid & tag.tile_ends):
        m.d.sync += begun.bit_select(tag.engine, 1).eq(tag.place.move == Move.POOL)
    address, bits = Cat(slot, tag.engine), len(codes[0][0])
    layout = data.ArrayLayout(data.ArrayLayout(bits, len(minima)), len(codes))
    m.submodules.pool = kept = memory.Memory(shape=layout.size, depth=1 << len(address), init=[])
    read = kept.read_port(domain="comb")
    write = kept.write_port()
    old, compares = layout(read.data), begun.bit_select(tag.engine, 1)

    def better(code: Value, row: int, channel: int) -> Value:
        stays = compares & ((old[row][channel] > code) ^ minima[channel])
        return Mux(stays, old[row][channel], code)

    best = layout(write.data)
    m.d.comb += [
        read.addr.eq(address),
        write.addr.eq(address),
        write.en.eq(tag.valid & tag.slot_ends),
        write.data.eq(Cat(Cat(row) for row in each(codes, better))),
    ]
    return [list(row) for row in delay(m, best, name="pooled")]
