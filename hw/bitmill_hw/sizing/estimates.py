"""A quick estimate of a shape's cycles and area, from a model's steps, with no planning."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache, reduce
from operator import or_
from statistics import median_high
from typing import Any, NamedTuple

from bitmill.model import Model, Select
from bitmill_hw import area, isa
from bitmill_hw.budget import Budget
from bitmill_hw.compiler import choices
from bitmill_hw.compiler.layout import lower
from bitmill_hw.compiler.lowering import Choices
from bitmill_hw.compiler.steps import Held, Job, Passage, Step
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.compiler.tensors import Banked, private_formats, stream_formats
from bitmill_hw.design import Design
from bitmill_hw.fabric import Area, Ram, ceil_div
from bitmill_hw.frame import Memory
from bitmill_hw.sizing.depths import Demand, allot
from bitmill_hw.sizing.shapes import Shape, draft, equipped, task_needs, widest
from bitmill_hw.units.affine import LOOKUP_WORDS
from bitmill_hw.units.sequencer import Engine
from bitmill_hw.units.transfer import Transfers

Words = Counter[Memory]

LEAST_PROGRAM_WORDS = 64
_LEAST_SHARE = 0.25
"""Without a backing store, the share of its tensors that a model is taken to need at once, until
plans show that it needs more."""
_BEATS_A_STEP = 14
_RING_LUTS = 30
_EXPOSED = 0.15
"""The share of transfers, or of computing, that the other fails to hide."""
_UNHIDDEN = 0.45
_RING_LINES, _MOST_SPILLED = 8, 0.6
"""A large tensor leaves the chip where shared bands end. They end the sooner, the more of its
memory so many of its lines take."""
_CROWDED, _OVERFULL = 0.4, 10
_BANDS = 2
"""For a tensor as large as its memory."""
_CHUNK_CYCLES = 100
_BANDS_COST = 0.1
"""The share of its cycles that a model loses when all its tensors are cut into bands."""


class Estimate(NamedTuple):
    shape: Shape
    cycles: list[float]
    """For a sample of each model."""
    area: Area
    budget: Budget
    whole: bool
    """Whether everything fits on chip, whole."""


def table_words(task: Task) -> tuple[Words, Words]:
    """Return the words of all of a task's tables, with room for a retraining, and of one tile's."""
    finish, whole, tile = task.finish, Words(), Words()
    for piece in task.pieces:
        words = Words(task.tile_words(piece))
        whole += {
            x: count * task.kernel.tiles
            for x, count in words.items()
            if x in (task.weights, task.taps)
        }
        if not task.kernel.own_taps:
            words[task.taps] = task.kernel.terms(piece.rows, piece.sweep.run) * finish.pool
            whole[task.taps] += words[task.taps]
        tile |= words
    slot = Words(finish.slot_words())
    kept, roomy = slot.copy(), slot.copy()
    if finish.threshold and (unit := task.design.thresholds):
        roomy[Memory.THRESHOLDS] = ceil_div(finish.most_levels, unit.comparators)
        # With a backing store, tables that have grown can take turns.
        if not task.design.backing:
            kept[Memory.THRESHOLDS] = ceil_div(finish.reserved_levels, unit.comparators)
    whole += {memory: count * finish.slots for memory, count in kept.items()}
    slots = min(finish.slots, task.tile_slots)
    tile |= Words({memory: count * slots for memory, count in roomy.items()})
    lookups = Words({Memory.LOOKUPS: LOOKUP_WORDS * finish.looks_up})
    return whole + lookups, tile + lookups


def least_words(tasks: Sequence[Task], ahead: Sequence[Task]) -> Words:
    """Return the least words of each memory.

    With a backing store, a table memory needs one tile, beside those of tasks that may work
    `ahead`, which stay.
    """
    tiles = reduce(or_, (table_words(task)[1] for task in tasks), Words())
    ahead = ahead if ahead and ahead[0].engine == Engine.BYTES else ()
    return sum((table_words(task)[0] for task in ahead), tiles)


def demands(
    machine: isa.Machine, least: Words, wish: Words, layer: Words | None = None
) -> dict[Memory, Demand]:
    return {
        memory: Demand(
            tuple(Ram(0, *ram[1:]) for ram in rams),
            max(2, least[memory]),
            max(2, wish[memory]),
            min(layer[memory], wish[memory]) if layer else 0,
        )
        for memory, rams in machine.rams.items()
    }


def ring_words(job: Job, design: Design) -> Words:
    """Return the words for one row of the largest step, and for all that it reads.

    Where a first layer could work ahead from a backing store, it has its own.
    """
    most, ahead = Words(), Words()
    for step in job.steps:
        lows, highs = step.reach
        words = Words(
            {step.memory: int((highs[1:] - lows[:-1]).max()) * Banked(design, step.reads[0]).line}
        )
        for held in (*step.reads[1:], *step.writes):
            words[held.memory] += Banked(design, held).line
        most |= words
        if step is job.steps[0] and step.memory == Memory.BYTES and design.backing:
            ahead = Words({Memory.BYTES: 2 * words[Memory.BYTES]})
    return most + ahead


def _signature(step: Step) -> Hashable:
    """Return what two steps must share to take the same cycles and memory."""
    filters = step.filters and (step.filters.shape, step.filters.encoding, step.filters.groups)
    ops = [type(op).__name__ for op in (step.affine, step.add, step.multiply, step.quantize)]
    tensors = [(x.type.shape, x.type.encoding, x.span, y) for x, y in (*step.reads, *step.writes)]
    return filters, *ops, *tensors, *step.rows, *step.columns, step.combine, step.channels


class _OnCore(NamedTuple):
    """A job's steps on one core."""

    tasks: list[tuple[Task, int]]
    """One of each kind, with the number of that kind."""
    needs: dict[str, Any]
    tables: Words
    least: Words
    """The words in which those tables could take turns."""
    each: list[Words]
    """Those of each task's tables."""


