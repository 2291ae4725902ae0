"""TBN's input-dependent Δ: one pass sums a sample's magnitudes, and the next compares with Δ."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa
from bitmill_hw.design import Design
from bitmill_hw.gateware.pipeline import delay, delay_strobe, gate


class DeltaUnit(wiring.Component):
    """Δ for one sample.

    Members
    -------
    start : In
        Multiplies the sum so far, a bit a cycle; Δ is ready `delta_shift` + 1 cycles later.
    measure : In
        For each strip: adds the magnitudes of its `values` to the sum, within four cycles.
    codes : Out
        The ternary code of each of `values`, in the same cycle.
    """

    def __init__(self, design: Design) -> None:
        self._bits, self._units = design.delta_bits, design.units
        count = design.strips * design.units
        super().__init__(
            {
                "start": In(1),
                "instruction": In(isa.compute(design)),
                "measure": In(design.strips),
                "values": In(data.ArrayLayout(signed(16), count)),
                "codes": Out(data.ArrayLayout(2, count)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        instruction = self.instruction
        terms = [abs(value) for value in self.values]
        if len(self.measure) > 1:
            terms = [gate(x, self.measure[index // self._units]) for index, x in enumerate(terms)]
        terms = [delay(m, term) for term in terms]
        for _ in range(2):
            share = -(-len(terms) // 2) if len(terms) <= 4 else 4
            terms = [delay(m, sum(terms[i : i + share])) for i in range(0, len(terms), share)]
        total = Signal(self._bits, reset_less=True)
        counted = delay_strobe(m, self.measure.any(), 3)
        with m.If(self.start & instruction.clear_sum):
            m.d.sync += total.eq(0)
        with m.Elif(counted):
            m.d.sync += total.eq(total + sum(terms))

        # Taking the multiplier's low bits first lets each halving drop a bit for good.
        product = Signal(self._bits, reset_less=True)
        multiplier = Signal.like(instruction.delta_multiplier, reset_less=True)
        remaining = Signal.like(instruction.delta_shift)
        with m.If(self.start):
            m.d.sync += [
                product.eq(0),
                multiplier.eq(instruction.delta_multiplier),
                remaining.eq(instruction.delta_shift),
            ]
        with m.Elif(remaining != 0):
            m.d.sync += [
                product.eq((product + gate(total, multiplier[0])) >> 1),
                multiplier.eq(multiplier >> 1),
                remaining.eq(remaining - 1),
            ]
        delta = delay(m, Mux(product[16:].any(), 0xFFFF, product[:16]), name="delta")
        negated = delay(m, -delta)
        for value, code in zip(self.values, self.codes, strict=True):
            above = value > delta
            m.d.comb += code.eq(Cat(~above & (value >= negated), above))
        return m
