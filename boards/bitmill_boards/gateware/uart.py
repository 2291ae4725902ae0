"""A UART: 8 data bits, no parity, one stop bit."""

from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out


class Receiver(wiring.Component):
    """`o.payload` stays for more than a bit's time after `o.valid`."""

    def __init__(self, divisor: int) -> None:
        self._divisor = divisor
        super().__init__({"rx": In(1, init=1), "o": Out(stream.Signature(8, always_ready=True))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        line = Signal(init=1)
        m.submodules.synchronizer = FFSynchronizer(self.rx, line, init=1)
        timer = Signal(range(self._divisor), reset_less=True)
        bit = Signal(range(10), reset_less=True)
        receiving = Signal()
        m.d.sync += [self.o.valid.eq(0), timer.eq(timer - 1)]
        with m.If(~receiving):
            m.d.sync += [receiving.eq(~line), timer.eq(self._divisor // 2 - 1), bit.eq(0)]
        with m.Elif(timer == 0):
            m.d.sync += [timer.eq(self._divisor - 1), bit.eq(bit + 1)]
            with m.If(bit == 0):
                m.d.sync += receiving.eq(~line)
            with m.Elif(bit == 9):
                m.d.sync += [receiving.eq(0), self.o.valid.eq(line)]
            with m.Else():
                m.d.sync += self.o.payload.eq(Cat(self.o.payload[1:], line))
        return m


class Transmitter(wiring.Component):
    def __init__(self, divisor: int) -> None:
        self._divisor = divisor
        super().__init__({"i": In(stream.Signature(8)), "tx": Out(1, init=1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        timer, sending = Signal(range(self._divisor), reset_less=True), Signal()
        # The data, then the stop bit, which is also the last 1 to leave the register.
        rest = Signal(9, reset_less=True)
        m.d.comb += self.i.ready.eq(~sending)
        m.d.sync += timer.eq(timer - 1)
        with m.If(~sending):
            m.d.sync += [sending.eq(self.i.valid), self.tx.eq(~self.i.valid)]
            m.d.sync += [rest.eq(Cat(self.i.payload, 1)), timer.eq(self._divisor - 1)]
        with m.Elif(timer == 0):
            m.d.sync += [sending.eq(rest != 0), self.tx.eq(rest[0] | (rest == 0))]
            m.d.sync += [rest.eq(rest >> 1), timer.eq(self._divisor - 1)]
        return m
