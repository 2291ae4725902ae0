"""The fixed-point affine unit: one 16×16 multiplier for each row."""

from typing import Any

from amaranth import Cat, Module, Mux, Value, signed
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa
from bitmill_hw.design import Design
from bitmill_hw.gateware.pipeline import delay, gate


def _saturate(value: Value) -> Value:
    """Clip a signed value to 16 bits."""
    sign, upper = value[-1], value[15:]
    fits = upper.all() | ~upper.any()
    return Mux(fits, value[:16], Cat((~sign).replicate(15), sign)).as_signed()


class AffineUnit(wiring.Component):
    """The model's `Affine`, for one channel.

    Members
    -------
    results, live : Out
        ``timing.AFFINE - 1`` cycles after `values` and `entry`. Zero unless `live`.
    """

    def __init__(self, design: Design) -> None:
        rows = design.array.rows
        super().__init__(
            {
                "instruction": In(isa.compute(design)),
                "values": In(data.ArrayLayout(design.value_bits, rows)),
                "entry": In(isa.affine_entry(design)),
                "results": Out(data.ArrayLayout(signed(16), rows)),
                "live": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        entry, instruction = self.entry, self.instruction
        pre_shift = delay(m, entry.pre_shift)
        positive, negative = delay(m, entry.positive, 2), delay(m, entry.negative, 2)
        bias, live = delay(m, entry.bias, 4), delay(m, entry.live, 7)
        m.d.comb += self.live.eq(delay(m, live))
        for value, result in zip(self.values, self.results, strict=True):
            moved = delay(m, (Cat(0, value) + entry.offset)[: len(entry.offset)].as_signed())
            shifted = delay(m, moved >> pre_shift, name="shifted")
            t = delay(m, _saturate(shifted), name="t")
            slope = delay(m, Mux(shifted[-1], negative, positive), name="slope")
            line = delay(m, (delay(m, t * slope, name="product") + bias)[:32].as_signed())
            y = delay(m, _saturate(delay(m, line >> instruction.shift)), name="y")
            low, high = instruction.low, instruction.high
            clipped = Mux(y < low, low, Mux(y > high, high, y))
            m.d.comb += result.eq(delay(m, gate(clipped.as_unsigned(), live), name="clipped"))
        return m
