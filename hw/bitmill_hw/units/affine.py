"""The parts that work on 16-bit values: the affine, the shortcut's add, and look-up tables."""

from typing import Any, ClassVar

from amaranth import Cat, Mux, Value, signed
from amaranth.lib import data

from bitmill.model.ops import MAX_SHIFT
from bitmill_hw.fabric import Logic, ceil_div
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.memory import table_ram
from bitmill_hw.units.part import Lanes, Part, Surroundings, each
from bitmill_hw.units.pipeline import below, choose, delay, register
from bitmill_hw.units.vector import VALUE_BITS

VALUE = signed(VALUE_BITS)
LOOKUP_WORDS = 256
_BIAS_BITS = 33
_LIMITS = data.StructLayout({"low": VALUE, "high": VALUE})


def _clip(
    around: Surroundings, x: Value, beyond: Value, negative: Value, limits: Any, then: Any
) -> Value:
    """Return `x` within limits, two cycles later. If it is `beyond` 16 bits, only its sign counts.

    `then` is the same limits a cycle later.
    """
    m, fabric, x = around.m, around.frame.fabric, x[:VALUE_BITS].as_signed()
    under = delay(m, below(fabric, x, limits.low), name="under")
    over = delay(m, below(fabric, limits.high, x), name="over")
    beyond, negative = delay(m, beyond, name="beyond"), delay(m, negative, name="negative")
    limit = Mux(Mux(beyond, negative, under), then.low, then.high)
    return register(
        m, VALUE, Mux(beyond | under | over, limit, delay(m, x, name="value")), "clipped"
    )


