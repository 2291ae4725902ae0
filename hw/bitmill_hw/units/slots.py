"""The finisher's time: each cycle is a slot, which takes some channels of every row's pixel.

Nothing after an engine can stall. So an engine ends a tile only when its tile before has had its
slots, and a tag for each slot travels beside the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw.units.pipeline import any_of, choose, countdown, delay, delay_strobe, gate, wire


class Move(Enum):
    """The loop that moves on after a tile."""

    POOL = 0
    X = 1
    Y = 2
    TILE = 3
    END = 4


def walk_layout(bits: int) -> data.StructLayout:
    """Return the layout of an address that follows the loops: its start, and what it adds at each
    move.
    """
    return data.StructLayout(dict.fromkeys(("start", "x", "y", "tile"), bits))


def jump(walk: Any, move: Any) -> Value:
    moves = {"x": Move.X, "y": Move.Y, "tile": Move.TILE}
    return any_of(gate(walk[name], move == kind) for name, kind in moves.items())


@dataclass(frozen=True)
class Places:
    """What varies from tile to tile."""

    rows: int
    border_classes: int
    """Along each axis."""

    @property
    def layout(self) -> data.StructLayout:
        """`rows` are those whose pixel lies in the result. A row's border class is the sum of
        `y_class` and its own of `x_classes`."""
        count = self.border_classes
        classes = {
            "y_class": range(count * (count - 1) + 1),
            "x_classes": data.ArrayLayout(range(count), self.rows),
        }
        return data.StructLayout({"move": Move, "rows": self.rows, **classes})

    def tag(self, engines: int) -> data.StructLayout:
        """A slot repeats for each round of its thresholds. A `ragged` one has the last channels."""
        flags = dict.fromkeys(("valid", "slot_ends", "tile_ends", "ragged"), 1)
        return data.StructLayout({**flags, "engine": range(engines), "place": self.layout})


def drain_layout(slots: int, rounds: int) -> data.StructLayout:
    """Return the layout of three counts, each less one: the slots of a tile, those of the last
    tile, and the rounds of a slot.
    """
    return data.StructLayout(
        {"slots": range(slots), "last_slots": range(slots), "rounds": range(rounds)}
    )


class SlotArbiter(wiring.Component):
    """Gives out slots, a whole tile's at a time. A later engine goes before an earlier one.

    A core holds a finished tile while it sums the next. So that tile can wait for another engine's
    slots to end, and its own engine need not.

    Members
    -------
    wants, last_tile : In
        For each engine: its next step ends a tile; and that tile has the last channels.
    granted : Out
        For each engine, in the same cycle.
    place, placed : In
        From each engine, `lag` cycles after a grant.
    tag : Out
        The first of a tile's comes at least ``lag + 1`` cycles after its grant.
    """

    def __init__(self, places: Places, drain: data.StructLayout, engines: int, lag: int) -> None:
        self._lag = lag
        super().__init__(
            {
                "drain": In(data.ArrayLayout(drain, engines)),
                "wants": In(engines),
                "last_tile": In(engines),
                "granted": Out(engines),
                "place": In(data.ArrayLayout(places.layout, engines)),
                "placed": In(engines),
                "tag": Out(places.tag(engines)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        engines, tag = len(self.wants), self.tag
        busy = Signal()
        free = Signal()
        owner = Signal(engines - 1, reset_less=True)
        last_tile = Signal(reset_less=True)
        waiting = Signal(engines, name="waiting") if engines > 1 else Const(0, 1)
        waiting_last = Signal(engines, reset_less=True)
        requests = wire(m, waiting | self.wants, name="requests")
        lasts = wire(m, waiting & waiting_last | ~waiting & self.last_tile, name="lasts")
        asking = requests[1:]
        counts = [
            Mux(last, x.last_slots, x.slots) for last, x in zip(lasts, self.drain, strict=True)
        ]
        rounds = choose(Mux(free, asking, owner), [drain.rounds for drain in self.drain])
        slot_ends = countdown(m, "round", rounds, enable=Const(1), load=free)
        last_slot = countdown(
            m, "slot", choose(asking, counts), enable=Const(1), load=free, steps=slot_ends
        )
        m.d.comb += [
            free.eq(~busy | slot_ends & last_slot),
            self.granted.eq(~waiting & Cat(free | (owner != k) for k in range(engines))),
        ]
        m.d.sync += busy.eq(requests.any() | ~free)
        with m.If(free):
            m.d.sync += [owner.eq(asking), last_tile.eq(choose(asking, list(lasts)))]
        if engines > 1:
            served = Cat(free & ~requests[k + 1 :].any() for k in range(engines))
            m.d.sync += [
                waiting.eq((waiting | self.wants & self.granted) & ~served),
                waiting_last.eq(lasts),
            ]

        flags = Cat(slot_ends, slot_ends & last_slot, last_tile & last_slot, owner)
        m.d.comb += tag.valid.eq(delay_strobe(m, busy, self._lag))
        m.d.comb += Cat(tag.slot_ends, tag.tile_ends, tag.ragged, tag.engine).eq(
            delay(m, flags, self._lag, name="flags")
        )
        places = [Signal.like(tag.place, reset_less=True, name="place") for _ in self.place]
        for kept, place, placed in zip(places, self.place, self.placed, strict=True):
            with m.If(placed):
                m.d.sync += kept.eq(place)
        m.d.comb += tag.place.eq(choose(tag.engine, places))
        return m


class Timeline:
    """The slots' tags at each later cycle, and what follows from them.

    `orders` are the engines' instructions, which stay steady until their last slot has passed.
    """

    def __init__(self, m: Module, tag: Any, orders: Sequence[Any], starts: Value) -> None:
        self.m, self._orders, self.starts = m, orders, starts
        self._tags = [tag]

    def tag(self, time: int) -> Any:
        assert time >= 0
        while len(self._tags) <= time:
            earlier, name = self._tags[-1], f"tag{len(self._tags)}"
            later = Signal(earlier.shape(), name=name)
            self.m.d.comb += later.eq(delay(self.m, earlier.as_value(), name=f"{name}_bits"))
            self.m.d.comb += later.valid.eq(
                delay_strobe(self.m, earlier.valid, name=f"{name}_valid")
            )
            self._tags.append(later)
        return self._tags[time]

    def ends(self, time: int) -> Value:
        """Return whether the slot at `time` is its instruction's last."""
        tag = self.tag(time)
        return tag.valid & tag.tile_ends & (tag.place.move == Move.END)

    def field(self, time: int, name: str, derive: Callable[[Any], Any] | None = None) -> Any:
        """Return a field of the instruction whose slot is at `time`, or something that follows from
        it.
        """
        values = [derive(order) if derive else order[name] for order in self._orders]
        if len(values) == 1:
            return delay(self.m, values[0], name=name) if derive else values[0]
        later = Signal(values[0].shape(), reset_less=True, name=name)
        self.m.d.sync += later.eq(choose(self.tag(time - 1).engine, values))
        return later

    def held(self, time: int, name: str, cycles: int) -> list[Any]:
        """Return a field at `time` and in some cycles after it, for the price of one."""
        values = [self.field(time, name)]
        for _ in range(cycles):
            values.append(delay(self.m, values[-1], len(self._orders) > 1))
        return values

    def pointer(
        self,
        time: int,
        name: str,
        moves: Callable[[Any, Any], Value],
        step: Callable[[Any], Any] = lambda order: 1,
        pools: bool = False,
    ) -> Signal:
        """Return an address in a table, which starts at the field `name` and steps when a tag
        `moves` it.

        Each tile of a channel reads the same words. With `pools`, so does each pixel, but not each
        position of its pool.
        """

        def follow(order: Any, tag: Any, address: Signal, mark: Signal) -> tuple[Value, Value]:
            move = tag.place.move
            rewinds = tag.tile_ends & (move != Move.TILE) & ~(pools & (move == Move.POOL))
            return Mux(rewinds, mark, address + step(order)), tag.tile_ends & (move == Move.TILE)

        return self._follow(time, name, lambda order: order[name], moves, follow)

    def walk(self, time: int, name: str, moves: Callable[[Any, Any], Value]) -> Signal:
        """Return a slot's address in a tensor, by the `walk_layout` in the field `name`."""
        ahead = self.tag(time - 1 - (len(self._orders) > 1)).place.move

        def follow(order: Any, tag: Any, address: Signal, mark: Signal) -> tuple[Value, Value]:
            leap = delay(self.m, jump(order[name], ahead), name=f"{name}_jump")
            return Mux(tag.tile_ends, mark + leap, address + 1), tag.tile_ends

        return self._follow(time, name, lambda order: order[name].start, moves, follow)

    def _follow(
        self,
        time: int,
        name: str,
        start: Callable[[Any], Value],
        moves: Callable[[Any, Any], Value],
        follow: Callable[[Any, Any, Signal, Signal], tuple[Value, Value]],
    ) -> Signal:
        """`follow` gives an engine's next address, and whether that becomes its mark."""
        m, shared = self.m, len(self._orders) > 1
        tag, addresses = self.tag(time - shared), []
        for engine, order in enumerate(self._orders):
            address = Signal(len(start(order)), reset_less=True, name=f"{name}_address")
            mark = Signal.like(address, name=f"{name}_mark")
            following, marks = follow(order, tag, address, mark)
            following = Mux(self.starts[engine], start(order), following)[: len(address)]
            following = wire(m, following, name=f"{name}_next")
            ours = tag.valid & (tag.engine == engine) & moves(order, tag)
            with m.If(self.starts[engine] | ours):
                m.d.sync += address.eq(following)
            with m.If(self.starts[engine] | ours & marks):
                m.d.sync += mark.eq(following)
            addresses.append(address)
        return delay(m, choose(tag.engine, addresses), shared, name=f"{name}_address")
