"""Ordering instructions so that transfers hide behind the array's work, and making them wait."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from bitmill_hw.compiler.instructions import Instruction, Transfer, conflict
from bitmill_hw.cycles import Clock
from bitmill_hw.design import Design
from bitmill_hw.isa import Memory, Opcode, When

_LOOKAHEAD = 24

Issued = tuple[Instruction, frozenset[Opcode]]
"""An instruction, and the other engines that it waits for."""


def _waits(instruction: Instruction, latest: Mapping[Opcode, Instruction]) -> frozenset[Opcode]:
    """An engine runs one instruction at a time, so only its latest can still be in the way."""
    return frozenset(
        opcode
        for opcode, other in latest.items()
        if opcode != instruction.opcode and conflict(instruction, other)
    )


def with_waits(instructions: Sequence[Instruction]) -> list[Issued]:
    """Safe in a loop too, where the last instructions come just before the first."""
    latest = {instruction.opcode: instruction for instruction in instructions}
    issued = []
    for instruction in instructions:
        issued.append((instruction, _waits(instruction, latest)))
        latest[instruction.opcode] = instruction
    return issued


@dataclass(eq=False)
class _Pending:
    instruction: Instruction
    section: int
    after: set["_Pending"] = field(default_factory=set)

    def follows(self, earlier: "_Pending") -> bool:
        ours, theirs = self.instruction, earlier.instruction
        if ours.opcode == theirs.opcode == Opcode.COMPUTE:
            return True
        # Only tables may load early: a section's tensors must be whole at its end, for read-back.
        early = isinstance(ours, Transfer) and ours.memory != Memory.ACTIVATIONS
        return (earlier.section < self.section and not early) or conflict(ours, theirs)


def schedule(
    design: Design, sections: Sequence[Sequence[Instruction]]
) -> tuple[list[Issued], list[int]]:
    """The program, and how many of its instructions it takes to finish each section."""
    queue = [_Pending(x, index) for index, section in enumerate(sections) for x in section][::-1]
    window: list[_Pending] = []
    clock = Clock(design)
    latest: dict[Opcode, Instruction] = {}
    order: list[Instruction] = []
    ends = [0] * len(sections)
    while queue or window:
        while queue and len(window) < _LOOKAHEAD:
            entry = queue.pop()
            entry.after = {earlier for earlier in window if entry.follows(earlier)}
            window.append(entry)
        ready = {entry: _waits(entry.instruction, latest) for entry in window if not entry.after}
        chosen = min(ready, key=lambda x: clock.earliest(x.instruction.opcode, ready[x]))
        window.remove(chosen)
        for entry in window:
            entry.after.discard(chosen)
        clock.issue(chosen.instruction, ready[chosen])
        latest[chosen.instruction.opcode] = chosen.instruction
        order.append(chosen.instruction)
        ends[chosen.section] = len(order)
    return with_waits(order), ends


def _play(design: Design, program: Sequence[Issued], batches: int) -> Iterator[Clock]:
    """The clock, once each batch of a run has been issued."""
    clock = Clock(design)
    for batch in range(batches):
        skip = {When.FIRST: batch > 0, When.NOT_LAST: batch == batches - 1, When.ALWAYS: False}
        for instruction, wait in program:
            clock.issue(instruction, wait, skip[instruction.when])
        yield clock
        clock.now += 3
        clock.rewind()


def steady_cycles(design: Design, program: Sequence[Issued]) -> int:
    """For each batch in the middle of a long run."""
    first, second = (clock.now for clock in islice(_play(design, program, 3), 2))
    return second - first


def cycles(design: Design, program: Sequence[Issued], batches: int = 1) -> int:
    """The cycle model's count for a run."""
    played = min(batches, 3)
    *_, end = (clock.end for clock in _play(design, program, played))
    return (
        end + 1 + (steady_cycles(design, program) * (batches - played) if batches > played else 0)
    )
