"""The finisher's last part, which writes its results, and a transfer's, to the tensor memories."""

from enum import Enum
from typing import Any, ClassVar

from amaranth import Cat, Const, Mux, Signal, Value
from amaranth.lib import data
from pydantic import Field

from bitmill_hw.fabric import Logic
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.part import Lanes, Surroundings, each
from bitmill_hw.units.pipeline import delay, delay_strobe, gate, register
from bitmill_hw.units.slots import Move, walk_layout
from bitmill_hw.units.unit import Unit
from bitmill_hw.units.vector import VALUE_BITS


class Quantizer(Enum):
    """Where a slot's codes come from."""

    NONE = 0
    """The value is a code already."""
    THRESHOLDS = 1
    DELTA = 2


class Writer(Unit):
    """Writes a slot's codes to the code or byte memory, and its values to the value memory."""

    title: ClassVar = "writer"
    wants: ClassVar = {
        "value_code_bits": "{}-bit results from an affine or a move",
        "decodes": "thresholds that feed the value memory",
    }

    value_code_bits: int = Field(default=0, ge=0, le=8)
    """Of the values that it can write as codes."""
    decodes: bool = False
    """Whether it can write a quantizer's codes as values."""

    def logic(self, frame: Frame) -> Logic:
        addresses = frame.address_bits(Memory.VALUES) + max(
            map(frame.address_bits, (Memory.CODES, Memory.BYTES))
        )
        codes = max(2, self.value_code_bits)
        return Logic(
            adders=2 * addresses + frame.lanes * 9 * self.decodes,
            choices=9 * addresses + frame.lanes * (3 * codes + 30 * self.decodes),
            delays=frame.lanes * VALUE_BITS * 2,
        )

    def order_fields(self, frame: Frame, ports: dict[Memory, data.StructLayout]) -> dict[str, Any]:
        """Return its fields in an instruction.

        `ports` is the write port of each tensor memory that the design has.
        """
        narrow = [
            port["address"].width for memory, port in ports.items() if memory != Memory.VALUES
        ]
        return {
            "quantizer": Quantizer,
            "writes": data.StructLayout({memory.key: 1 for memory in ports}),
            "codes": walk_layout(max(narrow, default=0)),
            "values": walk_layout(ports[Memory.VALUES]["address"].width),
            "last_channels": frame.channels,
            "decode": int(self.decodes),
            "odd": int(self.decodes),
            "low": 9 * self.decodes,
        }

    def live(self, around: Surroundings, time: int) -> list[Value]:
        """Return, for each channel of the slot at `time`, whether the tensor has it."""
        timeline, channels = around.timeline, around.frame.channels
        last = timeline.field(time - 1, "last_channels")
        live = Mux(timeline.tag(time - 1).ragged, last, (1 << channels) - 1)
        return list(delay(around.m, live, name="live"))

    def build(
        self,
        around: Surroundings,
        time: int,
        values: Lanes,
        codes: Lanes,
        ports: dict[Memory, Any],
        insert: Any,
    ) -> None:
        """Drive `ports` a cycle after `time`. `insert` is a stream of slots for single rows, which
        take the cycles in which the finisher writes nothing."""
        m, timeline = around.m, around.timeline

        def finished(order: Any, tag: Any) -> Value:
            return tag.slot_ends | order.halves.any()

        early = timeline.tag(time - 1)
        whole = early.slot_ends | timeline.field(time - 1, "halves").any()
        writes = early.valid & whole & (early.place.move != Move.POOL)
        wanted = gate(timeline.field(time - 1, "writes").as_value(), writes)
        m.d.sync += insert.ready.eq(wanted == 0)
        wanted, busy = delay_strobe(m, wanted, name="wanted"), ~insert.ready
        given, live = insert.payload, self.live(around, time)
        if self.decodes:
            values = self._decoded(around, time, values, codes)

        narrow = [memory for memory in ports if memory != Memory.VALUES]
        for name, memories, lanes in ("codes", narrow, codes), ("values", [Memory.VALUES], values):
            if not memories:
                continue
            inserted = max(len(given[memory.key][0]) for memory in memories)
            element = max(len(ports[memory].data[0][0]) for memory in memories)
            theirs = max((given[memory.key] for memory in memories), key=lambda x: len(x[0]))
            address = timeline.walk(time, name, finished)
            address = Mux(busy, address, given.address[: len(address)]) if inserted else address
            address = delay(m, address, name=f"{name}_target")

            def word(
                x: Value, row: int, channel: int, theirs: Any = theirs, element: int = element
            ) -> Value:
                if len(theirs[0]):
                    x, live_now = Mux(busy, x, theirs[channel]), live[channel] | ~busy
                    return register(m, element, Mux(live_now, x, 0), "result")
                return register(m, element, Mux(live[channel], x, 0), "result")

            results = each(lanes, word)
            for memory in memories:
                port, rows = ports[memory], Signal(around.frame.rows, name=f"{memory.key}_rows")
                ours = gate(timeline.tag(time).place.rows, wanted[list(ports).index(memory)])
                takes = (
                    insert.valid & ~busy & (given.memory == memory.value)
                    if len(given[memory.key][0])
                    else Const(0)
                )
                m.d.sync += rows.eq(ours | gate(given.rows, takes))
                m.d.comb += [port.rows.eq(rows), port.address.eq(address)]
                for targets, row in zip(port.data, results, strict=True):
                    m.d.comb += [target.eq(x) for target, x in zip(targets, row, strict=True)]

    def _decoded(self, around: Surroundings, time: int, values: Lanes, codes: Lanes) -> Lanes:
        """Return the values, or else those of the codes: ``low + code``, or twice that and 1."""
        decode, odd, low = (around.timeline.field(time, name) for name in ("decode", "odd", "low"))

        def value(x: Value, row: int, channel: int) -> Value:
            moved = (codes[row][channel] + low.as_signed())[:9].as_signed()
            return Mux(decode, Mux(odd, Cat(1, moved).as_signed(), moved), x)

        return each(values, value)
