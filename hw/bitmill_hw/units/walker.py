"""An engine's loop nest, and the addresses and coordinates that follow it.

The loops are, from the inside: the terms of a window, the planes or pieces of those terms, the
positions of a fused pool, x, y, and tiles of output channels.
"""

from dataclasses import dataclass
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.fabric import Logic
from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units import reader
from bitmill_hw.units.core import CONTROL
from bitmill_hw.units.memory import fill_layout, table_ram
from bitmill_hw.units.pipeline import countdown, delay, delay_strobe, register_or_zero, wire
from bitmill_hw.units.slots import Move, Places, jump, walk_layout


@dataclass(frozen=True, eq=False)
class Nest:
    """The widths of one engine's loops, which are the widest that its cores need."""

    frame: Frame
    places: Places
    taps: Memory
    groups: int
    address_bits: int
    weight_bits: int
    """Of a weight address."""
    parts: int
    steps: tuple[int, int]
    """The most activation planes, and weight words, of a term."""
    pool_bits: int
    pads: bool

    @property
    def latency(self) -> int:
        """The cycles from a step of the nest to its window and taps."""
        return 1 + self.frame.read_latency

    @property
    def tap(self) -> data.StructLayout:
        return reader.tap_layout(self.frame, self.address_bits, self.parts)

    @property
    def sections(self) -> list[int]:
        return [self.groups * self.tap.size]

    @property
    def source(self) -> data.StructLayout:
        return reader.source_layout(self.frame, self.address_bits, self.pads)

    @property
    def window(self) -> data.StructLayout:
        return reader.window_layout(self.frame, self.address_bits)

    def fields(self) -> dict[str, Any]:
        frame, extent, banked = self.frame, self.frame.extent_bits, self.frame.rows > 1
        edges = data.ArrayLayout(extent, self.places.border_classes - 1)
        counts = {
            "term": frame.address_bits(self.taps),
            "activation_plane": range(self.steps[0]),
            "weight_plane": range(self.steps[1]),
            "pool": self.pool_bits,
            "x": extent,
            "y": extent,
            "tile": frame.address_bits(Memory.AFFINES),
        }
        return {
            "counts": data.StructLayout(counts),
            "corrections": data.ArrayLayout(2, 2),
            "source": self.source,
            "address": walk_layout(self.address_bits),
            "x_starts": data.ArrayLayout(extent, frame.rows),
            "x_step": extent,
            "x_leap": extent * banked,
            "last_phase": frame.span_bits * banked,
            "x_first": extent * banked,
            "x_stop": extent * banked,
            "y_start": extent,
            "y_step": extent,
            "x_edges": edges,
            "y_edges": edges,
            "x_classes": range(self.places.border_classes + 1) if edges.length else 0,
            "taps": frame.address_bits(self.taps),
            "own_taps": 1,
            "weights": self.weight_bits,
        }

    def logic(self) -> Logic:
        frame, extent = self.frame, self.frame.extent_bits
        counts = self.fields()["counts"].size
        pointers = frame.address_bits(self.taps) + self.weight_bits
        edges = (self.places.border_classes - 1) * (frame.rows + 1)
        return Logic(
            adders=counts
            + pointers
            + self.weight_bits
            + self.address_bits
            + extent * (1 + frame.rows + edges)
            + (2 * extent * frame.rows + frame.span_bits) * (frame.rows > 1),
            choices=2 * counts
            + 5 * pointers
            + 5 * self.address_bits
            + 2 * extent * (frame.rows + 2),
            gates=60 + 3 * edges,
            delays=40 + 6 * self.weight_bits,
        )


