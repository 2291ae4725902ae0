"""The vector core: it takes windows of 16-bit values to the finisher, each channel on its own."""

from typing import Any, ClassVar

from amaranth import Module, Mux, Shape, Signal, Value, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In
from pydantic import Field

from bitmill_hw.fabric import Logic
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.core import Combine, Core, Storage
from bitmill_hw.units.memory import table_ram
from bitmill_hw.units.multiplier import multiplier_latency, multiply
from bitmill_hw.units.pipeline import below, choose, delay

VALUE_BITS = 16


def value_storage(frame: Frame) -> Storage:
    """Return the RAM for values. Every design has it, for its outputs at least."""
    return Storage(Memory.VALUES, VALUE_BITS, 1, 1, ((range(frame.channels * VALUE_BITS),),))


class VectorCore(Core):
    """Does depthwise convolutions, pools, resampling and moves, and feeds lone affines."""

    title: ClassVar = "vector unit"
    weights: ClassVar = Memory.VECTOR_WEIGHTS
    wants: ClassVar = {
        **Core.wants,
        "sums": "a vector unit that adds",
        "weight_bits": "{}-bit weights in the vector unit",
        "accumulator_bits": "{}-bit sums in the vector unit",
        "maximum": "a vector unit that takes maxima",
        "picks": "a vector unit that reorders channels",
    }

    sums: bool = False
    weight_bits: int = Field(default=0, ge=0, le=9)
    """0 leaves its multipliers out."""
    accumulator_bits: int = Field(default=VALUE_BITS, ge=VALUE_BITS, le=40)
    maximum: bool = False
    picks: bool = False

    def storage(self, frame: Frame) -> Storage:
        return value_storage(frame)

    def slots(self, frame: Frame) -> int:
        return 1

    def fields(self, frame: Frame) -> dict[str, Any]:
        return {"combine": Combine}

    def tables(self, frame: Frame) -> dict[Memory, list[int]]:
        # For a maximum, a weight's lowest bit asks for the minimum instead.
        bits = max(self.weight_bits, self.maximum)
        return {self.weights: [frame.channels * bits]} if bits else {}

    def sum_shape(self) -> Shape:
        return signed(self.accumulator_bits)

    def operand_latency(self, frame: Frame) -> int:
        """Return the cycles from the operands to their weights."""
        return max(frame.read_latency * bool(self.tables(frame)), 2 * self.picks)

    def product_latency(self, frame: Frame) -> int:
        return multiplier_latency(frame) if self.weight_bits else 0

    def ready(self, frame: Frame) -> int:
        return self.operand_latency(frame) + self.product_latency(frame) + 2

    def drained(self, frame: Frame) -> int:
        return 0

    def logic(self, frame: Frame) -> Logic:
        lanes, bits = frame.lanes, self.accumulator_bits
        return Logic(
            adders=lanes * (bits * self.sums + VALUE_BITS * self.maximum),
            choices=lanes * VALUE_BITS * 3 * self.picks,
            gates=lanes * bits * self.sums / 2,
            delays=lanes * (bits + VALUE_BITS * self.operand_latency(frame)),
            multipliers=lanes * bool(self.weight_bits),
        )

    def array(self, frame: Frame) -> "VectorUnit":
        return VectorUnit(self, frame)


class VectorUnit(wiring.Component):
    """An accumulator for each lane of the finisher.

    Members
    -------
    combine : In
        Steady for a whole instruction.
    inside, part : In
        With the operands: the rows whose tap lies in the image, and one more than the channel
        that a pick takes.
    """

    def __init__(self, core: VectorCore, frame: Frame) -> None:
        self._core, self._frame = core, frame
        extra = {
            "combine": In(Combine),
            "inside": In(frame.rows),
            "part": In(range(frame.channels + 1)),
        }
        super().__init__(core.ports(frame) | extra)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        core, frame = self._core, self._frame
        mode = {x: delay(m, self.combine == x, name=x.name.lower()) for x in Combine}
        lead, multiplying = core.operand_latency(frame), core.product_latency(frame)
        control = delay(m, self.control, lead + multiplying)
        first = ~(control.keep | control.double)
        summing = delay(m, mode[Combine.SUM] | mode[Combine.WEIGH], name="summing")
        factors, minima = self._weights(m, mode[Combine.WEIGH], lead)
        hold = delay(m, control.last, name="hold")
        turn = Signal(frame.channels, reset_less=True)
        with m.If(control.valid):
            m.d.sync += turn.eq(Mux(first, 2, turn << 1))

        for row, word in enumerate(self.operands):
            values = [word.word_select(channel, VALUE_BITS) for channel in range(frame.channels)]
            values = self._picked(m, values, mode[Combine.PICK], lead)
            inside = delay(m, self.inside[row], lead + multiplying, name="inside")
            filled = Signal(reset_less=True)
            empty = first | ~filled
            with m.If(control.valid):
                m.d.sync += filled.eq(inside | ~empty)
            for channel, value in enumerate(values):
                total = Signal(core.sum_shape(), reset_less=True, name="sum")
                term, takes = value.as_signed(), control.valid
                if multiplying:
                    term = multiply(m, frame, term, factors[channel])
                if core.maximum:
                    larger = below(
                        frame.fabric, *(x[:VALUE_BITS].as_signed() for x in (total, term))
                    )
                    better = empty | (larger ^ minima[channel])
                    takes &= ~mode[Combine.MAXIMUM] | inside & better
                if core.picks:
                    takes &= ~mode[Combine.PICK] | (
                        first if channel == 0 else turn[channel] & ~first
                    )
                with m.If(takes):
                    m.d.sync += total.eq(
                        Mux(summing & ~first, total, 0) + term if core.sums else term
                    )
                with m.If(hold):
                    m.d.sync += self.sums[row][channel].eq(total)
        return m

    def _weights(self, m: Module, weighs: Value, lead: int) -> tuple[list[Value], list[Value]]:
        """Return each channel's factor, `lead` cycles after the operands, and its wish for the
        minimum.
        """
        core, frame = self._core, self._frame
        sections = core.tables(frame).get(core.weights)
        if not sections:
            return [], []
        address = delay(m, self.weight_address, lead - frame.read_latency)
        word = table_ram(m, frame, "weights", core.weights, self.fill, address, sections)
        bits = len(word) // frame.channels
        weights = [word.word_select(channel, bits) for channel in range(frame.channels)]
        factors = [Mux(weighs, weight, 1).as_signed() for weight in weights]
        minima = [delay(m, x[0], core.product_latency(frame), name="minimum") for x in weights]
        return factors, minima

    def _picked(self, m: Module, values: list[Value], picks: Value, lead: int) -> list[Value]:
        """Return a row's values `lead` cycles later, or one of them in every channel."""
        if self._core.picks:
            picked = delay(m, choose(self.part, [values[0], *values]), name="picked")
            values = [Mux(picks, picked, delay(m, value, name="value")) for value in values]
        return [delay(m, value, lead - self._core.picks, name="value") for value in values]
