"""The finisher: everything between a core's sums and the tensor memories, in one pipeline.

sum → border → offset, shift → affine → shortcut → look-up → thresholds or Δ → pool → write
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.fabric import ceil_div
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units import reader
from bitmill_hw.units.affine import AffineUnit, Lookups, Shortcut
from bitmill_hw.units.core import LOW_BITS, Core, Storage, lane_layout
from bitmill_hw.units.delta import Delta
from bitmill_hw.units.memory import fill_layout, table_ram
from bitmill_hw.units.part import Lanes, Part, Surroundings, each, later
from bitmill_hw.units.pipeline import any_of, choose, delay, delay_strobe, gate
from bitmill_hw.units.scaler import Borders, Scaler
from bitmill_hw.units.slots import Places, Timeline, drain_layout, walk_layout
from bitmill_hw.units.threshold import Thresholds
from bitmill_hw.units.vector import VALUE_BITS
from bitmill_hw.units.writer import Quantizer, Writer

_LEAST_LEAD = 5
"""The cycles by which a tag must come before the first part, for their parameters to be fetched."""


@dataclass(frozen=True, eq=False)
class Finisher:
    """The parts that a design has, and when a slot reaches each. Times count from its first tag."""

    frame: Frame
    cores: tuple[Core, ...]
    storages: dict[Memory, Storage]
    engines: int
    lead: int
    """When the sums come."""
    notice: int
    """The cycles by which a read of the value memory must be announced."""
    borders: Borders | None
    scaler: Scaler
    affine: AffineUnit | None
    shortcut: Shortcut | None
    lookups: Lookups | None
    thresholds: Thresholds | None
    delta: Delta | None
    writer: Writer

    @property
    def sum_parts(self) -> list[Part]:
        return [part for part in (self.borders, self.scaler) if part]

    @property
    def value_parts(self) -> list[Part]:
        return [part for part in (self.affine, self.shortcut, self.lookups) if part]

    @property
    def quantizers(self) -> list[Part]:
        return [part for part in (self.thresholds, self.delta) if part]

    @property
    def parts(self) -> list[Part]:
        return self.sum_parts + self.value_parts + self.quantizers

    @property
    def places(self) -> Places:
        return Places(self.frame.rows, self.borders.classes if self.borders else 1)

    @property
    def slots(self) -> int:
        return max(core.slots(self.frame) for core in self.cores)

    @property
    def drain(self) -> data.StructLayout:
        thresholds = self.thresholds
        rounds = ceil_div(thresholds.levels, thresholds.comparators) if thresholds else 1
        return drain_layout(self.slots, max(rounds, 1 + self.scaler.halves))

    @cached_property
    def ports(self) -> dict[Memory, data.StructLayout]:
        return {memory: reader.write_layout(self.frame, x) for memory, x in self.storages.items()}

    @cached_property
    def entries(self) -> dict[str, Any]:
        return {name: x for part in self.parts for name, x in part.entries(self.frame).items()}

    @cached_property
    def tables(self) -> dict[Memory, list[int]]:
        tables: dict[Memory, list[int]] = {}
        for part in self.parts:
            for memory, sections in part.tables(self.frame).items():
                tables[memory] = tables.get(memory, []) + sections
        return tables

    @cached_property
    def order(self) -> data.StructLayout:
        """Its share of an instruction."""
        fields = {"core": range(len(self.cores)), "drain": self.drain}
        for part in self.parts:
            fields |= part.fields(self.frame)
        if self._unpadded_other is not None:
            fields |= {
                "reads_other": 1,
                "other": walk_layout(self.frame.address_bits(Memory.VALUES)),
            }
        return data.StructLayout(fields | self.writer.order_fields(self.frame, self.ports))

    def _latency(self, parts: list[Any]) -> int:
        return sum(part.latency(self.frame) for part in parts if part)

    @property
    def choosing(self) -> int:
        """The cycles to choose among the cores' sums."""
        return int(not self.frame.fabric.gates_in_adders)

    @property
    def _unpadded_other(self) -> int | None:
        scaled = self.lead + self.choosing + self._latency(self.sum_parts)
        if self.affine and self.affine.multiplies:
            return scaled
        return scaled + self._latency([self.affine]) - 1 if self.shortcut else None

    @property
    def padding(self) -> int:
        """Idle stages, where parameters or a second tensor could not be asked for in time."""
        other = self._unpadded_other
        early = reader.probe_latency(self.frame) + self.notice + 2
        return max(
            0, _LEAST_LEAD - self.lead - self.choosing, 0 if other is None else early - other
        )

    @property
    def sum_time(self) -> int:
        return self.lead + self.choosing + self.padding

    @property
    def other_time(self) -> int | None:
        """The time at which the second tensor of an add or a product is read."""
        return None if self._unpadded_other is None else self._unpadded_other + self.padding

    @property
    def value_time(self) -> int:
        return self.sum_time + self._latency(self.sum_parts + self.value_parts)

    @property
    def code_time(self) -> int:
        return self.value_time + max(
            (part.latency(self.frame) for part in self.quantizers), default=0
        )


