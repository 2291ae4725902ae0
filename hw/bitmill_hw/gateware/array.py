"""The systolic array: weights move down the rows, and activations along them."""

from itertools import accumulate, pairwise
from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, timing
from bitmill_hw.design import Design
from bitmill_hw.gateware.memory import fill_layout, filled_ram
from bitmill_hw.gateware.pipeline import delay, gate, wire
from bitmill_hw.gateware.popcount import paired_products, popcount

CONTROL = data.StructLayout({"valid": 1, "keep": 1, "double": 1, "last": 1})
"""A valid word adds to the sum so far (`keep`), to twice that (`double`), or to zero."""


def operands_layout(design: Design) -> data.StructLayout:
    return data.StructLayout(
        {
            "control": CONTROL,
            "correction": isa.STEP["correction"].shape,
            "weight_address": isa.address_bits(design, isa.Memory.WEIGHTS),
            "activations": data.ArrayLayout(design.array.lanes, design.array.rows),
        }
    )


def values_layout(design: Design, width: int) -> data.ArrayLayout:
    """One value from each row, for each output unit."""
    return data.ArrayLayout(data.ArrayLayout(width, design.array.rows), design.units)


def _accumulate(
    m: Module, counts: list[tuple[Value, Value]], control: Any, width: int
) -> list[Signal]:
    """Sum counts by Horner's rule. Each total is held while the next tile is summed."""
    sums = [Signal(width, reset_less=True, name="sum") for _ in counts]
    held = [Signal(width, reset_less=True, name="held") for _ in counts]
    keep, double = control.keep, control.double
    with m.If(control.valid):
        for total, (count, carry) in zip(sums, counts, strict=True):
            so_far = gate(total, keep) | gate(Cat(0, total[:-1]), double)
            m.d.sync += total.eq((Cat(1, so_far) + Cat(carry, count))[1:])
    with m.If(delay(m, control.last)):
        m.d.sync += [shadow.eq(total) for shadow, total in zip(held, sums, strict=True)]
    return held


class SystolicArray(wiring.Component):
    """Sums of products, each as ``2·(sum of F) + (its row's correction)``.

    That differs from the true sum by a factor and a constant, which the compiler knows. The skew
    between cells stays inside: all rows are fed together, and all units drain together.

    Members
    -------
    operands : In
        One word a cycle, with no back-pressure.
    column : In
        Which of each unit's columns to drain. A tile can be drained from ``timing.sum_ready``
        cycles after its last word, until that long after the next tile's.
    values : Out
        ``timing.drained`` cycles after `column`.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self._stages = len(timing.counter_tree(design.array.lanes // 2, design.family))
        super().__init__(
            {
                "fill": In(fill_layout(design, isa.Memory.WEIGHTS)),
                "operands": In(operands_layout(design)),
                "column": In(range(design.drain)),
                "values": Out(values_layout(design, design.value_bits)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design = self._design
        skew, handover = timing.skew(design), timing.handover(design)

        def wavefront(value: Any) -> list[Any]:
            return list(accumulate(range(skew), lambda last, _: delay(m, last), initial=value))

        controls = wavefront(delay(m, self.operands.control, handover + self._stages))
        corrections = wavefront(self.operands.correction)
        addresses = wavefront(self.operands.weight_address)
        selects = wavefront(delay(m, self.column, timing.head_start(design)))

        weights, fill = [], self.fill
        edges = list(accumulate(isa.weight_beats(design), initial=0))
        for index, (first, stop) in enumerate(pairwise(edges)):
            beats = slice(first, stop)
            name, memory = f"weights{index}", isa.Memory.WEIGHTS
            if index:
                # Each group's blocks fill a part of the chip, so writes go from group to group too.
                fill = delay(m, fill, name="fill")
            weights.append(
                filled_ram(m, design, name, memory, fill, addresses[index], beats, handover > 1)
            )

        for row, word in enumerate(self.operands.activations):
            activations, term = self._head(m, delay(m, word, row), corrections[row], controls[row])
            term = delay(m, term, skew + 1 - row)
            for index, group in enumerate(design.column_groups):
                lag = row + index
                activations = delay(
                    m, activations, 1 if index else handover - 1, name="activations"
                )
                products = paired_products(m, activations, weights[index], len(group))
                counts = popcount(m, products, design.family)
                held = _accumulate(m, counts, controls[lag], design.accumulator_bits)
                for first in range(0, len(group), design.drain):
                    chosen = Array(held[first : first + design.drain])[selects[lag]]
                    total = Cat(0, delay(m, chosen, skew + 1 - lag)) + term
                    value = self.values[group[first] // design.drain][row]
                    m.d.comb += value.eq(delay(m, total[: len(value)], name="value"))
            weights = [delay(m, passed, name="weights") for passed in weights]
        return m

    def _head(self, m: Module, word: Value, correction: Value, control: Any) -> tuple[Value, Value]:
        """Recode a row's activations for the cells, and sum the term that its columns share.

        For a pair, that is ``2·a0·a1 + correction·(1 − a0 − a1)``: twice AND, XNOR, or twice NOR.
        """
        pairs = len(word) // 2
        recoded = delay(m, Cat(word[:pairs], word[:pairs] ^ word[pairs:]), name="recoded")
        a0, differ = recoded[:pairs], recoded[pairs:]
        ones, zeros = delay(m, correction != 2), delay(m, correction != 0)
        shared = wire(m, ~differ & (gate(a0, ones) | gate(~a0, zeros)))
        extra = timing.handover(self._design) - 1
        shared = delay(m, shared, extra, name="shared")
        ((count, carry),) = popcount(m, list(shared), self._design.family)
        count = Mux(delay(m, ones & zeros, extra + self._stages), count, Cat(carry, count))
        (term,) = _accumulate(m, [(count, carry)], control, self._design.accumulator_bits + 1)
        return recoded, term
