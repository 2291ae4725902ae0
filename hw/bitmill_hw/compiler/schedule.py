"""Ordering instructions so that the engines work side by side, and making them wait."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice

from bitmill_hw import isa
from bitmill_hw.compiler.cycles import Clock, duration
from bitmill_hw.compiler.instructions import Instruction, Transfer, conflict
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import Engine, When

Issued = tuple[Instruction, frozenset[Engine]]
"""An instruction, and the other engines that it waits for."""

_REWIND = 3
_LOWER_LEADS, _HIGHER_LEADS = (0.75, 0.5), (1.15, 1.3, 1.5)
_PATIENCE = 0.25
"""An instruction gives way to a more urgent one that can start within this share of its cycles."""


def _waits(instruction: Instruction, latest: Mapping[Engine, Instruction]) -> frozenset[Engine]:
    """Work out what to wait for.

    An engine runs one instruction at a time, so only its latest can still be in the way.
    """
    others = ((engine, x) for engine, x in latest.items() if engine != instruction.engine)
    return frozenset(engine for engine, other in others if conflict(instruction, other))


def with_waits(instructions: Sequence[Instruction], loops: bool = False) -> list[Issued]:
    """Give each instruction its waits.

    In a program that `loops`, the last instructions come just before the first.
    """
    latest = {instruction.engine: instruction for instruction in instructions if loops}
    issued = []
    for instruction in instructions:
        issued.append((instruction, _waits(instruction, latest)))
        latest[instruction.engine] = instruction
    return issued


def _queue(instruction: Instruction) -> Hashable:
    """Instructions of one queue keep their order. A transfer from or to a backing store has none
    but itself, so it may overtake others."""
    backed = isinstance(instruction, Transfer) and instruction.backing is not None
    return instruction if backed else (instruction.engine, instruction.when)


def _predecessors(instructions: Sequence[Instruction]) -> dict[Instruction, set[Instruction]]:
    """Return, for each instruction, enough of the earlier ones that it must follow to imply the
    rest.
    """
    lowest: dict[Memory, float] = defaultdict(lambda: math.inf)
    for memory, start, _ in (span for x in instructions for span in x.writes):
        lowest[memory] = min(lowest[memory], start)
    # For each memory, the latest instruction of each queue to read or to write each span.
    touched: dict[Memory, dict[tuple[int, int, bool, Hashable], Instruction]] = defaultdict(dict)
    latest: dict[Hashable, Instruction] = {}
    before = {}
    for instruction in instructions:
        queue = _queue(instruction)
        accesses = [(x, False) for x in instruction.reads if x[2] > lowest[x[0]]]
        accesses += [(x, True) for x in instruction.writes]
        before[instruction] = {
            other
            for (memory, start, stop), writes in accesses
            for (first, end, wrote, _), other in touched[memory].items()
            if first < stop and start < end and (writes or wrote)
        }
        if queue in latest:
            before[instruction].add(latest[queue])
        latest[queue] = instruction
        for (memory, start, stop), writes in accesses:
            if writes:
                touched[memory] = {
                    x: y for x, y in touched[memory].items() if not start <= x[0] <= x[1] <= stop
                }
            touched[memory][start, stop, writes, queue] = instruction
    return before


class _Graph:
    """What must follow what, and how urgent each instruction is."""

    def __init__(self, machine: isa.Machine, instructions: Sequence[Instruction]) -> None:
        self.before = _predecessors(instructions)
        self.after: dict[Instruction, list[Instruction]] = {x: [] for x in instructions}
        for instruction in instructions:
            for other in self.before[instruction]:
                self.after[other].append(instruction)
        self.cycles = {x: duration(machine, x)[1] for x in instructions}
        self.remaining: dict[Instruction, int] = {}
        """The cycles from its start to the end, if each batch's transfers kept their order."""
        following: dict[tuple[Engine, When], int] = {}
        for x in reversed(instructions):
            later = max(map(self.remaining.__getitem__, self.after[x]), default=0)
            later = max(later, following.get((x.engine, x.when), 0))
            self.remaining[x] = following[x.engine, x.when] = self.cycles[x] + later


