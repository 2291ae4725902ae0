"""Stages: steps that go down an image together. What each needs on chip, and its rough cycles."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from bitmill_hw import isa
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.bands import Bands, Work, in_bands
from bitmill_hw.compiler.steps import Held, Job, Passage, Step
from bitmill_hw.compiler.tables import Allocation
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.compiler.tensors import Banked, Packed, passage_formats, private_formats
from bitmill_hw.design import Design
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import Engine
from bitmill_hw.units.transfer import Flush

Words = Mapping[Memory, int]

_FETCH_CYCLES = 8
_TRANSFER_CYCLES = 50
"""A rough cost of starting a transfer."""


@dataclass(frozen=True, eq=False)
class Stage:
    """Steps that share bands."""

    steps: range
    bands: Bands
    count: int
    ahead: bool
    """Whether its rings have room for their writers to work a band ahead."""
    rings: dict[Held, int]
    """The rows on chip of each tensor that has no whole buffer outside the stage."""
    loads: tuple[Held, ...]
    stores: tuple[Held, ...]
    """From and to the backing store."""
    reuses: dict[Held, Held]
    """The shortcuts that are overwritten by their sums."""
    words: Words

    def fits(self, room: Mapping[Memory, float]) -> bool:
        return all(words <= room.get(memory, 0) for memory, words in self.words.items())


class Stager:
    """Knows the sizes and lifetimes of a job's tensors on a design."""

    def __init__(self, job: Job, tasks: Mapping[Step, Task], design: Design) -> None:
        self.work, self.tasks, self.design = job.work, tasks, design
        self.writers: dict[Held, list[int]] = {}
        self.readers: dict[Held, list[int]] = {}
        for index, work in enumerate(self.work):
            for uses, tensors in (self.writers, work.writes), (self.readers, work.reads):
                for held in tensors:
                    uses.setdefault(held, []).append(index)
        self.line = {held: Banked(design, held).line for held in self.writers}
        self.size = {held: line * held.tensor.height for held, line in self.line.items()}
        self.life = {
            x: range(y[0], max(y + self.readers.get(x, [])) + 1) for x, y in self.writers.items()
        }
        self.alive = [
            [x for x, life in self.life.items() if life.start < cut < life.stop]
            for cut in range(len(self.work) + 1)
        ]
        """The tensors that are made before each piece of work, and used from it on."""
        self._engines = [tasks[x].engine if isinstance(x, Step) else None for x in self.work]
        flush, transfers = Flush.PIXEL if job.batch > 1 else Flush.NEVER, design.transfers
        self.streams: dict[Work, Packed] = {}
        for work in self.work:
            if isinstance(work, Passage):
                offered = transfers.stores if work.outward else transfers.loads
                kind = limits.first_format(work.layer, passage_formats(design, work), offered)
                self.streams[work] = Packed(work.held, kind, flush, design.bus_bits)
        machine = isa.machine(design)
        self.overhead = machine.latency + machine.instruction_beats[Engine.COMPUTE] + _FETCH_CYCLES
        """The cycles between two instructions of an engine."""
        self.bands = cache(self._bands)
        self.stored = cache(self._stored)
        self.counts = cache(self._counts)
        self.stage = cache(self._stage)
        self.cycles = cache(self._cycles)

    def _bands(self, steps: range, count: int) -> Bands:
        alignment = {work: packed.alignment for work, packed in self.streams.items()}
        return in_bands(self.work[steps.start : steps.stop], count, alignment)

    def _stored(self, held: Held) -> Packed:
        """Return a tensor's form in the backing store."""
        design, layer = self.design, self.work[self.writers[held][0]].layer
        kind = limits.first_format(
            layer, private_formats(design, held), design.transfers.loads, design.transfers.stores
        )
        return Packed(held, kind, Flush.LINE, design.bus_bits)

    def _counts(self, steps: range) -> list[int]:
        """Return the numbers of bands worth trying, ascending."""
        work = self.work[steps.start : steps.stop]
        passages = Counter(x.outward for x in work if isinstance(x, Passage))
        measured = any(isinstance(x, Step) and x.measures for x in work[:-1])
        if measured or max(passages.values(), default=0) > 1:
            return [1]
        heights = {x.result.height for x in work}
        halved = {
            math.ceil(height / rows)
            for height in (min(heights), max(heights))
            for rows in (1, 2, 4, 8, 16)
        }
        return sorted({count for count in (1, 2, 4, *halved) if count <= max(heights)})

    def _stage(
        self,
        steps: range,
        count: int,
        ahead: bool,
        off_chip: frozenset[Held],
        lasting: frozenset[Held],
    ) -> Stage:
        """Describe one stage.

        Tensors that are `lasting` have a buffer of their own for good, which `words` leaves out.
        Those `off_chip` wait in the backing store between stages.
        """
        bands = self.bands(steps, count)
        entering, leaving = self.alive[steps.start], self.alive[steps.stop]
        whole = {*entering, *leaving} - off_chip
        rings = {}
        for held, lines in bands.lines.items():
            if held not in whole:
                rows = lines[ahead and self._changes_hands(held, steps)]
                height = held.tensor.height
                rings[held] = min(rows, height) if self.design.rings else height
        loads = tuple(held for held in entering if held in rings)
        stores = tuple(held for held in leaving if held in rings and held not in entering)
        reuses = dict(self._reuses(steps, whole - lasting))
        words: dict[Memory, int] = {}
        for held in whole - lasting - reuses.keys():
            words[held.memory] = words.get(held.memory, 0) + self.size[held]
        for held, rows in rings.items():
            words[held.memory] = words.get(held.memory, 0) + rows * self.line[held]
        return Stage(steps, bands, count, ahead, rings, loads, stores, reuses, words)

    def _changes_hands(self, held: Held, steps: range) -> bool:
        """Return whether two engines work on a tensor. None stands for the transfers."""
        users = (*self.writers[held], *self.readers.get(held, ()))
        return len({self._engines[x] if x in steps else None for x in users}) > 1

    def peak(self, steps: range, lasting: frozenset[Held]) -> Counter[Memory]:
        """Return the words that some work needs with all of its tensors whole."""
        most: Counter[Memory] = Counter()
        for index in steps:
            alone = self.stage(range(index, index + 1), 1, False, frozenset(), lasting)
            most |= Counter(alone.words)
        return most

    def _reuses(self, steps: range, whole: set[Held]) -> Iterator[tuple[Held, Held]]:
        for index in steps:
            step = self.work[index]
            if isinstance(step, Step) and step.add and step.writes:
                total, shortcut = step.writes[0], step.reads[1]
                others = [reader for reader in self.readers[shortcut] if reader >= steps.start]
                alike = total.memory == Memory.VALUES and self.size[total] == self.size[shortcut]
                if (
                    alike
                    and others == [index]
                    and {total, shortcut} <= whole
                    and self.writers[shortcut][0] < steps.start
                ):
                    yield total, shortcut

    def _cycles(self, stage: Stage, allocation: Allocation) -> float:
        """Return a rough figure, by which to compare stages."""
        work, count = self.work[stage.steps.start : stage.steps.stop], stage.count
        try:
            moves = [[self.stored(held) for held in x] for x in (stage.loads, stage.stores)]
        except limits.DoesNotFit:
            return math.inf  # The design has no format in which a tensor could leave the chip.
        beats = sum(x.beats(x.held.tensor.height) for side in moves for x in side)
        for passage in work:
            if isinstance(passage, Passage):
                moves[passage.outward].append(self.streams[passage])
        inward, outward = (
            sum(x.total_chunks + count * _TRANSFER_CYCLES for x in side) for side in moves
        )
        tasks = [self.tasks[step] for step in work if isinstance(step, Step)]
        computing = self._computing(stage, tasks, allocation)
        # A store takes its memory's port from the core that reads there.
        for packed in moves[1]:
            reading = sum(x.work[0] for x in tasks if x.step.memory == packed.held.memory)
            computing += packed.total_chunks * min(1, reading / max(1, computing))
        tables, at_first = allocation.traffic(tasks, count)
        moving: float = inward + tables
        moving = max(moving, outward) if self.design.has_axi_master else moving + outward
        if backing := self.design.backing:
            moving = max(moving, (tables + beats) * backing.cycles_per_beat)
            at_first = round(at_first * max(1, backing.cycles_per_beat))
        exposed = (inward + outward) / (count if stage.ahead else 1)
        return max(computing + exposed + max(0, at_first - computing / count), moving)

    def _computing(self, stage: Stage, tasks: list[Task], allocation: Allocation) -> float:
        busy = {Engine.COMPUTE: 0, Engine.BYTES: 0}
        for task in tasks:
            bands, pieces = min(stage.count, task.step.result.height), len(task.pieces)
            instructions = max(pieces, bands * pieces // len(task.step.rows))
            busy[task.engine] += (
                task.work[2] + instructions * len(allocation.chunks(task)) * self.overhead
            )
        shorter, longer = sorted(busy.values())
        return longer + shorter * (0.3 + 0.7 / stage.count if stage.ahead else 1)
