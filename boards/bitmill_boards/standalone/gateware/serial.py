"""Frames and answers on a UART, as plain bytes and lines of text."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.standalone.gateware.intake import pixels
from bitmill_hw.fabric import index_bits
from bitmill_hw.units.pipeline import choose

CLASS_MARK = ">"


class Counter(wiring.Component):
    """Marks frames of `size` bytes. One begins after a `pause` of so many cycles, or on `again`.

    Members
    -------
    paused : Out
        A pulse at each pause.
    """

    def __init__(self, size: int, pause: int) -> None:
        self._size, self._pause = size, pause
        flags = {"again": In(1), "paused": Out(1)}
        super().__init__(
            flags | {"i": In(stream.Signature(8, always_ready=True)), "o": Out(pixels(1))}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        count, quiet = Signal(range(self._size + 1)), Signal(range(self._pause + 1))
        m.d.comb += [
            self.o.valid.eq(self.i.valid),
            self.o.payload.colours.eq(self.i.payload),
            self.o.payload.first.eq(count == 0),
            self.o.payload.last.eq(count == self._size - 1),
        ]
        m.d.sync += self.paused.eq(quiet == self._pause - 1)
        with m.If(self.i.valid):
            m.d.sync += [count.eq(count + (count != self._size)), quiet.eq(0), self.paused.eq(0)]
        with m.Elif(quiet != self._pause):
            m.d.sync += quiet.eq(quiet + 1)
        with m.If(self.paused | self.again):
            m.d.sync += count.eq(self.i.valid)
            m.d.comb += self.o.payload.first.eq(1)
        return m


class Printer(wiring.Component):
    """Writes a line for each answer: its values in hexadecimal, then ``>`` and the class.

    Members
    -------
    idle : In
        A line does not end until this has been high, so that its reader may then send a frame.
    ends : Out
        A pulse as a line ends.
    """

    def __init__(self, digits: int, classes: int) -> None:
        self._digits, self._classes = digits, classes
        answer = data.StructLayout({"value": 4 * digits, "best": index_bits(classes), "last": 1})
        streams = {"i": In(stream.Signature(answer)), "o": Out(stream.Signature(8))}
        super().__init__(streams | {"idle": In(1), "ends": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        answer, out = self.i.payload, self.o
        places = len(str(max(self._classes - 1, 0)))
        place, rested = Signal(range(max(self._digits, places))), Signal()
        decimals, counted = Signal(data.ArrayLayout(4, places)), Signal.like(answer.best)
        m.d.sync += rested.eq(rested | self.idle)
        with m.If(out.ready):
            m.d.sync += out.valid.eq(0)

        def put(character: Any, then: str, when: Any = 1) -> None:
            with m.If(~out.valid & when):
                m.d.sync += [out.payload.eq(character), out.valid.eq(1)]
                m.next = then

        def spell(number: Any, digits: int, state: str, then: str, when: Any = 1) -> None:
            nibble = choose(place, [number[4 * k : 4 * k + 4] for k in reversed(range(digits))])
            put(choose(nibble, [Const(x, 8) for x in b"0123456789abcdef"]), state, when)
            with m.If(~out.valid & when):
                m.d.sync += place.eq(place + 1)
                with m.If(place == digits - 1):
                    m.d.sync += place.eq(0)
                    m.next = then

        with m.FSM():
            with m.State("value"):
                spell(answer.value, self._digits, "value", "space", self.i.valid)
            with m.State("space"):
                m.d.comb += self.i.ready.eq(~out.valid & ~answer.last)
                put(ord(" "), "value")
                with m.If(~out.valid & answer.last):
                    m.next = "count"
            with m.State("count"):
                with m.If(counted == answer.best):
                    m.d.comb += self.i.ready.eq(1)
                    m.d.sync += [counted.eq(0), rested.eq(0)]
                    m.next = "mark" if self._classes else "return"
                with m.Else():
                    m.d.sync += counted.eq(counted + 1)
                    for k, decimal in enumerate(decimals):
                        with m.If(Cat(decimals[j] == 9 for j in range(k)).all()):
                            m.d.sync += decimal.eq(Mux(decimal == 9, 0, decimal + 1))
            if self._classes:
                with m.State("mark"):
                    put(ord(CLASS_MARK), "class")
                with m.State("class"):
                    spell(decimals.as_value(), places, "class", "return")
            with m.State("return"):
                m.d.sync += decimals.eq(0)
                put(ord("\r"), "newline")
            with m.State("newline"):
                put(ord("\n"), "value", rested)
                m.d.comb += self.ends.eq(~out.valid & rested)
        return m