def _ordered(machine: isa.Machine, graph: _Graph, lead: float) -> list[Issued]:
    """Order the instructions.

    The first that can start is next. Of several, it is the one with most of its batch still to
    come, where the next batch's share counts `lead` times.
    """
    longest = {x.when: y for x, y in sorted(graph.remaining.items(), key=lambda pair: pair[1])}
    slack = {
        x: -cycles / longest[x.when] * (lead if x.when == When.AHEAD else 1)
        for x, cycles in graph.remaining.items()
    }
    clock, order = Clock(machine, machine.design.backing is not None), []
    blocked = {x: len(before) for x, before in graph.before.items()}
    ready = [x for x, count in blocked.items() if not count]
    latest: dict[Engine, Instruction] = {}
    while ready:
        waits = {x: [y.engine for y in latest.values() if y in graph.before[x]] for x in ready}
        starts = {x: clock.earliest(x.engine, waits[x]) for x in ready}
        urgent = {x.engine: x for x in sorted(ready, key=slack.__getitem__, reverse=True)}
        chosen = min(
            (
                x
                for x in ready
                if x is urgent[x.engine]
                or starts[x] + _PATIENCE * graph.cycles[x] <= starts[urgent[x.engine]]
            ),
            key=lambda x: (starts[x], slack[x]),
        )
        clock.issue(chosen, waits[chosen])
        latest[chosen.engine] = chosen
        order.append(chosen)
        ready.remove(chosen)
        for other in graph.after[chosen]:
            blocked[other] -= 1
            ready += [other] * (not blocked[other])
    return with_waits(order, loops=True)


def schedule(machine: isa.Machine, instructions: Sequence[Instruction]) -> tuple[list[Issued], int]:
    """Return an order, and its cycles for each batch in the middle of a long run.

    The next batch's lead is lowered, and then raised, for as long as that costs nothing.
    """
    graph = _Graph(machine, instructions)
    best = _ordered(machine, graph, 1)
    least = _steady_cycles(machine, best)
    if any(x.when == When.AHEAD and x.engine == Engine.BYTES for x in instructions):
        for leads in _LOWER_LEADS, _HIGHER_LEADS:
            for order in (_ordered(machine, graph, lead) for lead in leads):
                if (cycles := _steady_cycles(machine, order)) > least:
                    break
                best, least = order, cycles
    return best, least


def _play(machine: isa.Machine, program: Sequence[Issued], batches: int) -> Iterator[Clock]:
    """Yield the clock, after each time through the program."""
    clock = Clock(machine, machine.design.backing is not None)
    for lap in range(batches + 1):
        skip = {When.AHEAD: lap == batches, When.BEHIND: lap == 0, When.ALWAYS: False}
        for instruction, wait in program:
            clock.issue(instruction, wait, skip[instruction.when])
        yield clock
        clock.now += _REWIND
        clock.rewind()


def _steady_cycles(machine: isa.Machine, program: Sequence[Issued]) -> int:
    first, second = (clock.now for clock in islice(_play(machine, program, 3), 1, 3))
    return second - first


def run_cycles(machine: isa.Machine, program: Sequence[Issued]) -> int:
    """Return the cycles of a run of one batch, up to its last output."""
    *_, clock = _play(machine, program, 1)
    return clock.idle_at[machine.store_engine]


def obeyed_cycles(machine: isa.Machine, sequence: Sequence[Issued]) -> int:
    """Return the cycles of instructions that come down the input stream, none of them with data."""
    clock = Clock(machine, paged=False)
    for instruction, wait in sequence:
        clock.issue(instruction, wait)
    return max(clock.earliest(Engine.TRANSFER, ()) + 1, clock.end)