def insert_layout(finisher: Finisher, bits: dict[Memory, int]) -> data.StructLayout:
    """Return the layout of a slot that a transfer writes.

    Each memory takes `bits` of each element.
    """
    frame = finisher.frame
    fields = {
        "memory": 2,
        "rows": frame.rows,
        "address": max(port["address"].width for port in finisher.ports.values()),
    }
    slots = {x.key: data.ArrayLayout(bits.get(x, 0), frame.channels) for x in finisher.ports}
    return data.StructLayout(fields | slots)


class FinisherPipeline(wiring.Component):
    """Finishes one slot in each cycle.

    Members
    -------
    orders, starts : In
        Each engine's instruction, and a pulse before its first slot.
    slot0, sums0, … : Out, In
        For each core, the slot that it must drain, and that slot's sums.
    announce, probe, probing, words : Out, Out, Out, In
        A read of the value memory, which is announced ``notice + 1`` cycles before.
    done : Out
        For each engine, a pulse when its instruction's last result is written.
    """

    def __init__(self, finisher: Finisher, insert: data.StructLayout) -> None:
        self._finisher, frame = finisher, finisher.frame
        ports = {
            "tag": In(finisher.places.tag(finisher.engines)),
            "orders": In(data.ArrayLayout(finisher.order, finisher.engines)),
            "starts": In(finisher.engines),
            "done": Out(finisher.engines),
            "insert": In(stream.Signature(insert)),
            "announce": Out(1),
            "probe": Out(frame.address_bits(Memory.VALUES)),
            "probing": Out(1),
            "words": In(lane_layout(frame, signed(VALUE_BITS))),
        }
        for index, core in enumerate(finisher.cores):
            ports[f"slot{index}"] = Out(range(core.slots(frame)))
            ports[f"sums{index}"] = In(lane_layout(frame, core.sum_shape()))
        ports |= {f"write_{x.key}": Out(layout) for x, layout in finisher.ports.items()}
        ports |= {f"fill_{x.key}": In(fill_layout(frame, x, y)) for x, y in finisher.tables.items()}
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        finisher, frame = self._finisher, self._finisher.frame
        timeline = Timeline(m, self.tag, list(self.orders), self.starts)
        fills = {memory: getattr(self, f"fill_{memory.key}") for memory in finisher.tables}
        time = finisher.sum_time
        around = Surroundings(
            m, frame, timeline, fills, self._parameters(m, timeline, time), self._other(m, timeline)
        )
        lanes = later(m, self._sums(m, timeline), finisher.padding, "sum")
        for part in finisher.sum_parts:
            lanes, time = part.build(around, time, lanes), time + part.latency(frame)
        scaled, scaled_time = lanes, time
        lanes = each(lanes, lambda x, *_: x[:VALUE_BITS].as_signed())
        for part in finisher.value_parts:
            lanes, time = part.build(around, time, lanes), time + part.latency(frame)

        end, settled = finisher.code_time, 0
        options = {
            Quantizer.NONE: later(
                m,
                each(lanes, lambda x, *_: x[: finisher.writer.value_code_bits]),
                end - time,
                "code",
            )
        }
        if thresholds := finisher.thresholds:
            compared = self._widened(around, lanes, scaled, scaled_time)
            options[Quantizer.THRESHOLDS] = thresholds.build(around, time, compared, finisher.slots)
        if delta := finisher.delta:
            channels, rows = finisher.writer.live(around, time), timeline.tag(time).place.rows
            live = [[channel & row for channel in channels] for row in rows]
            codes, settled = delta.quantize(around, time, lanes, live, self.orders[0])
            options[Quantizer.DELTA] = later(m, codes, end - time - delta.latency(frame), "ternary")
        options = {kind: codes for kind, codes in options.items() if len(codes[0][0])} or options
        chosen = timeline.field(end, "quantizer")

        def code(_: Value, row: int, channel: int) -> Value:
            if len(options) == 1:
                return next(iter(options.values()))[row][channel]
            return any_of(gate(x[row][channel], chosen == kind) for kind, x in options.items())

        ports = {memory: getattr(self, f"write_{memory.key}") for memory in finisher.ports}
        values = later(m, lanes, end - time, "value")
        finisher.writer.build(around, end, values, each(lanes, code), ports, self.insert)
        done = gate(
            Cat(timeline.tag(end).engine == k for k in range(finisher.engines)), timeline.ends(end)
        )
        if finisher.delta:
            done = Cat(Mux(self.orders[0].settle, settled, done[0]), done[1:])
        m.d.comb += self.done.eq(done)
        return m

    def _sums(self, m: Module, timeline: Timeline) -> Lanes:
        """Return twice the sums of the slot's core, without the low bits that it drops."""
        finisher, frame = self._finisher, self._finisher.frame
        for index, core in enumerate(finisher.cores):
            tag, slot = (
                timeline.tag(finisher.lead - core.drained(frame)),
                getattr(self, f"slot{index}"),
            )
            with m.If(tag.valid & tag.slot_ends):
                m.d.sync += slot.eq(Mux(tag.tile_ends, 0, slot + 1))
        sums = [getattr(self, f"sums{index}") for index in range(len(finisher.cores))]
        core, bits = timeline.field(finisher.lead, "core"), finisher.scaler.bits

        def chosen(row: int, channel: int) -> Value:
            total = Signal(signed(bits), name="sum")
            pairs = zip(sums, finisher.cores, strict=True)
            options = [x[row][channel].shift_left(y.low_bits - LOW_BITS + 1) for x, y in pairs]
            m.d.comb += total.eq(choose(core, options))
            return delay(m, total, finisher.choosing)

        return [
            [chosen(row, channel) for channel in range(frame.channels)] for row in range(frame.rows)
        ]

    def _parameters(self, m: Module, timeline: Timeline, first: int) -> Any:
        finisher, frame = self._finisher, self._finisher.frame
        first += finisher.borders.latency(frame) if finisher.borders else 0
        address = timeline.pointer(
            first - frame.read_latency, "affines", lambda _, tag: tag.slot_ends
        )
        addresses, sections = [address], finisher.tables[Memory.AFFINES]

        def parameters(name: str, time: int) -> Any:
            while len(addresses) <= time - first:
                addresses.append(delay(m, addresses[-1]))
            index, fill = list(finisher.entries).index(name), self.fill_affines
            word = table_ram(
                m, frame, name, Memory.AFFINES, fill, addresses[time - first], sections, index
            )
            return data.ArrayLayout(finisher.entries[name], frame.channels)(word)

        return parameters

    def _other(self, m: Module, timeline: Timeline) -> Any:
        finisher, arrival = self._finisher, self._finisher.other_time
        if arrival is None:
            return None
        asked = arrival - reader.probe_latency(finisher.frame)
        tag = timeline.tag(asked - finisher.notice - 2)
        reads = tag.valid & choose(tag.engine, [order.reads_other for order in self.orders])
        m.d.sync += self.announce.eq(reads)
        m.d.comb += [
            self.probing.eq(delay_strobe(m, self.announce, finisher.notice + 1, name="probing")),
            self.probe.eq(timeline.walk(asked, "other", lambda _, tag: tag.slot_ends)),
        ]
        return lambda time: later(m, [list(row) for row in self.words], time - arrival, "other")

    def _widened(
        self, around: Surroundings, values: Lanes, scaled: Lanes, scaled_time: int
    ) -> Lanes:
        """Thresholds may compare sums of more than 16 bits, whose upper bits skip the affine."""
        finisher, time = self._finisher, self._finisher.value_time
        assert finisher.thresholds
        bits = finisher.thresholds.bits
        if bits <= VALUE_BITS:
            return values
        narrowed = around.timeline.field(time, "saturate").any()

        def widen(x: Value, row: int, channel: int) -> Value:
            upper = Signal(signed(bits), name="upper")
            around.m.d.comb += upper.eq(scaled[row][channel])
            upper = delay(around.m, upper[VALUE_BITS:], time - scaled_time, name="upper")
            return Cat(x, Mux(narrowed, x[-1].replicate(len(upper)), upper))

        return each(values, widen)
