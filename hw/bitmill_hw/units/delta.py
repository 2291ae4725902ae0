"""TBN's input-dependent quantizer: one pass measures a tensor, and the next compares it with Δ."""

from typing import Any, ClassVar

from amaranth import Cat, Module, Mux, Signal, Value
from pydantic import Field

from bitmill_hw.fabric import Logic
from bitmill_hw.frame import Frame
from bitmill_hw.units.part import Lanes, Part, Surroundings, each
from bitmill_hw.units.pipeline import below, delay, delay_strobe, gate, register_or_zero
from bitmill_hw.units.threshold import QUANTIZER_LATENCY
from bitmill_hw.units.vector import VALUE_BITS


class Delta(Part):
    """Sums magnitudes, works ``Δ = sum × multiplier >> shift`` out a bit at a time, and gives the
    codes of −1, 0 and +1."""

    title: ClassVar = "unit for an input-dependent Δ"
    wants: ClassVar = {"bits": "{}-bit sums for an input-dependent Δ"}

    bits: int = Field(ge=VALUE_BITS, le=48)

    def fields(self, frame: Frame) -> dict[str, Any]:
        return {"measure": 1, "clear": 1, "settle": 1, "delta_multiplier": 15, "delta_shift": 6}

    def latency(self, frame: Frame) -> int:
        return QUANTIZER_LATENCY

    def settling(self, frame: Frame, shift: int) -> int:
        """Return the cycles from a last slot's values to Δ."""
        return self._summing(frame) + shift + 2

    def _summing(self, frame: Frame) -> int:
        # At least as long as the rest of the finisher, whose tags still read the instruction.
        return max(4, (frame.lanes - 1).bit_length() + 2)

    def logic(self, frame: Frame) -> Logic:
        return Logic(
            adders=frame.lanes * 34 + 2 * self.bits + 6,
            choices=50,
            gates=frame.lanes * 18 + 2 * self.bits + 20,
            delays=frame.lanes * 2,
        )

    def quantize(
        self, around: Surroundings, time: int, lanes: Lanes, live: Lanes, order: Any
    ) -> tuple[Lanes, Value]:
        """Return the codes, and a pulse when Δ has settled.

        `live` is the lanes that hold an element at `time`, and `order` is the first engine's
        instruction.
        """
        m, timeline = around.m, around.timeline
        delta = Signal(VALUE_BITS, reset_less=True)

        def magnitude(x: Value, row: int, channel: int) -> Value:
            """Return the sign, above which is the magnitude less the sign."""
            sign = x[VALUE_BITS - 1]
            both = Cat(sign, x[: VALUE_BITS - 1] ^ sign.replicate(VALUE_BITS - 1))
            return register_or_zero(m, both, live[row][channel], "magnitude")

        def code(x: Value, *_: int) -> Value:
            outside = below(around.frame.fabric, Cat(0, delta), x)
            return delay(m, Cat(~outside, outside & ~x[0]), name="ternary")

        magnitudes = each(lanes, magnitude)
        terms, levels = [x for row in magnitudes for x in row], 0
        while terms[1:]:
            # Each adder takes one sign as its carry, and passes the other on.
            pairs = zip(terms[::2], terms[1::2], strict=False)
            sums = [Cat(b[0], (a + Cat(1, b[1:]))[1:]) for a, b in pairs] + terms[
                2 * (len(terms) // 2) :
            ]
            terms, levels = [delay(m, x, name="partial") for x in sums], levels + 1
        tag, total = timeline.tag(time), Signal(self.bits, reset_less=True)
        measures = tag.valid & (tag.engine == 0) & order.measure
        adds = delay_strobe(m, measures, levels + 1, name="measures")
        with m.If(timeline.starts[0] & order.clear):
            m.d.sync += total.eq(0)
        with m.Elif(adds):
            m.d.sync += total.eq((Cat(1, total) + terms[0])[1:])
        ends = measures & order.settle & timeline.ends(time)
        begins = delay_strobe(m, ends, self._summing(around.frame), name="settles")
        return each(magnitudes, code), self._settle(m, begins, total, order, delta)

    def _settle(self, m: Module, begins: Value, total: Value, order: Any, delta: Signal) -> Value:
        busy = Signal()
        done = Signal(name="settled")
        product = Signal.like(total, name="product")
        multiplier = Signal.like(order.delta_multiplier, reset_less=True)
        left = Signal.like(order.delta_shift, reset_less=True)
        m.d.sync += [
            product.eq((product + gate(total, multiplier[0])) >> 1),
            multiplier.eq(multiplier >> 1),
            left.eq(left - 1),
            done.eq(0),
        ]
        with m.If(begins):
            m.d.sync += [busy.eq(1), product.eq(0), left.eq(order.delta_shift)]
            m.d.sync += multiplier.eq(order.delta_multiplier)
        with m.Elif(busy & (left == 0)):
            # A multiplier that outlasts the shift makes Δ at least the whole sum.
            huge = multiplier.any() | product[VALUE_BITS:].any()
            m.d.sync += [busy.eq(0), done.eq(1), delta.eq(Mux(huge, -1, product))]
        return done
