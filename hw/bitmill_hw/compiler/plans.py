"""Planning a job: its stages, what works a batch ahead, and a buffer for every tensor."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from bitmill_hw.compiler import limits
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.partition import LARGE, HandOver, Partition, spills
from bitmill_hw.compiler.stages import Stage, Stager
from bitmill_hw.compiler.steps import LARGE_ELEMENTS, Held, Job, Passage, Step
from bitmill_hw.compiler.tables import Allocation
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.design import Design
from bitmill_hw.frame import TENSOR_MEMORIES, Memory
from bitmill_hw.units.core import Combine
from bitmill_hw.units.sequencer import Engine

_RETRIES = (1, 0.85, 0.7)
"""Of a memory, to plan for, where buffers that add up to it do not pack into it."""
_HEAD_SHARES = ((1 / 3, True), (1 / 2, True), (1 / 2, False), (1, False))
"""Of a memory, for the head to take, and whether its rings let a writer work a band ahead."""
_LEAST_CHUNK_CYCLES = 1000


class Buffer(NamedTuple):
    """Room for `lines` rows of a tensor. Row y is at ``y % lines``."""

    memory: Memory
    start: int
    lines: int
    line: int

    def address(self, row: int) -> int:
        return self.start + row % self.lines * self.line

    def spans(self, rows: range) -> list[tuple[Memory, int, int]]:
        """Return the words of some rows."""
        start, size, end = (
            self.address(rows.start),
            len(rows) * self.line,
            self.start + self.lines * self.line,
        )
        wrapped = [(self.memory, self.start, self.start + start + size - end)] * (
            start + size > end
        )
        return [(self.memory, start, min(start + size, end)), *wrapped] * bool(rows)


@dataclass(frozen=True)
class Plan:
    stager: Stager
    allocation: Allocation
    head: Stage | None
    """The work that is done a batch ahead, beside the batch before."""
    body: list[Stage]
    buffers: dict[tuple[Held, int | None], Buffer]
    """Whole ones, and those that a stage has for itself, by its first step."""
    cycles: float

    def buffer(self, held: Held, stage: Stage) -> Buffer:
        return self.buffers[held, stage.steps.start if held in stage.rings else None]

    def words(self, memory: Memory) -> int:
        ours = (x for x in self.buffers.values() if x.memory == memory)
        return max((x.start + x.lines * x.line for x in ours), default=0)


def _pack(
    stager: Stager, head: Stage | None, body: list[Stage], lasting: frozenset[Held]
) -> dict[tuple[Held, int | None], Buffer]:
    """Give each buffer the lowest place that is free in all of its stages, the largest first."""
    always, owners = (
        range(len(body)),
        {new: old for stage in body for new, old in stage.reuses.items()},
    )
    lives: dict[tuple[Held, int | None], tuple[int, range]] = {
        (held, None): (held.tensor.height, always) for held in lasting
    }

    def owner(held: Held) -> Held:
        return owner(owners[held]) if held in owners else held

    for number, stage in enumerate([*body, head] if head else body):
        for held in stage.bands.lines:
            if held in stage.rings:
                lives[held, stage.steps.start] = (
                    stage.rings[held],
                    always if stage is head else range(number, number + 1),
                )
            elif held not in lasting:
                first = lives.get((owner(held), None), (0, range(number, 0)))[1].start
                lives[owner(held), None] = held.tensor.height, range(first, number + 1)
    buffers: dict[tuple[Held, int | None], Buffer] = {}
    order = {held: index for index, held in enumerate(stager.line)}
    for key in sorted(
        lives, key=lambda x: (lives[x][1] != always, -lives[x][0] * stager.line[x[0]], order[x[0]])
    ):
        (lines, life), held, start = lives[key], key[0], 0
        rivals = (
            x
            for other, x in buffers.items()
            if x.memory == held.memory
            and lives[other][1].start < life.stop
            and life.start < lives[other][1].stop
        )
        for rival in sorted(rivals, key=lambda rival: rival.start):
            if rival.start < start + lines * stager.line[held]:
                start = max(start, rival.start + rival.lines * rival.line)
        buffers[key] = Buffer(held.memory, start, lines, stager.line[held])
    return buffers | {(held, None): buffers[owner(held), None] for held in owners}


def _is_plain(plan: Plan) -> bool:
    """Return whether memory is ample: only the head's readers are in bands, and nothing streams."""
    banded = sum(stage.count > 1 for stage in plan.body)
    return banded <= 2 and not plan.allocation.streamed and not any(x.loads for x in plan.body)


