"""The way in for a source that cannot wait."""

from typing import Any

from amaranth import Cat, Module, Mux, ResetInserter, Signal
from amaranth.lib import data, fifo, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.standalone.gateware.frames import SAMPLES
from bitmill_hw.units.pipeline import wire

SHORTEST_QUEUE = 2


def pixels(colours: int) -> stream.Signature:
    """Pixels that come whether or not they are wanted, with the ends of each frame marked."""
    layout = {"colours": data.ArrayLayout(8, colours), "first": 1, "last": 1}
    return stream.Signature(data.StructLayout(layout), always_ready=True)


class Intake(wiring.Component):
    """Queues up to `depth` pixels of a frame that begins while `idle`, and skips any other whole.

    Members
    -------
    broken : In
        The source's frame will not be finished.
    abandon : Out
        A frame that was taken is given up: it broke off, or the queue ran over.
    """

    def __init__(self, colours: int, depth: int) -> None:
        self._colours, self._depth = colours, depth
        flags = {"idle": In(1), "broken": In(1), "abandon": Out(1)}
        super().__init__(flags | {"i": In(pixels(colours)), "o": Out(SAMPLES)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        pixel, out = self.i.payload, self.o
        kind = fifo.SyncFIFO if self._depth <= SHORTEST_QUEUE else fifo.SyncFIFOBuffered
        queue = kind(width=8 * self._colours, depth=self._depth)
        m.submodules.queue = ResetInserter(self.abandon)(queue)
        taking, unfinished, colour = Signal(), Signal(), Signal(range(self._colours))

        begins = wire(m, self.i.valid & pixel.first, name="begins")
        accepts = wire(m, begins & self.idle & ~unfinished & ~self.abandon, name="accepts")
        m.d.comb += [
            queue.w_data.eq(pixel.colours),
            queue.w_en.eq(accepts | self.i.valid & ~pixel.first & taking),
            out.valid.eq(queue.r_rdy),
            out.payload.data.eq(queue.r_data.word_select(colour, 8)),
            queue.r_en.eq(out.ready & (colour == self._colours - 1)),
        ]
        with m.If(out.valid & out.ready):
            m.d.sync += [colour.eq(Mux(queue.r_en, 0, colour + 1)), out.payload.first.eq(0)]
        with m.If(begins):
            m.d.sync += taking.eq(accepts)
        with m.If(accepts):
            m.d.sync += [unfinished.eq(1), out.payload.first.eq(1), colour.eq(0)]
        with m.If(queue.w_en & pixel.last):
            m.d.sync += unfinished.eq(0)
        m.d.sync += self.abandon.eq(0)
        with m.If(unfinished & (self.broken | begins | queue.w_en & ~queue.w_rdy)):
            m.d.sync += [self.abandon.eq(1), Cat(taking, unfinished).eq(0)]
        return m