class _Tensors(NamedTuple):
    whole: Words
    least: Words
    """The words that a job's tensors need at once, whole and as rings."""
    sizes: dict[Held, int]
    formats: Transfers
    streaming: int
    """The cycles that its inputs and outputs take."""


class _Workload:
    """One model, with what has been worked out for the shapes so far."""

    def __init__(self, model: Model, budget: Budget) -> None:
        self._budget = budget
        self._selects = any(isinstance(layer.gather, Select) for layer in model.layers)
        self.on_bytes = cache(lambda limit: choices.on_bytes(model, limit))
        self._lower = cache(lambda chosen: lower(model, chosen))
        self._kinds = cache(self._count_kinds)
        self._on_core = cache(self._work_on_core)
        self._tensors = cache(self._measure_tensors)

    def job(self, shape: Shape) -> Job:
        channels, layers = shape.channels if self._selects else 1, self.on_bytes(shape.byte_limit)
        return self._lower(Choices(shape.rows, channels, layers, shape.narrowest))

    def cores(self, shape: Shape) -> list[_OnCore]:
        """Return a shape's cores, with that of the first step first.

        Each depends on only some of a shape.
        """
        job, common = (
            self.job(shape),
            Shape(shape.rows, shape.channels, comparators=shape.comparators),
        )
        fields = {
            Memory.CODES: ("columns", "groups", "group_lanes"),
            Memory.BYTES: ("byte_columns", "byte_lanes", "concurrent"),
            Memory.VALUES: (),
        }
        return [
            self._on_core(
                job, memory, common._replace(**{x: getattr(shape, x) for x in fields[memory]})
            )
            for memory in sorted(fields, key=lambda memory: memory != job.steps[0].memory)
        ]

    def tensors(self, shape: Shape) -> _Tensors:
        return self._tensors(
            self.job(shape), Shape(shape.rows, shape.channels, group_lanes=shape.group_lanes)
        )

    def _count_kinds(self, job: Job) -> list[tuple[Step, int]]:
        """Return one of each kind of step, with their number.

        The first step is a kind of its own.
        """
        kinds: dict[Hashable, list[Step]] = {}
        for step in job.steps[1:]:
            kinds.setdefault(_signature(step), []).append(step)
        return [(job.steps[0], 1), *((steps[0], len(steps)) for steps in kinds.values())]

    def _work_on_core(self, job: Job, memory: Memory, shape: Shape) -> _OnCore:
        design, tables = draft(shape, self._budget), Words()
        tasks = [(Task(x, design), times) for x, times in self._kinds(job) if x.memory == memory]
        each = [table_words(task)[0] for task, _ in tasks]
        for (task, times), words in zip(tasks, each, strict=True):
            for table, count in words.items():
                shared = table == task.taps and not task.kernel.own_taps
                tables[table] += count * (1 if shared else times)
        alone = [task for task, _ in tasks]
        least = least_words(alone, ahead=alone[:1] if memory == job.steps[0].memory else [])
        return _OnCore(tasks, task_needs(alone), tables, least, each)

    def _measure_tensors(self, job: Job, shape: Shape) -> _Tensors:
        design, live, most = draft(shape, self._budget), Words(), Words()
        last = {held: work for work in job.work for held in (*work.writes, *work.reads)}
        sizes = {held: Banked(design, held).line * held.tensor.height for held in last}
        # What the first layer hands over has a buffer for good.
        handed = {held for work in job.work[:2] for held in work.writes}
        made = set(handed)
        for work in job.work:
            for held in set(work.writes) - made:
                live[held.memory] += sizes[held]
                made.add(held)
            dying = {held for held in (*work.reads, *work.writes) if last[held] is work}
            in_place = isinstance(work, Step) and work.add and work.reads[1] in dying
            most |= live - Words({Memory.VALUES: sizes[work.reads[1]]} if in_place else {})
            for held in dying - handed:
                live[held.memory] -= sizes[held]
        for held in handed:
            most[held.memory] += sizes[held]
        passages = (work for work in job.work if isinstance(work, Passage))
        kinds = {x: stream_formats(design, x.held, x.outward)[0] for x in passages}
        formats = Transfers.model_construct(
            loads=tuple({kind for passage, kind in kinds.items() if not passage.outward}),
            stores=tuple({private_formats(design, held)[0] for held in sizes}),
        )
        chunks = (x.result.type.size * x.result.halves // kind.count for x, kind in kinds.items())
        streaming = sum(chunks) + len(kinds) * choices.INSTRUCTION_CYCLES
        return _Tensors(most, ring_words(job, design), sizes, formats, streaming)


class _Load(NamedTuple):
    """One model on one shape."""

    job: Job
    cores: list[_OnCore]
    tensors: _Tensors

    @property
    def tables(self) -> Words:
        program = max(LEAST_PROGRAM_WORDS, _BEATS_A_STEP * (len(self.job.work) + 6))
        return sum((core.tables for core in self.cores), Words({Memory.PROGRAM: program}))

    def least(self, backed: bool) -> Words:
        if backed:
            turns = reduce(or_, (core.least for core in self.cores))
            return turns + self.tensors.least + Words({Memory.PROGRAM: LEAST_PROGRAM_WORDS})
        # Some tensor must be whole wherever the bands end.
        between = Words({x: int(y * _LEAST_SHARE) for x, y in self.tensors.whole.items()})
        return self.tables + (self.tensors.least | between)


def _cut_up(load: _Load, machine: isa.Machine, depths: dict[Memory, int]) -> tuple[int, int]:
    """A table that is larger than its memory is loaded in chunks, and again for each band. This
    gives the beats and the instructions that it adds."""
    beats = instructions = 0
    for core in load.cores:
        for (task, times), words in zip(core.tasks, core.each, strict=True):
            if large := [(x, count) for x, count in words.items() if count > depths[x]]:
                step, held = task.step, Words()
                for x in (*step.reads, *step.writes):
                    held[x.memory] += load.tensors.sizes[x]
                share = max(count / depths[memory] for memory, count in held.items())
                bands = 1 if share <= 1 else min(step.result.height, math.ceil(_BANDS * share))
                chunks = min(task.kernel.tiles, max(2 * count // depths[x] for x, count in large))
                beats += times * (bands - 1) * sum(y * machine.word_beats[x] for x, y in large)
                instructions += times * bands * chunks
    return beats, instructions


class Estimator:
    def __init__(self, models: Sequence[Model], budget: Budget, latency: bool) -> None:
        self.workloads = [_Workload(model, budget) for model in models]
        self.budget, self._latency = budget, latency
        self._shares: dict[Shape, dict[Memory, float]] = {}

    def jobs(self, shape: Shape) -> list[Job]:
        return [workload.job(shape) for workload in self.workloads]

    def learn(self, shape: Shape, least: Words) -> None:
        """Take note of the words that a real plan asked of each memory."""
        whole = reduce(or_, (x.tensors(shape).whole for x in self.workloads))
        self._shares[shape] = {x: min(1, least[x] / words) for x, words in whole.items()}

    def _learnt(self, shape: Shape, wish: Words) -> Words:
        """Return the words of tensors that the planned shapes which are most like this needed."""
        like = [x for x in self._shares if x.byte_limit == shape.byte_limit]
        like = [x for x in like if (x.slot, x.narrowest) == (shape.slot, shape.narrowest)] or like
        shares = [self._shares[x] for x in like]
        return Words(
            {
                memory: round(wish[memory] * median_high(x.get(memory, 0) for x in shares))
                for memory in (shares[0] if shares else ())
            }
        )

    def __call__(self, shape: Shape) -> Estimate:
        budget = self.budget
        loads = [_Load(x.job(shape), x.cores(shape), x.tensors(shape)) for x in self.workloads]
        wish = reduce(or_, (load.tables + load.tensors.whole for load in loads))
        backed = budget.backing is not None
        least = reduce(or_, (load.least(backed) for load in loads)) | self._learnt(shape, wish)
        needs = [core.needs for load in loads for core in load.cores]
        needs += [{"transfers": load.tensors.formats} for load in loads]
        # Only the widths of addresses follow from these depths.
        depths = {x.key: max(2, min(words, 4 * least[x] + 512)) for x, words in wish.items()}
        machine = isa.Machine(equipped(shape, budget, widest(needs), depths=depths, rings=False))
        memories = allot(machine.design.fabric, demands(machine, least, wish), budget.blocks)
        used = area.logic(machine) + memories.area
        if short := any(depth < wish[memory] for memory, depth in memories.depths.items()):
            used += Area(round(_RING_LUTS * machine.design.fabric.logic_share * (shape.groups + 2)))
        cycles = [self._cycles(load, machine, memories.depths) for load in loads]
        return Estimate(
            shape, cycles, used, budget, not short and budget.overshoot(memories.area) <= 1
        )

    def _cycles(self, load: _Load, machine: isa.Machine, depths: dict[Memory, int]) -> float:
        budget, whole = self.budget, load.tensors.whole
        tasks = [task for core in load.cores for task in core.tasks]
        short = max(0, *(1 - depths[memory] / words for memory, words in whole.items()))
        computing = choices.rough_cycles(tasks, not self._latency) * (1 + _BANDS_COST * short)
        moving: float = load.tensors.streaming
        if budget.backing:
            streamed = (
                (x, y) for x, y in load.tables.items() if y > depths[x] and x != Memory.PROGRAM
            )
            beats = sum(words * machine.word_beats[memory] for memory, words in streamed)
            # Tables that crowd the store leave room only for a short program, which is slower.
            filled = beats / budget.backing.words
            computing *= (1 + max(0, filled - _CROWDED)) * (1 if filled < 1 else _OVERFULL * filled)
            for (tensor, memory), words in load.tensors.sizes.items():
                if depths[memory] < min(whole[memory], 2 * words):
                    each = budget.bus_bits // tensor.type.encoding.bits
                    # A chunk is at most a slot. Codes seldom leave, as they are made from values.
                    each = each if memory == Memory.CODES else min(each, machine.design.channels)
                    ring = _RING_LINES * words / tensor.height / depths[memory]
                    beats += round(min(_MOST_SPILLED, ring) * tensor.type.size / each)
            again, instructions = _cut_up(load, machine, depths)
            beats, computing = beats + again, computing + instructions * _CHUNK_CYCLES
            moving += beats * max(1, budget.backing.cycles_per_beat)
        if self._latency:
            return computing + moving
        if machine.design.has_axi_master:
            # A first layer that works ahead hides nothing of the other layers' transfers.
            ahead = tasks[0][0].engine == Engine.BYTES
            rest = sum(task.work[2] * times for task, times in tasks[ahead:])
            computing = max(computing, moving + _UNHIDDEN * rest)
        return (max(computing, moving) + _EXPOSED * min(computing, moving)) / load.job.batch
