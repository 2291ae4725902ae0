"""The fixed-point affine unit: one 16×16 multiplier for each row."""

from typing import Any

from amaranth import Cat, Module, Mux, Value, signed
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, timing
from bitmill_hw.design import Design
from bitmill_hw.gateware.pipeline import delay, gate, wire


def _saturate(value: Value, bits: int) -> Value:
    """Clip a signed value to fewer bits."""
    sign, upper = value[-1], value[bits - 1 :]
    fits = upper.all() | ~upper.any()
    return Mux(fits, value[:bits], Cat((~sign).replicate(bits - 1), sign)).as_signed()


class AffineUnit(wiring.Component):
    """The model's `Affine`, for one channel.

    Members
    -------
    results, live : Out
        ``timing.finished - 1`` cycles after `values` and `entry`. Zero unless `live`.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        rows = design.array.rows
        super().__init__(
            {
                "instruction": In(isa.compute(design)),
                "values": In(data.ArrayLayout(design.value_bits, rows)),
                "entry": In(isa.affine_entry(design)),
                "results": Out(data.ArrayLayout(signed(design.result_bits), rows)),
                "live": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        entry, instruction = self.entry, self.instruction
        # The two shifters and the limits get a stage of their own, unless flip-flops are scarce.
        extra = 0 if timing.frugal(self._design) else 1
        pre_shift = delay(m, entry.pre_shift)
        positive, negative = (
            delay(m, slope, 1 + extra) for slope in (entry.positive, entry.negative)
        )
        bias, live = delay(m, entry.bias, 3 + extra), delay(m, entry.live, 5 + 3 * extra)
        m.d.comb += self.live.eq(delay(m, live))
        for value, result in zip(self.values, self.results, strict=True):
            moved = delay(m, (Cat(0, value) + entry.offset)[: len(entry.offset)].as_signed())
            shifted = delay(m, wire(m, moved >> pre_shift), extra, name="shifted")
            t = delay(m, _saturate(shifted, 16), name="t")
            slope = delay(m, Mux(shifted[-1], negative, positive), name="slope")
            line = delay(m, (delay(m, t * slope, name="product") + bias)[:32].as_signed())
            scaled = delay(m, wire(m, line >> instruction.shift), extra, name="scaled")
            y = delay(m, _saturate(scaled, len(result)), name="y")
            low, high = instruction.low, instruction.high
            y, below, above = (delay(m, x, extra, name="limited") for x in (y, y < low, y > high))
            clipped = Mux(below, low, Mux(above, high, y))
            m.d.comb += result.eq(delay(m, gate(clipped.as_unsigned(), live), name="clipped"))
        return m
