"""Loop nests in hardware, and the addresses that follow them."""

from collections.abc import Mapping
from typing import Any

from amaranth import Cat, Const, Module, Signal, Value

from bitmill_hw import isa
from bitmill_hw.gateware.pipeline import any_of, delay, delay_strobe, gate, wire


class Nest:
    """Nested counters, innermost first, that move on in each cycle when `advance` is high.

    Attributes
    ----------
    remaining : dict of Signal
        Each loop's iterations still to come, down to 0.
    ends : dict of Value
        High in the last iteration of a loop and of all those inside it.
    """

    def __init__(self, m: Module, counts: Mapping[str, Value], start: Value, advance: Value):
        self._m, self._start = m, start
        self.remaining: dict[str, Signal] = {}
        self.ends: dict[str, Value] = {}
        self._moves: dict[str, Value] = {}
        inner_end = Const(1)
        for name, count in counts.items():
            remaining = Signal(len(count), reset_less=True, name=f"{name}_remaining")
            last = Signal(reset_less=True, name=f"{name}_last")
            with m.If(start | advance & inner_end):
                with m.If(start | last):
                    m.d.sync += [remaining.eq(count), last.eq(count == 0)]
                with m.Else():
                    m.d.sync += [remaining.eq(remaining - 1), last.eq(remaining == 1)]
            self.remaining[name] = remaining
            self._moves[name] = advance & inner_end & ~last
            self.ends[name] = inner_end = wire(m, inner_end & last, name=f"{name}_ends")
        self._moves[isa.REPEAT] = advance & inner_end

    def follow(self, walk: isa.Walk, instruction: Any, late: int = 0) -> Signal:
        """A walk's value, ``timing.WALK + late`` cycles after the iteration that it belongs to."""
        m, fields = self._m, instruction[walk.name]
        moves = Cat(any_of(self._moves[loop] for loop in loops.split()) for loops in walk.jumps)
        moves = delay_strobe(m, moves, 1 + late)
        jump = any_of(gate(fields.jumps[index], move) for index, move in enumerate(moves))
        jump = delay(m, jump, name=f"{walk.name}_jump")
        value = Signal(len(fields.start), reset_less=True, name=walk.name)
        with m.If(self._start):
            m.d.sync += value.eq(fields.start)
        with m.Else():
            m.d.sync += value.eq(value + jump)
        return value