class Planner:
    def __init__(
        self, job: Job, tasks: Mapping[Step, Task], design: Design,
        halved: Collection[Memory] = tuple(Memory),
    ) -> None:  # fmt: skip
        """Where tables take turns in a memory, a chunk of them fills it, or half if `halved`."""
        self._design, self._tasks, self._halved = design, tasks, halved
        self._stager = Stager(job, tasks, design)
        self._allocation = cache(self._pin)
        self._depths = {memory: design.depth(memory) for memory in TENSOR_MEMORIES}

    def plans(self) -> list[Plan]:
        """Return a plan for each length of head that fits, the quickest first by a rough count."""
        plans: list[Plan] = []
        refusal = None
        for length in self._heads():
            try:
                plans.append(self._with_head(length))
            except DoesNotFit as error:
                refusal = error
            # Less work ahead is quicker only where it frees memory.
            if plans and _is_plain(plans[-1]):
                break
        if not plans and refusal:
            raise refusal
        return sorted(plans, key=lambda plan: plan.cycles)

    def _heads(self) -> Iterator[int]:
        """Yield how much work to do ahead: the first layer, if the byte array has its own engine,
        without its pool or with it; the input; nothing.
        """
        work, stager = self._stager.work, self._stager
        if sum(isinstance(x, Passage) and not x.outward for x in work) == 1:
            first, *rest = (x for x in work[1:3] if isinstance(x, Step))
            apart = self._tasks[first].engine == Engine.BYTES and stager.readers[
                work[0].writes[0]
            ] == [1]
            pools = rest and rest[0].combine == Combine.MAXIMUM and rest[0].source is first.result
            if apart and rest and (not pools or first.result.type.size <= LARGE_ELEMENTS):
                yield 2
            if apart and pools and len(self._tasks) > 2:
                yield 3
            yield 1
        yield 0

    def _with_head(self, length: int) -> Plan:
        stager, allocation, refusal = self._stager, self._allocation(max(0, length - 1)), None
        plans: list[Plan] = []
        for off_chip in spills(stager, stager.alive[length], self._depths, 0):
            small = (stager.size[x] <= LARGE * self._depths[x.memory] for x in off_chip)
            if plans and any(small):
                break
            try:
                plans.append(self._plan(length, off_chip, allocation))
            except DoesNotFit as error:
                # A memory that is short says more than a format that is missing.
                refusal = error if not refusal or self._is_short(error) else refusal
            if plans and not off_chip and all(stage.count == 1 for stage in plans[-1].body[1:]):
                break
        if not plans and refusal:
            raise refusal
        return min(plans, key=lambda plan: plan.cycles)

    def _pin(self, count: int) -> Allocation:
        tasks = list(self._tasks.values())
        return Allocation(self._design, tasks, tasks[:count], self._halved)

    def _is_short(self, error: DoesNotFit) -> bool:
        return error.memory is not None and error.words > self._design.depth(error.memory)

    def _plan(self, length: int, off_chip: frozenset[Held], allocation: Allocation) -> Plan:
        stager, head, room = self._stager, None, Counter(self._depths)
        lasting = frozenset(stager.alive[length]) - off_chip
        for held in lasting:
            room[held.memory] -= stager.size[held]
        loads = self._loads(range(length)), self._loads(range(length, len(stager.work)))
        ahead = turn = 0.0
        if length:
            head = self._head(length, room, off_chip, allocation, lasting, loads)
            room.subtract(head.words)
            ahead, turn = stager.cycles(head, allocation), 0.7 * loads[0][Engine.BYTES] / head.count
        # The next batch's head cannot overwrite what it handed over until that has been read.
        last_reader = max((stager.life[held].stop for held in lasting), default=0)
        afterwards = sum(self._loads(range(last_reader, len(stager.work))).values())
        bands = 2 if lasting and ahead > afterwards and length > 1 else 1
        hand_over = HandOver(length, off_chip, lasting, bands, turn)
        for share in _RETRIES:
            less = {memory: int(words * share) for memory, words in room.items()}
            cycles, stages = Partition(stager, allocation, less, hand_over).quickest()
            if head:
                shared = (
                    loads[0][Engine.COMPUTE]
                    + (loads[0][Engine.BYTES] if loads[1][Engine.BYTES] else 0) / 8
                )
                cycles = max(cycles + shared, ahead + loads[1][Engine.BYTES] * (length > 1))
            body = list(stages)
            plan = Plan(stager, allocation, head, body, _pack(stager, head, body, lasting), cycles)
            over = [memory for memory, depth in self._depths.items() if plan.words(memory) > depth]
            if not over:
                return plan
        raise limits.short_of(
            self._design,
            over[0],
            stager.work[-1].layer,
            plan.words(over[0]),
            ", with the layers before it",
        )

    def _loads(self, steps: range) -> Counter[Engine]:
        """Return the cycles of some work, by engine."""
        loads: Counter[Engine] = Counter()
        for work in self._stager.work[steps.start : steps.stop]:
            if isinstance(work, Step):
                loads[self._tasks[work].engine] += self._tasks[work].work[2]
        return loads

    def _head(
        self, length: int, room: Counter[Memory], off_chip: frozenset[Held], allocation: Allocation,
        lasting: frozenset[Held], loads: tuple[Counter[Engine], Counter[Engine]],
    ) -> Stage:  # fmt: skip
        """Bands short enough to slip between the body's instructions, in little memory."""
        stager, steps = self._stager, range(length)
        counts, ours = stager.counts(steps), loads[0][Engine.BYTES]
        chunk = max(_LEAST_CHUNK_CYCLES, loads[1].total() / 32)
        least = ours / chunk if loads[1][Engine.BYTES] else min(4, ours / chunk)
        counts = [count for count in counts if count >= least] or counts[-1:]
        spare = room - stager.peak(range(length, len(stager.work)), lasting)
        for share, ahead in _HEAD_SHARES:
            for count in counts:
                stage = stager.stage(steps, count, ahead, off_chip, lasting)
                allowed = {
                    x: max(words * share, spare[x] or words * share) for x, words in room.items()
                }
                if stage.fits(allowed) and stager.cycles(stage, allocation) < math.inf:
                    return stage
        memory = min(room, key=lambda x: room[x] - stage.words.get(x, 0))
        words = self._depths[memory] - room[memory] + stage.words.get(memory, 0)
        raise limits.short_of(self._design, memory, stager.work[length - 1].layer, words)