class AffineUnit(Part):
    """``clip((t * slope + bias) >> shift)``, with a slope for each sign of t.

    It shifts only by multiples of `shift_step`, which saves much of each lane. The compiler scales
    slopes and biases up to the next multiple, into the hard multiplier's spare bits.
    """

    title: ClassVar = "affine unit"
    wants: ClassVar = {"multiplies": "the product of two tensors"}

    multiplies: bool = False
    """Whether a second tensor can take the slope's place."""

    def shift_step(self, frame: Frame) -> int:
        # A tensor cannot be scaled up beforehand.
        return 1 if self.multiplies else min(8, frame.fabric.multiplier_bits - VALUE_BITS + 1)

    def shifts(self, frame: Frame) -> int:
        return ceil_div(MAX_SHIFT, self.shift_step(frame)) + 1

    def fields(self, frame: Frame) -> dict[str, Any]:
        return {
            "shift": range(self.shifts(frame)),
            "limits": _LIMITS,
            "multiply": int(self.multiplies),
        }

    def entries(self, frame: Frame) -> dict[str, Any]:
        spare = self.shift_step(frame) - 1
        slopes = dict.fromkeys(("positive", "negative"), signed(VALUE_BITS + spare))
        return {
            "slopes": data.StructLayout(slopes),
            "bias": data.StructLayout({"bias": signed(_BIAS_BITS + spare)}),
        }

    def latency(self, frame: Frame) -> int:
        return 6 + (self.shifts(frame) > 4)

    def logic(self, frame: Frame) -> Logic:
        spare, shifts = self.shift_step(frame) - 1, self.shifts(frame)
        adds = 0 if frame.family == "xc7" else _BIAS_BITS + spare
        shifter = VALUE_BITS * shifts if shifts <= 4 else 4 * VALUE_BITS + 22 * ceil_div(shifts, 4)
        return Logic(
            adders=frame.lanes * (adds + 2 * VALUE_BITS),
            choices=frame.lanes
            * ((2 + self.multiplies) * (VALUE_BITS + spare) + shifter + 3 * VALUE_BITS),
            gates=frame.lanes * 20 + 40,
            delays=frame.lanes * 3 * VALUE_BITS,
            multipliers=frame.lanes,
        )

    def build(self, around: Surroundings, time: int, lanes: Lanes) -> Lanes:
        m, frame, timeline = around.m, around.frame, around.timeline
        step, count, end = self.shift_step(frame), self.shifts(frame), time + self.latency(frame)
        slopes, biases = around.parameters("slopes", time), around.parameters("bias", time + 2)
        width = _BIAS_BITS + step - 1
        shift, fine = timeline.held(time + 3, "shift", 1)
        # The bits that must all equal the sign, for the result to fit 16 bits.
        upper = timeline.field(
            time + 3, "upper_bits",
            lambda order: Cat(order.shift <= bit // step for bit in range(width - VALUE_BITS)),
        )  # fmt: skip
        limits, then = timeline.held(end - 2, "limits", 1)
        others = around.other(time) if self.multiplies else []
        multiply = timeline.field(time, "multiply") if others else None

        def apply(t: Value, row: int, channel: int) -> Value:
            slope = Mux(t[-1], slopes[channel].negative, slopes[channel].positive)
            slope = Mux(multiply, others[row][channel], slope) if others else slope
            product = delay(
                m, delay(m, t, name="t") * delay(m, slope, name="slope"), name="product"
            )
            total = register(m, signed(width), product + biases[channel].bias, "biased")
            sign = total[-1]
            beyond = ((total[VALUE_BITS - 1 : -1] ^ sign.replicate(len(upper))) & upper).any()
            if count <= 4:
                y = choose(shift, [(total >> step * k)[:VALUE_BITS] for k in range(count)])
            else:
                coarse = [(total >> step * k)[: VALUE_BITS + 3 * step] for k in range(0, count, 4)]
                y = delay(m, choose(shift[2:], coarse), name="coarse")
                y = choose(fine[:2], [y[step * k :][:VALUE_BITS] for k in range(4)])
            beyond, sign = (delay(m, x, end - time - 5, name="overflow") for x in (beyond, sign))
            return _clip(around, delay(m, y, name="shifted"), beyond, sign, limits, then)

        return each(lanes, apply)


class Shortcut(Part):
    """Adds a second tensor from the value memory, and clips the sum."""

    title: ClassVar = "shortcut adder"

    def fields(self, frame: Frame) -> dict[str, Any]:
        return {"add": 1, "sum_limits": _LIMITS}

    def latency(self, frame: Frame) -> int:
        return 3

    def logic(self, frame: Frame) -> Logic:
        address = frame.address_bits(Memory.VALUES)
        return Logic(
            adders=frame.lanes * 3 * VALUE_BITS + 2 * address,
            choices=frame.lanes * 3 * VALUE_BITS + 9 * address,
            gates=frame.lanes * 4,
            delays=frame.lanes * 2 * VALUE_BITS,
        )

    def build(self, around: Surroundings, time: int, lanes: Lanes) -> Lanes:
        m, timeline = around.m, around.timeline
        others, adds = around.other(time - 1), timeline.field(time - 1, "add")
        limits, then = timeline.held(time + 1, "sum_limits", 1)

        def add(x: Value, row: int, channel: int) -> Value:
            other = register(m, VALUE, Mux(adds, others[row][channel], 0), "other")
            total = delay(m, x + other, name="total")
            return _clip(around, total, total[-1] ^ total[-2], total[-1], limits, then)

        return each(lanes, add)


class Lookups(Part):
    """Replaces an 8-bit code by its entry in a table. Every lane has its own copy."""

    title: ClassVar = "look-up table unit"

    def fields(self, frame: Frame) -> dict[str, Any]:
        return {"look_up": 1, "lookups": frame.address_bits(Memory.LOOKUPS)}

    def tables(self, frame: Frame) -> dict[Memory, list[int]]:
        return {Memory.LOOKUPS: [VALUE_BITS]}

    def copies(self, frame: Frame) -> int:
        return frame.lanes

    def latency(self, frame: Frame) -> int:
        return frame.read_latency + 1

    def logic(self, frame: Frame) -> Logic:
        bits = frame.lanes * VALUE_BITS
        return Logic(choices=2 * bits, delays=bits * frame.read_latency)

    def build(self, around: Surroundings, time: int, lanes: Lanes) -> Lanes:
        m, frame, timeline = around.m, around.frame, around.timeline
        first, fill = timeline.field(time, "lookups"), around.fills[Memory.LOOKUPS]
        wanted = timeline.field(time + frame.read_latency, "look_up")

        def look_up(x: Value, row: int, channel: int) -> Value:
            # Every table has 256 words, so each starts at a multiple of that.
            name, address = f"lookups{row}_{channel}", Cat(x[:8], first[8:])
            entry = table_ram(m, frame, name, Memory.LOOKUPS, fill, address, [VALUE_BITS])
            return register(
                m, VALUE, Mux(wanted, entry, delay(m, x, frame.read_latency)), "looked_up"
            )

        return each(lanes, look_up)
