"""A serial wire: 8 data bits, no parity and one stop bit, with packets delimited as in SLIP."""

from fractions import Fraction
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out

from bitmill_boards.links import slip
from bitmill_boards.links.gateware.beats import wire_signature


def _bit_timer(m: Module, cycles: Fraction, running: Value, first: Fraction) -> Value:
    """Tick `first` cycles after `running` rises, and then every `cycles` on average."""
    period, step = cycles.numerator, cycles.denominator
    left = Signal(signed(period.bit_length() + 1), reset_less=True)
    tick = left[-1]
    m.d.sync += left.eq(left + Mux(tick, period - step, -step))
    with m.If(~running):
        m.d.sync += left.eq(round(first * step) - step - 1)
    return tick


class Receiver(wiring.Component):
    """`cycles` is the length of a bit. `o.payload` stays for a bit's time after `o.valid`."""

    def __init__(self, cycles: Fraction) -> None:
        self._cycles = cycles
        super().__init__({"rx": In(1, init=1), "o": Out(stream.Signature(8, always_ready=True))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        line, receiving, bit = Signal(init=1), Signal(), Signal(range(10), reset_less=True)
        m.submodules.synchronizer = FFSynchronizer(self.rx, line, init=1)
        # On average the start is seen half a cycle late, and the timer rounds up by as much.
        tick = _bit_timer(m, self._cycles, receiving, self._cycles / 2 - Fraction(3, 4))
        m.d.sync += self.o.valid.eq(0)
        with m.If(~receiving):
            m.d.sync += [receiving.eq(~line), bit.eq(0)]
        with m.Elif(tick):
            m.d.sync += bit.eq(bit + 1)
            with m.If(bit == 0):
                m.d.sync += receiving.eq(~line)
            with m.Elif(bit == 9):
                m.d.sync += [receiving.eq(0), self.o.valid.eq(line)]
            with m.Else():
                m.d.sync += self.o.payload.eq(Cat(self.o.payload[1:], line))
        return m


class Transmitter(wiring.Component):
    """`cycles` is the length of a bit."""

    def __init__(self, cycles: Fraction) -> None:
        self._cycles = cycles
        super().__init__({"i": In(stream.Signature(8)), "tx": Out(1, init=1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        # The data, then the stop bit, which is also the last 1 to leave the register.
        rest, sending = Signal(9, reset_less=True), Signal()
        tick = _bit_timer(m, self._cycles, sending, self._cycles)
        m.d.comb += self.i.ready.eq(~sending)
        with m.If(~sending):
            m.d.sync += [sending.eq(self.i.valid), self.tx.eq(~self.i.valid)]
            m.d.sync += rest.eq(Cat(self.i.payload, 1))
        with m.Elif(tick):
            m.d.sync += [sending.eq(rest != 0), self.tx.eq(rest[0] | (rest == 0))]
            m.d.sync += rest.eq(rest >> 1)
        return m


class SerialWire(wiring.Component):
    """Packets on two pins. `cycles` is the length of a bit."""

    def __init__(self, cycles: Fraction) -> None:
        self._cycles = cycles
        pins = {"rx": In(1, init=1), "tx": Out(1, init=1)}
        super().__init__(pins | {"wire": Out(wire_signature(8, address_bits=0))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.receiver = receiver = Receiver(self._cycles)
        m.submodules.transmitter = transmitter = Transmitter(self._cycles)
        m.d.comb += [receiver.rx.eq(self.rx), self.tx.eq(transmitter.tx)]
        self._decode(m, receiver.o)
        self._encode(m, transmitter.i)
        return m

    def _decode(self, m: Module, received: Any) -> None:
        byte, escaped, out = received.payload, Signal(), self.wire.requests
        m.d.sync += [
            out.valid.eq(received.valid & (byte != slip.ESCAPE)),
            out.payload.data.eq(Mux(escaped, Mux(byte[0], slip.ESCAPE, slip.END), byte)),
            out.payload.end.eq(byte == slip.END),
            out.payload.intact.eq(~escaped),
        ]
        with m.If(received.valid):
            m.d.sync += escaped.eq(byte == slip.ESCAPE)

    def _encode(self, m: Module, out: Any) -> None:
        beat, escaped, closing = self.wire.replies, Signal(), Signal()
        byte = beat.payload.data
        special = (byte == slip.END) | (byte == slip.ESCAPE)
        m.d.comb += out.valid.eq(beat.valid | closing)
        with m.If(closing):
            m.d.comb += out.payload.eq(slip.END)
            m.d.sync += closing.eq(~out.ready)
        with m.Elif(special & ~escaped):
            m.d.comb += out.payload.eq(slip.ESCAPE)
            m.d.sync += escaped.eq(beat.valid & out.ready)
        with m.Else():
            code = Mux(byte[0], slip.ESCAPED_ESCAPE, slip.ESCAPED_END)
            m.d.comb += [out.payload.eq(Mux(escaped, code, byte)), beat.ready.eq(out.ready)]
            with m.If(beat.valid & out.ready):
                m.d.sync += [escaped.eq(0), closing.eq(beat.payload.last)]
