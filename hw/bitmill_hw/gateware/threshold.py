"""The batch-norm threshold unit."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa
from bitmill_hw.design import Design
from bitmill_hw.gateware.pipeline import delay


class ThresholdUnit(wiring.Component):
    """Turn one channel's sums into codes: a base, plus the number of comparators that fire.

    Members
    -------
    first_round : In
        Otherwise the count goes on from the previous cycle's, with more thresholds.
    bare, piece : In
        Give that piece of ``value − level`` instead, which is how a last layer's sums get out.
    codes : Out
        ``timing.THRESHOLD`` cycles after `values` and `entry`.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        rows = design.array.rows
        super().__init__(
            {
                "values": In(data.ArrayLayout(design.value_bits, rows)),
                "entry": In(isa.threshold_entry(design)),
                "first_round": In(1),
                "bare": In(1),
                "piece": In(isa.compute(design)["piece"].shape),
                "codes": Out(data.ArrayLayout(design.code_bits, rows)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        comparators = list(self.entry.comparators)
        base, first_round = delay(m, self.entry.base), delay(m, self.first_round)
        rising = [delay(m, ~comparator.falling) for comparator in comparators]
        for value, output in zip(self.values, self.codes, strict=True):
            differences = [delay(m, value - comparator.level) for comparator in comparators]
            fired = [below[-1] ^ up for below, up in zip(differences, rising, strict=True)]
            code = Signal(len(output), reset_less=True)
            count = Mux(first_round, base, code[: len(base)]) + sum(fired[1:], fired[0])
            piece = differences[0][:-1].word_select(self.piece, len(code))
            m.d.sync += code.eq(Mux(self.bare, piece, count[: len(base)]))
            m.d.comb += output.eq(code)
        return m
