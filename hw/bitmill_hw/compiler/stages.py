"""Cutting a job into stages, so that its tensors fit on chip and few of them have to leave it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from bitmill_hw import isa
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.bands import Bands, Work, in_bands
from bitmill_hw.compiler.steps import Held, Job, Passage, Step
from bitmill_hw.compiler.tables import Residency
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.compiler.tensors import Banked, Packed, passage_formats, private_formats
from bitmill_hw.design import Design
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import Engine
from bitmill_hw.units.transfer import Flush

Words = Mapping[Memory, int]

_MOST_STEPS = 12
"""In one stage, unless they write the same tensor."""
_FETCH_CYCLES = 8
TRANSFER_CYCLES = 50
"""A rough cost of starting a transfer."""


@dataclass(frozen=True)
class Stage:
    """Steps that share bands."""

    steps: range
    bands: Bands
    count: int
    rings: dict[Held, int]
    """The rows on chip of each tensor that has no whole buffer outside the stage."""
    loads: tuple[Held, ...]
    stores: tuple[Held, ...]
    """From and to the backing store."""
    reuses: dict[Held, Held]
    """The shortcuts that are overwritten by their sums."""
    words: Words
    cycles: float
    """A rough figure, by which to compare stages."""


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
        self._alive = [
            [x for x, life in self.life.items() if life.start < cut < life.stop]
            for cut in range(len(self.work) + 1)
        ]
        self._joined = {cut for y in self.writers.values() for cut in range(y[0] + 1, y[-1] + 1)}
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
        self.turn = 0.0
        """How long a step may have to wait for the byte array, while that works a batch ahead."""
        self.bands = cache(self._bands)
        self.stored = cache(self._stored)

    def _bands(self, steps: range, count: int) -> Bands:
        alignment = {work: packed.alignment for work, packed in self.streams.items()}
        return in_bands(self.work[steps.start : steps.stop], count, alignment)

    def _stored(self, held: Held) -> Packed:
        """A tensor's form in the backing store."""
        design, layer = self.design, self.work[self.writers[held][0]].layer
        kind = limits.first_format(
            layer, private_formats(design, held), design.transfers.loads, design.transfers.stores
        )
        return Packed(held, kind, Flush.LINE, design.bus_bits)

    def counts(self, steps: range) -> list[int]:
        """The numbers of bands worth trying, ascending."""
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

    def stage(
        self,
        steps: range,
        count: int,
        ahead: bool,
        off_chip: frozenset[Held],
        residency: Residency,
        lasting: frozenset[Held] = frozenset(),
    ) -> Stage:
        """With `ahead`, rings have room for their writers to work a band ahead. Tensors that are
        `lasting` have a buffer of their own for good, which `words` leaves out."""
        bands = self.bands(steps, count)
        entering, leaving = self._alive[steps.start], self._alive[steps.stop]
        whole = {held for held in (*entering, *leaving) if held not in off_chip}
        engines = {index: self._engine(self.work[index]) for index in steps}
        rings = {}
        for held, lines in bands.lines.items():
            if held not in whole:
                users = {
                    engines.get(index)
                    for index in (*self.writers[held], *self.readers.get(held, ()))
                }
                rings[held] = min(lines[ahead and len(users) > 1], held.tensor.height)
        if not self.design.rings:
            rings = {held: held.tensor.height for held in rings}
        loads = tuple(held for held in entering if held in rings)
        stores = tuple(held for held in leaving if held in rings and held not in entering)
        reuses = dict(self._reuses(steps, whole - lasting))
        words: Counter[Memory] = Counter()
        for held in whole - lasting - reuses.keys():
            words[held.memory] += self.size[held]
        for held, rows in rings.items():
            words[held.memory] += rows * self.line[held]
        try:
            cycles = self._cycles(steps, count, ahead, loads, stores, residency)
        except limits.DoesNotFit:
            cycles = math.inf  # The design has no format in which a tensor could leave the chip.
        return Stage(steps, bands, count, rings, loads, stores, reuses, words, cycles)

    def peak(self, steps: range, lasting: frozenset[Held], residency: Residency) -> Counter[Memory]:
        """The words that some work needs with all of its tensors whole."""
        most: Counter[Memory] = Counter()
        for index in steps:
            most |= Counter(
                self.stage(range(index, index + 1), 1, False, frozenset(), residency, lasting).words
            )
        return most

    def _engine(self, work: Work) -> Engine:
        return self.tasks[work].engine if isinstance(work, Step) else Engine.TRANSFER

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

    def _cycles(
        self,
        steps: range,
        count: int,
        ahead: bool,
        loads: tuple[Held, ...],
        stores: tuple[Held, ...],
        residency: Residency,
    ) -> float:
        work = self.work[steps.start : steps.stop]
        tasks = [self.tasks[step] for step in work if isinstance(step, Step)]
        busy, parts, waiting = Counter[Engine](), 1, 0.0
        for task in tasks:
            bands, chunks = min(count, task.step.result.height), len(residency.chunks(task))
            instructions = (
                max(len(task.pieces), bands * len(task.pieces) // len(task.step.rows)) * chunks
            )
            busy[task.engine] += task.work[2] + instructions * self.overhead
            parts, waiting = (
                max(parts, chunks),
                waiting + bands * self.turn * (task.engine == Engine.BYTES),
            )
        longest = max(busy.values(), default=0)
        computing = longest + (busy.total() - longest) * (0.3 + 0.7 / count if ahead else 1)
        moves: list[list[Packed]] = [
            [self.stored(held) for held in side] for side in (loads, stores)
        ]
        for passage in work:
            if isinstance(passage, Passage):
                moves[passage.outward].append(self.streams[passage])
        inward, outward = (
            sum(
                x.chunks * x.held.tensor.width * x.held.tensor.height + count * TRANSFER_CYCLES
                for x in side
            )
            for side in moves
        )
        tables = residency.traffic(tasks, count)
        moving: float = (
            max(inward + tables, outward)
            if self.design.has_axi_master
            else inward + tables + outward
        )
        if backing := self.design.backing:
            beats = tables + sum(self.stored(x).beats(x.tensor.height) for x in (*loads, *stores))
            moving = max(moving, beats * backing.cycles_per_beat)
        exposed = (inward + outward) / (count if ahead else 1) + tables / (parts * count + 2)
        return max(computing + exposed, moving) + waiting

    def partition(
        self,
        first: int,
        room: Words,
        off_chip: frozenset[Held],
        residency: Residency,
        lasting: frozenset[Held],
        least_bands: int = 1,
    ) -> list[Stage]:
        """The quickest stages for the work from `first` on. Those that read a `lasting` tensor take
        `least_bands`, if they can."""

        def fits(stage: Stage) -> bool:
            roomy = all(words <= room.get(memory, 0) for memory, words in stage.words.items())
            return roomy and stage.cycles < math.inf

        def tight(cut: int) -> bool:
            """Whether a stage could gain by running past this point."""
            crossing = (held for held in self._alive[cut] if held not in lasting)
            return any(x in off_chip or 4 * self.size[x] > room.get(x.memory, 0) for x in crossing)

        best: dict[int, tuple[float, list[Stage]]] = {first: (0, [])}
        for start in range(first, len(self.work)):
            if start not in best:
                continue
            for stop in range(start + 1, len(self.work) + 1):
                if stop in self._joined:
                    continue
                steps, chosen = range(start, stop), None
                hands_over = any(start in self.readers.get(held, ()) for held in lasting)
                counts = self.counts(steps)
                if hands_over:
                    counts = [count for count in counts if count >= least_bands] or counts[-1:]
                    if counts[0] < least_bands and any(start < x < stop for x in best):
                        break
                for count in counts:
                    options = (
                        self.stage(steps, count, ahead, off_chip, residency, lasting)
                        for ahead in (True, False)[: 1 + (count > 1)]
                    )
                    stage = next(filter(fits, options), None)
                    if stage and chosen and stage.cycles > chosen.cycles:
                        break
                    chosen = stage or chosen
                if chosen:
                    cycles = best[start][0] + chosen.cycles
                    if cycles < best.get(stop, (math.inf,))[0]:
                        best[stop] = cycles, [*best[start][1], chosen]
                if stop - start >= _MOST_STEPS or not tight(stop):
                    break
        if len(self.work) in best:
            return best[len(self.work)][1]
        stuck = max(best)
        steps = range(
            stuck,
            next(cut for cut in range(stuck + 1, len(self.work) + 1) if cut not in self._joined),
        )
        stage = self.stage(steps, self.counts(steps)[-1], False, off_chip, residency, lasting)
        memory = max(
            stage.words, key=lambda memory: stage.words[memory] / max(1, room.get(memory, 0))
        )
        taken = self.design.depth(memory) - room.get(memory, 0)
        raise limits.short_of(
            self.design, memory, self.work[stuck].layer, stage.words[memory] + taken
        )
