"""The bit core: a systolic array whose weights move down the rows, and activations along them."""

from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

from amaranth import Cat, Module, Mux, Shape, Signal, Value, unsigned
from amaranth.lib import wiring
from pydantic import Field

from bitmill_hw.fabric import Logic
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.core import Core, Storage, column_groups, running_total
from bitmill_hw.units.memory import table_ram
from bitmill_hw.units.pipeline import add_to, choose, delay, delay_wide, gate, wire
from bitmill_hw.units.popcount import counter_tree, paired_products, popcount


class BitCore(Core):
    """Sums products of narrow integers, a pair of bit planes at a time. `array` is its shape."""

    title: ClassVar = "bit array"
    weights: ClassVar = Memory.BIT_WEIGHTS
    wants: ClassVar = {
        **Core.wants,
        "activation_bits": "{}-bit activations",
        "weight_bits": "{}-bit weights",
        "accumulator_bits": "{}-bit accumulators",
    }

    groups: int = Field(default=1, ge=1, le=256)
    """Of lanes. Each group reads its own tap and channels, from its own copy of the codes."""
    activation_bits: int = Field(ge=1, le=8)
    weight_bits: int = Field(ge=1, le=9)
    accumulator_bits: int = Field(ge=1, le=40)

    @property
    def exponents(self) -> int:
        """How many powers of two a pair of planes can be worth."""
        return self.activation_bits + self.weight_bits - 1

    @property
    def by_horner(self) -> bool:
        """Whether to use Horner's rule.

        With few exponents, it is cheaper to shift each count than each total.
        """
        return self.exponents > 2

    def group_lanes(self, frame: Frame) -> int:
        return frame.array.lanes // self.groups

    def storage(self, frame: Frame) -> Storage:
        planes, channels = self.activation_bits, frame.channels
        slots = self.group_lanes(frame) // channels
        starts = [
            [(slot * planes + plane) * channels for slot in range(slots)] for plane in range(planes)
        ]
        pieces = tuple(tuple(range(start, start + channels) for start in plane) for plane in starts)
        return Storage(Memory.CODES, planes, slots, self.groups, pieces)

    def slots(self, frame: Frame) -> int:
        return frame.array.columns // frame.channels

    def steps(self, frame: Frame) -> tuple[int, int]:
        return self.activation_bits, self.weight_bits

    def column_groups(self, frame: Frame) -> list[range]:
        return column_groups(frame.array.columns, self.slots(frame))

    def tables(self, frame: Frame) -> dict[Memory, list[int]]:
        return {
            self.weights: [len(group) * frame.array.lanes for group in self.column_groups(frame)]
        }

    def sum_shape(self) -> Shape:
        return unsigned(self.accumulator_bits + 2)

    def skew(self, frame: Frame) -> int:
        """Return how much later the array's far corner works than its near one."""
        return frame.rows - 1 + len(self.column_groups(frame)) - 1

    def tree_stages(self, frame: Frame) -> int:
        return len(counter_tree(frame.array.lanes // 2, frame.family))

    def ready(self, frame: Frame) -> int:
        return frame.read_latency + self.tree_stages(frame) + 1 + self.by_horner

    def drained(self, frame: Frame) -> int:
        return self.skew(frame) + 2

    def logic(self, frame: Frame) -> Logic:
        (rows, columns, lanes), bits = vars(frame.array).values(), self.accumulator_bits
        cells = rows * (columns + 1)
        counted, folds = min(bits, (lanes // 2).bit_length()), frame.fabric.gates_in_adders
        shifted = bits if self.by_horner else counted * (self.exponents > 1)
        return Logic(
            adders=cells * (max(counted, shifted) if folds else bits) + frame.lanes * bits,
            choices=rows * columns * bits * (self.slots(frame) > 1),
            gates=cells * (1.45 * lanes + 0.5 * shifted) + 2 * rows * lanes,
            delays=cells * (0.4 * lanes + bits)
            + 2 * rows * lanes
            + frame.lanes * bits * self.skew(frame),
        )

    def array(self, frame: Frame) -> "SystolicArray":
        return SystolicArray(self, frame)


Counts = list[tuple[Value, Value]]
"""Each is a number and one more bit."""


def _sum_by_horner(m: Module, counts: Counts, control: Any, width: int) -> list[Signal]:
    """Sum the counts by Horner's rule. Each total is held while the next tile is summed."""
    sums = [Signal(width, reset_less=True, name="sum") for _ in counts]
    held = [Signal(width, reset_less=True, name="held") for _ in counts]
    keep, double = control.keep, control.double
    with m.If(control.valid):
        for total, (count, carry) in zip(sums, counts, strict=True):
            so_far = gate(total, keep) | gate(Cat(0, total[:-1]), double)
            m.d.sync += total.eq(add_to(count, so_far, carry))
    with m.If(delay(m, control.last, name="hold")):
        m.d.sync += [shadow.eq(total) for shadow, total in zip(held, sums, strict=True)]
    return held


def _doubled(counts: Counts, wanted: Value) -> Counts:
    return [(Mux(wanted, Cat(carry, count), count), carry) for count, carry in counts]


class SystolicArray(wiring.Component):
    """Sums of products, each as ``2·(sum of F) + (its row's correction)``.

    That differs from the true sum by a factor and a constant, which the compiler knows. The skew
    between cells stays inside: all rows are fed together, and all lanes drain together.
    """

    def __init__(self, core: BitCore, frame: Frame) -> None:
        self._core, self._frame = core, frame
        super().__init__(core.ports(frame))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        core, frame = self._core, self._frame
        skew, handover, slots = core.skew(frame), frame.read_latency, core.slots(frame)
        groups, sections = core.column_groups(frame), core.tables(frame)[core.weights]

        def wavefront(value: Any, name: str) -> list[Any]:
            return list(
                accumulate(range(skew), lambda last, _: delay(m, last, name=name), initial=value)
            )

        controls = wavefront(delay(m, self.control, handover + core.tree_stages(frame)), "control")
        corrections = wavefront(self.control.correction, "correction")
        addresses = wavefront(self.weight_address, "weight_address")
        selects = wavefront(self.slot, "slot")

        weights, fill = [], self.fill
        for index in range(len(groups)):
            # Each group's blocks fill a part of the chip, so writes go from group to group too.
            fill = delay(m, fill, bool(index))
            name, address = f"weights{index}", addresses[index]
            weights.append(table_ram(m, frame, name, core.weights, fill, address, sections, index))

        for row, word in enumerate(self.operands):
            word = delay_wide(m, word, row, name="operands")
            activations, term = self._head(m, word, corrections[row], controls[row])
            term = delay(m, term, skew + 1 - row, name="row_term")
            for index, group in enumerate(groups):
                lag = row + index
                activations = delay(
                    m, activations, 1 if index else handover - 1, name="activations"
                )
                products = paired_products(m, activations, weights[index], len(group))
                counts = popcount(m, products, frame.family)
                held = self._accumulate(m, counts, controls[lag], core.accumulator_bits)
                for first in range(0, len(group), slots):
                    chosen = choose(selects[lag], held[first : first + slots])
                    total = Cat(0, delay_wide(m, chosen, skew + 1 - lag, name="drained")) + term
                    value = self.sums[row][group[first] // slots]
                    m.d.comb += value.eq(delay(m, total[: len(value)], name="value"))
            weights = [delay(m, passed, name="weights") for passed in weights]
        return m

    def _head(self, m: Module, word: Value, correction: Value, control: Any) -> tuple[Value, Value]:
        """Recode a row's activations for the cells, and sum the term that its columns share.

        For a pair, that is ``2·a0·a1 + correction·(1 − a0 − a1)``: twice AND, XNOR, or twice NOR.
        """
        core, frame, pairs = self._core, self._frame, len(word) // 2
        recoded = delay(m, Cat(word[:pairs], word[:pairs] ^ word[pairs:]), name="recoded")
        a0, differ = recoded[:pairs], recoded[pairs:]
        ones = delay(m, correction != 2, name="count_ones")
        zeros = delay(m, correction != 0, name="count_zeros")
        shared = wire(m, ~differ & (gate(a0, ones) | gate(~a0, zeros)), name="shared")
        extra = frame.read_latency - 1
        counts = popcount(m, list(delay(m, shared, extra)), frame.family)
        once = delay(m, ones & zeros, extra + core.tree_stages(frame), name="count_once")
        (term,) = self._accumulate(m, _doubled(counts, ~once), control, core.accumulator_bits + 1)
        return recoded, term

    def _accumulate(self, m: Module, counts: Counts, control: Any, width: int) -> list[Signal]:
        if self._core.by_horner:
            return _sum_by_horner(m, counts, control, width)
        counts = _doubled(counts, control.heavy) if self._core.exponents > 1 else counts
        adders = (partial(add_to, late=count, carry=carry) for count, carry in counts)
        return [running_total(m, width, control, add) for add in adders]