class Walker(wiring.Component):
    """Steps through an instruction's loops, one term in each cycle that it may.

    Members
    -------
    pause : In
        It must not step in the next cycle.
    wants, last_tile, granted : Out, Out, In
        Its next step ends a tile; that tile has the last channels; and it may take such a step.
    window, taps, control, planes, weight_address : Out
        ``nest.latency`` cycles after the step. `planes` is its activation and weight plane.
    place, placed : Out
        Two cycles later still, for the step that ends a tile: where its results go.
    """

    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        planes = {"activation": range(nest.steps[0]), "weight": range(nest.steps[1])}
        super().__init__(
            {
                "instruction": In(data.StructLayout(nest.fields())),
                "start": In(1),
                "pause": In(1),
                "granted": In(1),
                "fill": In(fill_layout(nest.frame, nest.taps, nest.sections)),
                "wants": Out(1),
                "last_tile": Out(1),
                "window": Out(nest.window),
                "taps": Out(data.ArrayLayout(nest.tap, nest.groups)),
                "control": Out(CONTROL),
                "planes": Out(data.StructLayout(planes)),
                "weight_address": Out(nest.weight_bits),
                "place": Out(nest.places.layout),
                "placed": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        nest, order, start = self._nest, self.instruction, self.start
        counts, late = order.counts, nest.latency

        running, ready, advance = (Signal(name=x) for x in ("running", "ready", "advance"))
        term_last = countdown(m, "term", counts.term, enable=start | advance, load=start)
        planes, step_last, fresh = self._planes(m, advance & term_last)
        tile_ends = term_last & step_last
        m.d.comb += [
            self.wants.eq(ready & tile_ends),
            advance.eq(ready & (~tile_ends | self.granted)),
        ]
        ends = wire(m, self.wants & self.granted, name="ends")
        lasts: list[Value] = []
        for name in ("pool", "x", "y", "tile"):
            steps = Cat(lasts).all()
            lasts.append(
                countdown(m, name, counts[name], enable=start | ends, load=start, steps=steps)
            )
        m.d.comb += self.last_tile.eq(lasts[-1])
        goes_on = start | running & ~(ends & Cat(lasts).all())
        m.d.sync += [running.eq(goes_on), ready.eq(goes_on & ~self.pause)]
        move = Signal(Move)
        m.d.comb += move.eq(Move.END)
        for kind, last in reversed(list(zip(Move, lasts, strict=False))):
            with m.If(~last):
                m.d.comb += move.eq(kind)

        control = Signal(CONTROL)
        begun = Signal(reset_less=True)
        in_step = Signal(reset_less=True)
        with m.If(start | advance):
            m.d.sync += [begun.eq(~start & ~tile_ends), in_step.eq(~start & ~term_last)]
        m.d.comb += [
            control.valid.eq(advance),
            control.keep.eq(in_step | ~fresh),
            control.double.eq(begun & ~in_step & fresh),
            control.last.eq(ends | start),
            control.heavy.eq(planes.as_value().any()),
            control.correction.eq(order.corrections[planes.weight == counts.weight_plane]),
        ]
        m.d.comb += self.control.eq(delay(m, control, late))
        m.d.comb += self.planes.eq(delay(m, planes, late))

        stepped = delay_strobe(m, advance, name="stepped")
        rewinds, ended, move = delay(m, term_last), delay_strobe(m, ends), delay(m, move)
        next_tile = ended & (move == Move.TILE)
        tap = self._taps(m, stepped, rewinds, ended & (move == Move.POOL), ended, next_tile)
        m.d.comb += self.taps.eq(
            table_ram(m, nest.frame, "taps", nest.taps, self.fill, tap, nest.sections)
        )
        weight = self._pointer(
            m, "weight", order.weights, counts.weight_plane + 1, stepped, rewinds, next_tile
        )
        weight = (weight + delay(m, planes.weight, name="weight_plane"))[: nest.weight_bits]
        m.d.comb += self.weight_address.eq(delay(m, weight, late - 1, name="weight_address"))
        self._follow(m, delay_strobe(m, ended, late - 1), delay(m, move, late - 1))
        return m

    def _planes(self, m: Module, moves: Value) -> tuple[Any, Signal, Signal]:
        """Visit pairs of planes by descending exponent. Returns the pair, whether it is the last,
        and whether it is the first with its exponent."""
        counts = self.instruction.counts
        pair, corner = (
            Signal.like(self.planes, reset_less=True, name=x) for x in ("pair", "corner")
        )
        last, fresh = Signal(reset_less=True, name="step_last"), Signal(reset_less=True)
        with m.If(self.start | moves):
            with m.If(self.start | last):
                top = Cat(counts.activation_plane, counts.weight_plane)
                m.d.sync += [pair.eq(top), corner.eq(top), last.eq(top == 0), fresh.eq(1)]
            with m.Else():
                # The corner moves by arithmetic, so that its enable is no later than `moves`.
                turns = (pair.activation == counts.activation_plane) | (pair.weight == 0)
                lower = corner.activation != 0
                activation = corner.activation - (turns & lower)
                weight = corner.weight - (turns & ~lower)
                m.d.sync += [
                    corner.activation.eq(activation),
                    corner.weight.eq(weight),
                    pair.activation.eq(Mux(turns, activation, pair.activation + 1)),
                    pair.weight.eq(Mux(turns, weight, pair.weight - 1)),
                    last.eq(turns & (corner.activation + corner.weight == 1)),
                    fresh.eq(turns),
                ]
        return pair, last, fresh

    def _pointer(
        self,
        m: Module,
        name: str,
        first: Value,
        step: Any,
        moves: Value,
        rewinds: Value,
        onward: Value,
    ) -> Signal:
        """Return an address that goes over the same words again and again, until it is sent
        `onward`.
        """
        pointer, mark = (Signal(len(first), reset_less=True, name=name + x) for x in ("", "_mark"))
        following = Mux(self.start, first, Mux(rewinds & ~onward, mark, pointer + step))
        following = wire(m, following[: len(first)], name=f"{name}_next")
        with m.If(self.start | moves):
            m.d.sync += pointer.eq(following)
        with m.If(self.start | onward):
            m.d.sync += mark.eq(following)
        return pointer

    def _taps(
        self, m: Module, moves: Value, rewinds: Value, pools: Value, ended: Value, next_tile: Value
    ) -> Value:
        """Each position of a pool has its own taps, and each tile may have."""
        order = self.instruction
        onward = wire(m, next_tile & order.own_taps, name="onward")
        if not self._nest.pool_bits:
            return self._pointer(m, "tap", order.taps, 1, moves, rewinds, onward)
        tap, mark, first = (
            Signal.like(order.taps, reset_less=True, name=x)
            for x in ("tap", "tap_mark", "first_tap")
        )
        following = Mux(rewinds & ~pools & ~onward, Mux(ended, first, mark), tap + 1)
        following = wire(m, Mux(self.start, order.taps, following)[: len(tap)], name="tap_next")
        for pointer, enable in (tap, moves), (mark, ended), (first, onward):
            with m.If(self.start | enable):
                m.d.sync += pointer.eq(following)
        return tap

    def _follow(self, m: Module, ended: Value, move: Any) -> None:
        """Move the windows on after each tile, and say where that tile's results go."""
        order, window, frame = self.instruction, self.window, self._nest.frame
        across = wire(m, ended & (move == Move.X), name="across")
        down = wire(m, ended & (move == Move.Y), name="down")
        again = wire(m, self.start | ended & (move == Move.TILE), name="again")
        with m.If(self.start):
            m.d.sync += window.address.eq(order.address.start)
        with m.Elif(ended):
            m.d.sync += window.address.eq(window.address + jump(order.address, move))
        with m.If(again):
            m.d.sync += window.y.eq(order.y_start)
        with m.Elif(down):
            m.d.sync += window.y.eq(window.y + order.y_step)
        leaps = window.phase == order.last_phase
        step = Mux(leaps, order.x_leap, order.x_step) if frame.rows > 1 else order.x_step
        with m.If(again | down):
            m.d.sync += [window.x.eq(order.x_starts), window.phase.eq(0)]
        with m.Elif(across):
            m.d.sync += [x.eq(x + step) for x in window.x]
            m.d.sync += window.phase.eq(Mux(leaps, 0, window.phase + order.x_step))

        place = self.place
        m.d.comb += self.placed.eq(delay_strobe(m, ended, 2, name="placed"))
        m.d.comb += place.move.eq(delay(m, move, 2))
        if frame.rows > 1:
            rows = Cat((x >= order.x_first) & (x < order.x_stop) for x in window.x)
            m.d.comb += place.rows.eq(delay(m, rows, 2, name="rows"))
        else:
            m.d.comb += place.rows.eq(1)
        if self._nest.places.border_classes > 1:
            above = (
                register_or_zero(m, order.x_classes, window.y >= y, "y_class")
                for y in order.y_edges
            )
            m.d.sync += place.y_class.eq(sum(above))
            for kind, x in zip(place.x_classes, window.x, strict=True):
                m.d.sync += kind.eq(sum(delay(m, x >= edge, name="past") for edge in order.x_edges))
