"""From the beats that the core gives to scores, and the best class among them."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, signed
from amaranth.lib import data, memory, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.fabric import ceil_div, index_bits
from bitmill_hw.units.pipeline import delay, delay_strobe, register

_SCALE_BITS = 26
"""What a float32 has, with its sign, and room for a bias as large as the product."""


def score_digits(value_bits: int, digit_bits: int) -> int:
    """Return the length of a score in fixed point."""
    return ceil_div(value_bits + _SCALE_BITS, digit_bits)


def _values(bits: int) -> stream.Signature:
    return stream.Signature(data.StructLayout({"value": signed(bits), "last": 1}))


class Unpacker(wiring.Component):
    """Cuts beats into the values of a frame's `outputs`, each a count and the bits of one value.

    Members
    -------
    owed : In
        Another frame's values are wanted.
    began, busy : Out
        A frame's first value was taken a cycle ago; some of that frame's have yet to leave.
    """

    def __init__(self, bus_bits: int, outputs: Sequence[tuple[int, int]], value_bits: int) -> None:
        self._outputs = outputs
        flags = {"owed": In(1), "began": Out(1), "busy": Out(1)}
        super().__init__(
            flags | {"i": In(stream.Signature(bus_bits)), "o": Out(_values(value_bits))}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        beat, out, outputs = self.i.payload, self.o, self._outputs
        which, taken = Signal(range(len(outputs))), Signal(range(max(x for x, _ in outputs)))
        half = Signal(range(len(beat) // 16))
        wide = Cat(Const(bits > 16) for _, bits in outputs).bit_select(which, 1)
        # Values leave two cycles apart or more, so this has time to settle.
        reached = Cat(taken == count - 1 for count, _ in outputs).bit_select(which, 1)
        ends = delay(m, reached, name="ends")
        last = ends & (which == len(outputs) - 1)
        wanted = ~out.valid & (self.busy | self.owed)
        m.d.comb += self.i.ready.eq(wanted & (ends | (half | wide).all()))
        m.d.sync += self.began.eq(wanted & self.i.valid & ~self.busy)
        with m.If(wanted & self.i.valid):
            narrow, whole = beat.word_select(half, 16), beat.word_select(half[1:], 32)
            m.d.sync += [
                out.payload.value.eq(Mux(wide, whole.as_signed(), narrow.as_signed())),
                out.payload.last.eq(last),
                out.valid.eq(1),
                self.busy.eq(1),
                half.eq(Mux(ends, 0, (half | wide) + 1)),
                taken.eq(Mux(ends, 0, taken + 1)),
                which.eq(Mux(last, 0, which + ends)),
            ]
        with m.If(out.valid & out.ready):
            m.d.sync += [out.valid.eq(0), self.busy.eq(~out.payload.last)]
        return m


class Ranker(wiring.Component):
    """Passes values on, and finds the largest ``value * scale + bias`` of a frame's first ones.

    It works a digit at a time, least significant first, and compares scores as unsigned numbers.

    Members
    -------
    fill : In
        After reset it takes, for each of the `classes`, a byte for each digit of a score: that
        digit of the scale, and above it that of the bias.
    best : Out
        The first class with the largest score, up to and with the value on `o`.
    """

    def __init__(self, classes: int, value_bits: int, digit_bits: int) -> None:
        self._classes, self._digit_bits = classes, digit_bits
        self._digits = score_digits(value_bits, digit_bits)
        streams = {"i": In(_values(value_bits)), "o": Out(_values(value_bits))}
        fill = In(stream.Signature(8))
        super().__init__(streams | {"fill": fill, "best": Out(index_bits(classes))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        value, out, depth = self.i.payload.value, self.o, self._classes * self._digits
        bits = self._digit_bits
        m.submodules.factors = factors = memory.Memory(
            shape=2 * bits, depth=depth, init=[], attrs={"no_rw_check": 1}
        )
        write, read = factors.write_port(), factors.read_port()
        address, filled = Signal(range(depth)), Signal()
        index, digit = Signal(range(self._classes + 1)), Signal(range(self._digits + 1))
        reading, ranked = Signal(), Signal()
        passes = ranked | (index == self._classes)
        m.d.comb += [
            self.fill.ready.eq(~filled),
            write.en.eq(self.fill.valid & ~filled),
            write.addr.eq(address),
            write.data.eq(self.fill.payload),
            read.addr.eq(address),
            reading.eq(self.i.valid & ~passes & (digit != self._digits)),
            out.payload.eq(self.i.payload),
            out.valid.eq(self.i.valid & passes),
            self.i.ready.eq(out.ready & passes),
        ]
        m.d.sync += digit.eq(digit + reading)
        with m.If(write.en | reading):
            m.d.sync += address.eq(address + 1)
            with m.If(address == depth - 1):
                m.d.sync += [address.eq(0), filled.eq(1)]

        # Sums of gated copies, because the core may have every multiplier.
        entry = delay(m, read.data, name="entry")
        terms = [entry[bits:], *(Mux(entry[bit], value << bit, 0) for bit in range(bits))]
        shape, summing = signed(len(value) + bits + 1), delay_strobe(m, reading, 2, name="summing")
        while len(terms) > 1:
            threes = (terms[k : k + 3] for k in range(0, len(terms), 3))
            terms = [register(m, shape, sum(three), "product") for three in threes]
            summing = delay_strobe(m, summing)
        total = Signal(shape, reset_less=True)
        m.d.sync += total.eq(Mux(summing, (total >> bits) + terms[0], 0))

        comparing = delay_strobe(m, summing, name="comparing")
        score, record = (
            Signal(self._digits * bits, reset_less=True, name=name) for name in ("score", "record")
        )
        ours, theirs, wins = total[:bits], record[:bits], Signal()
        with m.If(comparing):
            m.d.sync += [score.eq(Cat(score[bits:], ours)), record.eq(record.rotate_right(bits))]
            m.d.sync += wins.eq(Cat(wins, ours) > Cat(0, theirs))
        with m.If(delay_strobe(m, comparing, name="compared") & ~comparing):
            m.d.sync += [ranked.eq(1), wins.eq(0)]
            with m.If(wins | (index == 0)):
                m.d.sync += [record.eq(score), self.best.eq(index)]
        with m.If(out.valid & out.ready):
            m.d.sync += [ranked.eq(0), digit.eq(0)]
            m.d.sync += index.eq(Mux(out.payload.last, 0, index + ranked))
        return m
