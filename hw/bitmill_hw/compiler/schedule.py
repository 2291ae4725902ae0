"""Ordering instructions so that the engines work side by side, and making them wait."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from bitmill_hw import isa
from bitmill_hw.compiler.cycles import Clock, duration
from bitmill_hw.compiler.instructions import Compute, Instruction, conflict
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import Engine, When

Issued = tuple[Instruction, frozenset[Engine]]
"""An instruction, and the other engines that it waits for."""

_REWIND = 3


def _waits(instruction: Instruction, latest: Mapping[Engine, Instruction]) -> frozenset[Engine]:
    """An engine runs one instruction at a time, so only its latest can still be in the way."""
    others = ((engine, x) for engine, x in latest.items() if engine != instruction.engine)
    return frozenset(engine for engine, other in others if conflict(instruction, other))


def with_waits(instructions: Sequence[Instruction], loops: bool = False) -> list[Issued]:
    """In a program that `loops`, the last instructions come just before the first."""
    latest = {instruction.engine: instruction for instruction in instructions if loops}
    issued = []
    for instruction in instructions:
        issued.append((instruction, _waits(instruction, latest)))
        latest[instruction.engine] = instruction
    return issued


def _predecessors(instructions: Sequence[Instruction]) -> dict[Instruction, set[Instruction]]:
    """For each, enough of the earlier ones that it must follow to imply the rest."""
    written = {memory for instruction in instructions for memory, _, _ in instruction.writes}
    # For each memory, the latest instruction of each queue to read or to write each span.
    touched: dict[Memory, dict[tuple[int, int, bool, Engine, When], Instruction]]
    touched = defaultdict(dict)
    before = {}
    for instruction in instructions:
        accesses = [(x, False) for x in instruction.reads if x[0] in written] + [
            (x, True) for x in instruction.writes
        ]
        before[instruction] = {
            other
            for (memory, start, stop), writes in accesses
            for (first, end, wrote, *_), other in touched[memory].items()
            if (writes or wrote) and first < stop and start < end
        }
        for (memory, start, stop), writes in accesses:
            if writes:
                touched[memory] = {
                    x: y for x, y in touched[memory].items() if not start <= x[0] <= x[1] <= stop
                }
            touched[memory][start, stop, writes, instruction.engine, instruction.when] = instruction
    return before


def _shares(machine: isa.Machine, instructions: Sequence[Instruction]) -> dict[Instruction, float]:
    """Each instruction's share of its batch's work."""
    cycles = {x: duration(machine, x)[1] for x in instructions}
    totals = {when: sum(y for x, y in cycles.items() if x.when == when) for when in When}
    return {x: y / totals[x.when] for x, y in cycles.items()}


def schedule(machine: isa.Machine, instructions: Sequence[Instruction]) -> list[Issued]:
    """Each engine keeps the order of a batch's instructions. The first that can start is next."""
    before = _predecessors(instructions)
    queues: dict[tuple[Engine, When], deque[Instruction]] = defaultdict(deque)
    for instruction in instructions:
        queues[instruction.engine, instruction.when].append(instruction)
    clock, order = Clock(machine, machine.design.backing is not None), []
    latest: dict[Engine, Instruction] = {}
    issued: set[Instruction] = set()
    shares, done = _shares(machine, instructions), dict.fromkeys(When, 0.0)
    while queues:
        ready = {x[0]: _waits(x[0], latest) for x in queues.values() if before[x[0]] <= issued}
        # The next batch's long turns on the byte array must not come between a layer's chunks.
        ours, last = queues.get((Engine.BYTES, When.BEHIND)), latest.get(Engine.BYTES)
        if (
            ours
            and isinstance(last, Compute)
            and isinstance(ours[0], Compute)
            and last.task is ours[0].task
            and last.rows == ours[0].rows
        ):
            ready = {
                x: y for x, y in ready.items() if (x.engine, x.when) != (Engine.BYTES, When.AHEAD)
            }
        chosen = min(ready, key=lambda x: (clock.earliest(x.engine, ready[x]), done[x.when]))
        queue = chosen.engine, chosen.when
        queues[queue].popleft()
        if not queues[queue]:
            del queues[queue]
        clock.issue(chosen, ready[chosen])
        latest[chosen.engine] = chosen
        issued.add(chosen)
        done[chosen.when] += shares[chosen]
        order.append(chosen)
    return with_waits(order, loops=True)


def _play(machine: isa.Machine, program: Sequence[Issued], batches: int) -> Iterator[Clock]:
    """The clock, after each time through the program."""
    clock = Clock(machine, machine.design.backing is not None)
    for lap in range(batches + 1):
        skip = {When.AHEAD: lap == batches, When.BEHIND: lap == 0, When.ALWAYS: False}
        for instruction, wait in program:
            clock.issue(instruction, wait, skip[instruction.when])
        yield clock
        clock.now += _REWIND
        clock.rewind()


def steady_cycles(machine: isa.Machine, program: Sequence[Issued]) -> int:
    """For each batch in the middle of a long run."""
    first, second = (clock.now for clock in islice(_play(machine, program, 3), 1, 3))
    return second - first


def run_cycles(machine: isa.Machine, program: Sequence[Issued]) -> int:
    """For a run of one batch, up to its last output."""
    *_, clock = _play(machine, program, 1)
    return clock.idle_at[machine.store_engine]


def obeyed_cycles(machine: isa.Machine, sequence: Sequence[Issued]) -> int:
    """For instructions that come down the input stream, none of them with data."""
    clock = Clock(machine, paged=False)
    for instruction, wait in sequence:
        clock.issue(instruction, wait)
    return max(clock.earliest(Engine.TRANSFER, ()) + 1, clock.end)
