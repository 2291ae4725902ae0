"""Counting samples into frames, and deciding which of them are answered."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.units.pipeline import wire

SAMPLES = stream.Signature(data.StructLayout({"data": 8, "first": 1}))


def ending(bits: int) -> stream.Signature:
    """Return a stream that marks the `last` item of each frame."""
    return stream.Signature(data.StructLayout({"data": bits, "last": 1}))


class Framer(wiring.Component):
    """Passes frames of `size` samples on, and drops those that are shorter or longer.

    The core takes a frame before it answers the one before, so that their layers overlap. If no
    good frame follows, this gives filler until the answers that are owed are out, and then asks
    for a restart.

    Parameters
    ----------
    patience
        The cycles to wait for the next frame, once the core has drained and owes an answer.
    startup
        The cycles from the start of a run until the core is sure to take input.

    Members
    -------
    abandon : In
        The source has given up on the frame that it began.
    running : In
        The core is in a run.
    drained : In
        The core has taken all that was passed on.
    answer_began, answering : In
        A frame's first value was taken from the core a cycle ago; some have yet to leave.
    clear : In
        The core, and all that lies between here and it, is being emptied.
    owed : Out
        A good frame's answer has yet to begin.
    restart : Out
        Only filler is left in the core.
    dropped : Out
        A pulse for each frame of the wrong length. A long one is known by its first extra sample,
        and keeps its answer if that has begun already.
    idle : Out
        Nothing is under way, and the core waits for input.
    """

    def __init__(self, size: int, patience: int, startup: int) -> None:
        self._size, self._patience, self._startup = size, patience, startup
        inputs = "abandon", "running", "drained", "answer_began", "answering", "clear"
        flags = dict.fromkeys(inputs, In(1))
        flags |= dict.fromkeys(("owed", "restart", "dropped", "idle"), Out(1))
        super().__init__({"i": In(SAMPLES), "o": Out(ending(8)), **flags})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        out = self.o
        held, holding = Signal(self.i.payload.shape(), reset_less=True), Signal()
        position, at_last = Signal(range(self._size)), Signal(init=self._size == 1)
        inside, just_ended, filling = Signal(), Signal(), Signal()
        owed, ended, overran = Signal(3), Signal(), Signal()

        starts = wire(m, holding & held.first & ~inside & self.running & ~owed[-1], name="starts")
        goes_on = holding & ~held.first & inside
        offered = wire(m, (starts & ~overran | goes_on) & ~filling & ~self.abandon, name="offered")
        moves = wire(m, offered & out.ready, name="moves")
        stray = wire(m, holding & ~held.first & ~inside, name="stray")
        short = wire(m, inside & (holding & held.first | self.abandon), name="is_short")
        long = wire(m, stray & just_ended, name="is_long")
        ends = wire(m, moves & at_last, name="ends")
        cancels = wire(m, overran & (owed > self.answer_began), name="cancels")
        pending = wire(m, (owed != 0) | self.answering, name="pending")
        m.d.comb += [
            self.i.ready.eq(~holding | moves | stray),
            out.payload.data.eq(held.data),
            out.payload.last.eq(at_last),
            out.valid.eq(offered | filling),
            self.owed.eq((owed != 0) & ~overran),
            self.restart.eq(filling & ~pending),
        ]
        with m.If(self.i.ready):
            m.d.sync += [held.eq(self.i.payload), holding.eq(self.i.valid)]
        with m.If(moves):
            m.d.sync += [inside.eq(~at_last), just_ended.eq(ends)]
            m.d.sync += position.eq(Mux(at_last, 0, position + 1))
            m.d.sync += at_last.eq(Mux(at_last, at_last.init, position == max(0, self._size - 2)))
        with m.If(stray):
            m.d.sync += just_ended.eq(0)
        with m.If(short):
            m.d.sync += inside.eq(0)
        with m.If(self.abandon):
            m.d.sync += holding.eq(0)
        m.d.sync += [ended.eq(ends), overran.eq(long), self.dropped.eq(short | long)]
        m.d.sync += owed.eq(owed + ended - self.answer_began - cancels)

        resting = wire(m, self.running & ~inside & ~(holding & held.first), name="resting")
        impatient = self._lasted(m, resting & pending & self.drained, self._patience, "waited")
        with m.If(short | cancels | impatient & ~inside & ~offered):
            m.d.sync += filling.eq(1)
        with m.If(self.clear):
            m.d.sync += [filling.eq(0), position.eq(0), at_last.eq(at_last.init)]
        quiet = wire(m, resting & ~pending & ~filling, name="quiet")
        m.d.sync += self.idle.eq(quiet & self._lasted(m, quiet, self._startup, "started"))
        return m

    @staticmethod
    def _lasted(m: Module, condition: Any, cycles: int, name: str) -> Any:
        """Return whether a condition had held for `cycles`, a power of two, until a cycle ago."""
        age = Signal(cycles.bit_length(), name=name)
        with m.If(~condition):
            m.d.sync += age.eq(0)
        with m.Elif(~age[-1]):
            m.d.sync += age.eq(age + 1)
        return age[-1]
