"""The byte core: an array of multipliers for first layers, projections and classifiers."""

from itertools import accumulate
from typing import Any, ClassVar, Self

from amaranth import Cat, Const, Module, Mux, Shape, Signal, Value, signed
from amaranth.lib import data, wiring
from pydantic import Field, model_validator

from bitmill.support.record import require
from bitmill_hw.fabric import Logic, ceil_div
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.core import Core, Storage, running_total
from bitmill_hw.units.memory import table_ram
from bitmill_hw.units.multiplier import multiply
from bitmill_hw.units.pipeline import choose, delay, delay_wide, register

BYTE = 8
_LOWER_SUM_BITS = 16
"""Of the lower of two sums that share a multiplier."""
_CELLS_PER_REGISTER = 32


class ByteCore(Core):
    """Sums products of unsigned 8-bit codes and signed weights, whole, in every cell each cycle."""

    title: ClassVar = "byte array"
    weights: ClassVar = Memory.BYTE_WEIGHTS
    wants: ClassVar = {
        **Core.wants,
        "weight_bits": "{}-bit weights",
        "accumulator_bits": "{}-bit accumulators",
    }

    columns: int = Field(default=1, ge=1, le=256)
    lanes: int = Field(default=1, ge=1, le=4)
    """Input channels that a cell takes at once."""
    weight_bits: int = Field(ge=1, le=9)
    """With 1, weights are ±1 and a cell has adders in place of multipliers."""
    accumulator_bits: int = Field(ge=1, le=40)
    paired: bool = False
    """Whether two cells share a 25-bit multiplier."""
    concurrent: bool = False
    """Whether it has an engine of its own, and so works beside the other cores."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        pairs = self.lanes == 1 and 1 < self.weight_bits <= BYTE
        require(pairs or not self.paired, "paired cells take one lane and 2-to-8-bit weights")
        return self

    def storage(self, frame: Frame) -> Storage:
        word, size = frame.channels * BYTE, self.lanes * BYTE
        pieces = tuple((range(start, start + size),) for start in range(0, word, size))
        return Storage(Memory.BYTES, BYTE, 1, 1, pieces)

    def slots(self, frame: Frame) -> int:
        return self.columns // frame.channels

    def steps(self, frame: Frame) -> tuple[int, int]:
        return 1, ceil_div(frame.channels, self.lanes)

    def channel_groups(self, frame: Frame) -> list[range]:
        """Return the slot's channels whose cells share an activation register and a
        weight memory.
        """
        size = max(2, _CELLS_PER_REGISTER // (self.slots(frame) * self.lanes) // 2 * 2)
        channels = range(frame.channels)
        return [channels[start : start + size] for start in channels[::size]]

    def tables(self, frame: Frame) -> dict[Memory, list[int]]:
        cell = self.slots(frame) * self.lanes * self.weight_bits
        return {self.weights: [len(group) * cell for group in self.channel_groups(frame)]}

    def sum_shape(self) -> Shape:
        return signed(self.accumulator_bits)

    def product_latency(self) -> int:
        """Return the cycles from a cell's operands to what its accumulator adds."""
        return 1 + (self.lanes - 1).bit_length() * (self.weight_bits > 1)

    def ready(self, frame: Frame) -> int:
        return frame.read_latency + (not frame.frugal) + self.product_latency() + 1 + self.paired

    def drained(self, frame: Frame) -> int:
        return len(self.channel_groups(frame)) + self.paired

    def logic(self, frame: Frame) -> Logic:
        cells, bits = frame.rows * self.columns, self.accumulator_bits
        drain = Logic(choices=cells * bits * (self.slots(frame) > 1), delays=cells * bits)
        if self.paired:
            counter = max(1, bits - _LOWER_SUM_BITS)
            adders = cells / 2 * (counter + 3) + frame.lanes / 2 * bits + 4 * self.columns
            return drain.plus(Logic(adders, gates=cells / 2 * counter, multipliers=cells // 2))
        product = BYTE + self.weight_bits
        tree = Logic(adders=cells * (self.lanes - 1) * product)
        if self.weight_bits == 1:
            options, width = 1 << self.lanes - 1, BYTE + self.lanes
            adders = cells * bits + frame.rows * 2 * options * width
            inverts = cells * width * (frame.family != "xc7")
            return drain.plus(
                Logic(adders, cells * width * 0.75 * options * (options > 1), inverts)
            )
        return drain.plus(tree).plus(Logic(cells * bits, multipliers=cells * self.lanes))

    def array(self, frame: Frame) -> "ByteArray":
        return ByteArray(self, frame)


class ByteArray(wiring.Component):
    """An output-stationary array. Each group of columns works a cycle after the one before it.

    A weight word holds ``[channel][slot][lane]``. Of 1-bit weights, the first lane's says whether
    it is +1, and the others' whether they differ from it. Each first +1 adds 1 more to the sum.
    """

    def __init__(self, core: ByteCore, frame: Frame) -> None:
        self._core, self._frame = core, frame
        super().__init__(core.ports(frame))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        core, frame = self._core, self._frame
        groups, sections = core.channel_groups(frame), core.tables(frame)[core.weights]
        slots, settle = core.slots(frame), int(not frame.frugal)

        def wavefront(value: Any) -> list[Any]:
            return list(accumulate(groups[1:], lambda last, _: delay(m, last), initial=value))

        summing = frame.read_latency + settle + core.product_latency()
        early = int(core.weight_bits == 1)
        operands = self._signed_sums(m) if early else self.operands
        # A multiplier settles its own operands, except where two cells share it.
        own = settle * (early or core.paired)
        steps = zip(
            groups,
            wavefront(delay_wide(m, operands, frame.read_latency + own - early, name="operands")),
            wavefront(delay(m, self.control, summing)),
            *map(wavefront, (self.weight_address, self.slot, self.fill)),
            strict=True,
        )
        for index, (group, operands, control, address, slot, fill) in enumerate(steps):
            word = table_ram(
                m, frame, f"weights{index}", core.weights, fill, address, sections, index
            )
            size, late = core.lanes * core.weight_bits, len(groups) - index
            cells = [word.word_select(cell, size) for cell in range(len(group) * slots)]
            weights = {channel: cells[k * slots :][:slots] for k, channel in enumerate(group)}
            hold = delay(m, control.last, name="hold")
            keep = control.keep | control.double
            for channel in group[:: 1 + core.paired]:
                if core.paired:
                    pairs = zip(weights[channel], weights[channel + 1], strict=True)
                    factors = [self._paired_weight(m, *pair) for pair in pairs]
                    for row, code in enumerate(operands):
                        held = [self._pair(m, code, *x, control.valid, keep, hold) for x in factors]
                        self._split(
                            m, delay_wide(m, choose(slot, held), late, name="drained"), row, channel
                        )
                    continue
                factors = [delay(m, x, own, name="weight") for x in weights[channel]]
                for row, codes in enumerate(operands):
                    cell = self._adder_cell if core.weight_bits == 1 else self._cell
                    held = [cell(m, codes, x, control) for x in factors]
                    drained = delay_wide(m, choose(slot, held), late, name="drained")
                    m.d.comb += self.sums[row][channel].eq(drained)
        return m

    def _signed_sums(self, m: Module) -> Any:
        """Return, for each row, its first code with every way of adding or subtracting
        the others.
        """
        core, rows = self._core, []
        for codes in self.operands:
            first, *others = (codes.word_select(lane, BYTE) for lane in range(core.lanes))
            sums = [first]
            for code in others:
                sums = [x + code for x in sums] + [x - code for x in sums]
            rows.append(sums)
        shape = signed(BYTE + 1 + (core.lanes - 1).bit_length())
        layout = data.ArrayLayout(data.ArrayLayout(shape, len(rows[0])), len(rows))
        return register(
            m,
            layout,
            Cat((x + Const(0, shape))[: shape.width] for row in rows for x in row),
            "sums",
        )

    def _adder_cell(self, m: Module, sums: Any, signs: Value, control: Any) -> Signal:
        """Build a cell with no multiplier.

        The row has every sum up to its sign, so a cell only chooses one, and may invert it.
        """
        chosen = delay(m, choose(signs[1:], list(sums)), name="chosen")
        term = chosen ^ delay(m, signs[0], name="inverts").replicate(len(chosen)).as_signed()
        # In a subtraction, synthesis keeps the operands' order, and folds that XOR into the adder.
        return running_total(m, self._core.sum_shape(), control, lambda total: total - term)

    def _cell(self, m: Module, codes: Value, weights: Value, control: Any) -> Signal:
        core = self._core
        factors = (
            (codes.word_select(k, BYTE), weights.word_select(k, core.weight_bits))
            for k in range(core.lanes)
        )
        terms = [multiply(m, self._frame, code, weight.as_signed()) for code, weight in factors]
        while terms[1:]:
            sums = (sum(terms[k + 1 : k + 2], terms[k]) for k in range(0, len(terms), 2))
            terms = [delay(m, value, name="partial") for value in sums]
        return running_total(m, core.sum_shape(), control, lambda total: total + terms[0])

    def _paired_weight(self, m: Module, low: Value, high: Value) -> tuple[Value, Value]:
        """Return ``high · 2^16 + low``, and whether `low` is negative when its product has been
        added.
        """
        settle = int(not self._frame.frugal)
        both = (high.as_signed() << _LOWER_SUM_BITS) + low.as_signed()
        factor = delay(
            m, both[: _LOWER_SUM_BITS + len(high) + 1].as_signed(), settle, name="weight"
        )
        return factor, delay(m, low[-1], settle + 2, name="falling")

    def _pair(
        self,
        m: Module,
        code: Value,
        factor: Value,
        falling: Value,
        valid: Value,
        keep: Value,
        hold: Value,
    ) -> Value:
        """Keep two sums in one accumulator, and count what the lower has carried into the upper.

        A product is under half of the lower field's range, so its top bit shows every wrap.
        """
        bits = self._core.accumulator_bits
        total = Signal(signed(_LOWER_SUM_BITS + bits), reset_less=True, name="sums")
        product = delay(m, code * factor, name="product")
        with m.If(valid):
            m.d.sync += total.eq(Mux(keep, total, 0) + product)
        kept = delay(m, keep | ~valid, name="kept")
        now = total[_LOWER_SUM_BITS - 1]
        before = delay(m, now & (keep | ~valid), name="before")
        wraps = Signal(max(1, bits - _LOWER_SUM_BITS), reset_less=True, name="wraps")
        up, down = before & ~now & ~falling, now & ~before & falling
        counted = (Mux(kept, wraps, 0) + Cat(up | down, down).as_signed())[: len(wraps)]
        m.d.sync += wraps.eq(counted)
        held = Signal(len(total), reset_less=True, name="held")
        held_wraps = Signal.like(wraps, name="held_wraps")
        with m.If(hold):
            m.d.sync += [held.eq(total), held_wraps.eq(counted)]
        return Cat(held[:_LOWER_SUM_BITS], held_wraps, held[_LOWER_SUM_BITS:])

    def _split(self, m: Module, both: Value, row: int, channel: int) -> None:
        shape = self._core.sum_shape()
        low, high = both[: -shape.width], both[-shape.width :]
        high -= low[_LOWER_SUM_BITS:].as_signed()
        m.d.comb += self.sums[row][channel].eq(register(m, shape, low.as_signed(), "low"))
        m.d.comb += self.sums[row][channel + 1].eq(register(m, shape, high, "high"))
