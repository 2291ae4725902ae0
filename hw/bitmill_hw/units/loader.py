"""The inward half of a transfer engine: it fills tables, and unpacks tensors."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value

from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.pipeline import any_of, choose, delay, delay_strobe, gate, kept, wire
from bitmill_hw.units.transfer import Format, Raster

LOAD_LATENCY = 1
"""From a slot's last chunk to when it is offered to the finisher's writer."""


class Loader:
    """Takes a chunk from `source` in each cycle, and sets `advance` when it does.

    `fills` are the tables' ports, `insert` is a stream of slots for the tensor memories, and
    `forward` is a stream to the backing store.
    """

    def __init__(
        self, m: Module, frame: Frame, formats: Sequence[Format], order: Any, start: Value,
        raster: Raster, source: Any, fills: dict[Memory, Any], insert: Any, forward: Any | None,
    ) -> None:  # fmt: skip
        tensor = order.memory <= Memory.VALUES.value
        chosen = [
            delay(m, tensor & (order.format == k), name="chosen") for k in range(len(formats))
        ]
        forwards = (
            delay(m, order.memory == Memory.BACKING, name="forwards") if forward else Const(0)
        )
        # The choices above settle a cycle after the start.
        begins = delay_strobe(m, start & ~order.outward, name="begins")
        loading = Signal()
        room = Mux(forwards, forward.ready if forward else 0, ~insert.valid | insert.ready)
        self.advance = wire(m, loading & room & source.valid, name="taken")
        m.d.sync += loading.eq(begins | loading & ~(self.advance & raster.last))
        self.busy = begins | loading | insert.valid
        if forward:
            m.d.comb += forward.payload.eq(source.payload)
            m.d.comb += forward.valid.eq(loading & forwards & source.valid)

        # A chunk of three elements may straddle two beats, so it counts from where it ends.
        shift = (frame.bus_bits - 1).bit_length()
        size = any_of(
            [Const(0), *(Mux(on, x.size, 0) for on, x in zip(chosen, formats, strict=True))]
        )
        size = Mux(Cat(chosen).any(), size, frame.bus_bits)
        first = any_of(
            [Const(0), *(Mux(on, _lead(x), 0) for on, x in zip(chosen, formats, strict=True))]
        )
        position = Signal(shift, reset_less=True)
        after = Signal(shift + 1, reset_less=True)
        with m.If(begins | self.advance & raster.flushes):
            m.d.sync += [position.eq(first), after.eq(first + size)]
        with m.Elif(self.advance):
            m.d.sync += [position.eq(after), after.eq(after[:shift] + size)]
        pops = after[shift] | raster.flushes
        m.d.comb += source.ready.eq(kept(m, loading & room, "takes") & kept(m, pops, "pops"))
        self._fill(m, order, raster, source.payload, fills)
        self._unpack(
            m,
            frame,
            dict(zip(formats, chosen, strict=True)),
            order,
            raster,
            source,
            position,
            insert,
        )

    def _fill(
        self, m: Module, order: Any, raster: Raster, beat: Value, fills: dict[Memory, Any]
    ) -> None:
        beat, address, part = (
            delay(m, x, name=y)
            for x, y in ((beat, "beat"), (raster.address, ""), (raster.part, ""))
        )
        for memory, fill in fills.items():
            m.d.comb += [fill.data.eq(beat), fill.address.eq(address), fill.beat.eq(part)]
            wanted = delay(m, order.memory == memory, name=f"fills_{memory.key}")
            m.d.comb += fill.valid.eq(delay_strobe(m, self.advance & wanted, name="filling"))

    def _unpack(
        self, m: Module, frame: Frame, formats: dict[Format, Value], order: Any, raster: Raster,
        source: Any, position: Value, insert: Any,
    ) -> None:  # fmt: skip
        if not formats:
            return
        # What is written while no chunk is taken is never offered, so these need not wait for one.
        free = ~insert.valid | insert.ready
        chunks = {x: self._chunk(m, x, source, position) for x in formats}
        bits = max(x.bits for x in formats)
        slot = [Signal(bits, reset_less=True, name="element") for _ in range(frame.channels)]
        for channel, element in enumerate(slot):
            ours = any_of(on & (raster.part == channel // x.count) for x, on in formats.items())
            value = any_of(
                gate(chunks[x].word_select(channel % x.count, x.bits), on)
                for x, on in formats.items()
            )
            with m.If(free & (ours | (raster.part == 0))):
                m.d.sync += element.eq(Mux(ours, value, 0))
        payload = insert.payload
        for name in sorted({x.memory for x in formats}):
            m.d.comb += [
                lane.eq(element) for lane, element in zip(payload[name], slot, strict=True)
            ]
        m.d.comb += payload.memory.eq(order.memory)
        with m.If(insert.ready):
            m.d.sync += insert.valid.eq(0)
        with m.If(self.advance):
            m.d.sync += insert.valid.eq(raster.slot_ends & Cat(formats.values()).any())
        address = Signal.like(payload.address, reset_less=True)
        rows = Signal(frame.rows, reset_less=True)
        with m.If(free):
            m.d.sync += [address.eq(raster.address), rows.eq(1 << raster.bank)]
        m.d.comb += [payload.address.eq(address), payload.rows.eq(rows)]

    def _chunk(self, m: Module, kind: Format, source: Any, position: Value) -> Value:
        beat, lead = source.payload, _lead(kind)
        if lead:
            tail = Signal(lead, reset_less=True)
            with m.If(source.valid & source.ready):
                m.d.sync += tail.eq(beat[-lead:])
            beat = Cat(tail, beat)
        step = kind.bits if lead else kind.size
        options = [beat[start : start + kind.size] for start in range(0, len(source.payload), step)]
        return wire(m, choose(position[(step - 1).bit_length() :], options), name="chunk")


def _lead(kind: Format) -> int:
    """Return the bits of a chunk that may lie in the beat before the one in which it ends."""
    return 0 if kind.count & (kind.count - 1) == 0 else kind.size - kind.bits
