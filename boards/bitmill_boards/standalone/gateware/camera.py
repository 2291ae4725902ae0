"""The camera's front end: from its pins to frames of the model's size."""

from typing import Any

import numpy as np
from amaranth import Cat, ClockDomain, Const, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import data, memory, stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out

from bitmill_boards.standalone.camera import LUMA, RGB565, Axis, Camera, Shape, widened
from bitmill_boards.standalone.gateware.frames import SAMPLES
from bitmill_boards.standalone.gateware.intake import Intake, pixels
from bitmill_hw.units.pipeline import choose, delay, delay_strobe, register, wire

PINS = wiring.Signature({"pclk": Out(1), "href": Out(1), "vsync": Out(1), "data": Out(8)})

_TICK = data.StructLayout({"data": 8, "line": 1, "frame": 1, "lost": 1})
"""One cycle of the pixel clock: within a `line`; at an edge of the `frame` sync; after a gap."""
_TICKS = stream.Signature(_TICK, always_ready=True)
_CROSSING_BITS = 4


class Crossing(wiring.Component):
    """Samples the pins at each rising edge of the pixel clock, which must be the slower clock.

    It has no reset, so that it cannot mistake one for the start of a frame.
    """

    def __init__(self) -> None:
        super().__init__({"camera": In(PINS), "o": Out(_TICKS)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        pins = self.camera
        m.domains.pixel = domain = ClockDomain(reset_less=True, local=True)
        m.d.comb += domain.clk.eq(pins.pclk)
        m.submodules.ring = ring = memory.Memory(
            shape=_TICK, depth=1 << _CROSSING_BITS, init=[], attrs={"no_rw_check": 1}
        )
        write, read = ring.write_port(domain="pixel"), ring.read_port()
        written, taken, written_gray, taken_gray, seen_written, seen_taken = (
            Signal(_CROSSING_BITS + 1, reset_less=True, name=name)
            for name in ("written", "taken", "ahead", "behind", "seen_ahead", "seen_behind")
        )
        m.submodules.forward = FFSynchronizer(written_gray, seen_written)
        m.submodules.back = FFSynchronizer(taken_gray, seen_taken, o_domain="pixel")

        tick, syncs, primed = Signal(_TICK), Signal(2), Signal(2)
        full = _gray(written) == seen_taken ^ 3 << _CROSSING_BITS - 1
        m.d.pixel += [tick.data.eq(pins.data), tick.line.eq(pins.href), tick.lost.eq(full)]
        m.d.pixel += [syncs.eq(Cat(pins.vsync, syncs)), primed.eq(Cat(1, primed))]
        m.d.pixel += [written.eq(written + write.en), written_gray.eq(_gray(written))]
        m.d.comb += [write.addr.eq(written), write.en.eq(~full), write.data.eq(tick)]
        m.d.comb += write.data.frame.eq(syncs.xor() & primed[1])

        waiting = wire(m, _gray(taken) != seen_written, name="waiting")
        m.d.sync += [taken.eq(taken + waiting), taken_gray.eq(_gray(taken))]
        m.d.comb += read.addr.eq(taken)
        m.d.comb += self.o.payload.eq(delay(m, read.data, name="tick"))
        m.d.comb += self.o.valid.eq(delay_strobe(m, waiting, 2))
        return m


def _gray(count: Value) -> Value:
    return count ^ count >> 1


class Boxes(wiring.Component):
    """Follows an axis from reset, a pixel at each `step`.

    Members
    -------
    inside, first, last : Out
        The pixel is in a box; is its first; is its last.
    index : Out
        That box, or the next.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        flags = dict.fromkeys(("inside", "first", "last"), Out(1))
        super().__init__(flags | {"step": In(1), "index": Out(range(axis.boxes + 1))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        axis = self._axis
        gap, rest = axis.pitch - axis.box, axis.length % axis.boxes
        skip = Signal(range(max(axis.first, gap + 1) + 1), init=axis.first)
        place, fraction = Signal(range(axis.box)), Signal(range(axis.boxes))
        m.d.comb += self.inside.eq((skip == 0) & (self.index != axis.boxes))
        m.d.comb += [self.first.eq(place == 0), self.last.eq(place == axis.box - 1)]
        with m.If(self.step & self.inside):
            m.d.sync += place.eq(place + 1)
            with m.If(self.last):
                carries = fraction >= axis.boxes - rest if rest else Const(0)
                m.d.sync += [self.index.eq(self.index + 1), skip.eq(Mux(carries, gap + 1, gap))]
                m.d.sync += fraction.eq(fraction + Mux(carries, rest - axis.boxes, rest))
        with m.Elif(self.step & (skip != 0)):
            m.d.sync += skip.eq(skip - 1)
        return m


class Shrinker(wiring.Component):
    """Crops frames, and gives the mean of each box of pixels.

    A frame begins at either edge of its sync, so that both polarities work.

    Members
    -------
    broken : Out
        A line had the wrong length or lost a byte, and the rest of its frame is ignored.
    ended : Out
        No more of the last frame's pixels will come.
    """

    def __init__(self, camera: Camera, shape: Shape) -> None:
        self._camera, self._shape = camera, shape
        flags = {"broken": Out(1), "ended": Out(1)}
        super().__init__(flags | {"i": In(_TICKS), "o": Out(pixels(shape[2]))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        camera, tick, ticks = self._camera, self.i.payload, self.i.valid
        line_bytes = camera.width * camera.pixel_bytes
        in_line, sound = Signal(), Signal()
        count, word = Signal(range(line_bytes + 1)), Signal(8 * camera.pixel_bytes, reset_less=True)
        frame_begins = wire(m, ticks & tick.frame, name="frame_begins")
        line_ends = wire(m, ticks & in_line & ~tick.line, name="line_ends")
        whole = count == line_bytes
        wrong = line_ends & ~whole | ticks & (tick.line & whole | tick.lost)
        with m.If(ticks):
            m.d.sync += [in_line.eq(tick.line), count.eq(Mux(tick.line, count + 1, 0))]
            m.d.sync += word.eq(Cat(tick.data, word))
        m.d.sync += [sound.eq(frame_begins | sound & ~wrong), self.broken.eq(sound & wrong)]

        # A pixel is placed a cycle after its last byte, before the end of its line takes effect.
        completes = ticks & tick.line & (count[0] | (camera.pixel_bytes == 1))
        arrived = delay_strobe(m, completes, name="arrived")
        down, across = map(Boxes, camera.axes(self._shape))
        m.submodules.down = ResetInserter(frame_begins)(down)
        m.submodules.across = ResetInserter(line_ends | frame_begins)(across)
        m.d.comb += [down.step.eq(line_ends), across.step.eq(arrived)]
        counts = arrived & sound & down.inside & across.inside
        self._average(m, self._colours(m, word), counts, down, across)
        m.d.comb += self.ended.eq(delay_strobe(m, frame_begins | sound & wrong, 4, name="ended"))
        return m

    def _colours(self, m: Module, word: Signal) -> list[Value]:
        """Return the model's channels of a pixel, two cycles later."""
        colours = self._shape[2]
        if self._camera.format == "grey":
            return [delay(m, word, 2, name="grey")] * colours
        fields = [word[low : low + bits] for low, bits in RGB565]
        if colours == 3:
            return [delay(m, Cat(x[2 * len(x) - 8 :], x), 2, name="colour") for x in fields]
        shares = []
        for field, weight in zip(fields, LUMA, strict=True):
            table = np.rint(weight * widened(np.arange(1 << len(field)), len(field)))
            shares.append(register(m, 8, choose(field, [Const(int(x), 8) for x in table]), "share"))
        return [register(m, 8, sum(shares), "luma")]

    def _average(
        self, m: Module, colours: list[Value], counts: Value, down: Boxes, across: Boxes
    ) -> None:
        rows, columns, _ = self._shape
        tall, wide = (axis.box for axis in self._camera.axes(self._shape))
        shift = (tall * wide).bit_length() - 1
        layout = data.ArrayLayout(8 + shift, len(colours))
        sums, start = Signal(layout, reset_less=True), Signal(layout, reset_less=True)
        counts = delay_strobe(m, counts, 2, name="counts")
        opens, closes = (delay(m, x, 2) for x in (across.first, across.last))
        closed = delay_strobe(m, counts & closes, name="closed")
        m.d.sync += start.eq(layout.const([tall * wide // 2] * len(colours)))
        if tall > 1:
            m.submodules.line = line = memory.Memory(
                shape=layout, depth=columns, init=[], attrs={"no_rw_check": 1}
            )
            write, read = line.write_port(), line.read_port()
            m.d.comb += [read.addr.eq(across.index), write.addr.eq(delay(m, across.index, 3))]
            m.d.comb += [write.data.eq(sums), write.en.eq(closed)]
            with m.If(~delay(m, down.first)):
                m.d.sync += start.eq(read.data)
        with m.If(counts):
            for total, before, colour in zip(sums, start, colours, strict=True):
                m.d.sync += total.eq(Mux(opens, before, total) + colour)
        first = (down.index == 0) & (across.index == 0)
        last = (down.index == rows - 1) & (across.index == columns - 1)
        m.d.comb += [
            self.o.valid.eq(closed & delay(m, down.last, 3)),
            self.o.payload.colours.eq(Cat(total[shift:] for total in sums)),
            self.o.payload.first.eq(delay(m, first, 3, name="first")),
            self.o.payload.last.eq(delay(m, last, 3, name="last")),
        ]


class FrontEnd(wiring.Component):
    """``bitmill_camera``: a camera's frames as samples, but only those that begin while `idle`.

    Members
    -------
    abandon : Out
        A frame that was begun on `o` is given up.
    broken : Out
        A pulse for each frame with a line of the wrong length, or with too fast a pixel clock.
    """

    def __init__(self, camera: Camera, shape: Shape, depth: int) -> None:
        self._camera, self._shape, self._depth = camera, shape, depth
        flags = {"idle": In(1), "abandon": Out(1), "broken": Out(1)}
        super().__init__(flags | {"camera": In(PINS), "o": Out(SAMPLES)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.crossing = crossing = Crossing()
        m.submodules.shrinker = shrinker = Shrinker(self._camera, self._shape)
        m.submodules.intake = intake = Intake(self._shape[2], self._depth)
        wiring.connect(m, wiring.flipped(self.camera), crossing.camera)
        wiring.connect(m, crossing.o, shrinker.i)
        wiring.connect(m, shrinker.o, intake.i)
        wiring.connect(m, intake.o, wiring.flipped(self.o))
        m.d.comb += [intake.idle.eq(self.idle), intake.broken.eq(shrinker.ended)]
        m.d.comb += [self.abandon.eq(intake.abandon), self.broken.eq(shrinker.broken)]
        return m
