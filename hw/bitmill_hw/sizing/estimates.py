"""A quick estimate of a shape's cycles and area, from a model's steps, with no planning."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache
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
from bitmill_hw.fabric import Area, ceil_div
from bitmill_hw.frame import TENSOR_MEMORIES, Memory
from bitmill_hw.sizing.depths import Demand, allot
from bitmill_hw.sizing.shapes import Shape, draft, equipped, task_needs, widest
from bitmill_hw.units.affine import LOOKUP_WORDS
from bitmill_hw.units.sequencer import Engine
from bitmill_hw.units.transfer import Transfers

Words = Counter[Memory]

LEAST_PROGRAM_WORDS = 64
_BEATS_A_STEP = 14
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
    """The words of all of a task's tables, with room for a retraining, and of one tile's."""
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
    if finish.threshold and task.design.thresholds:
        slot[Memory.THRESHOLDS] = ceil_div(finish.most_levels, task.design.thresholds.comparators)
    whole += {memory: count * finish.slots for memory, count in slot.items()}
    tile |= Words(
        {memory: count * min(finish.slots, task.tile_slots) for memory, count in slot.items()}
    )
    lookups = Words({Memory.LOOKUPS: LOOKUP_WORDS * finish.looks_up})
    return whole + lookups, tile + lookups


def least_words(tasks: Sequence[Task]) -> Words:
    """With a backing store, each table memory needs two tiles, beside a first layer that stays."""
    least = Words()
    for task in tasks:
        least |= Words({memory: 2 * words for memory, words in table_words(task)[1].items()})
    ahead = tasks[:2] if tasks[0].engine == Engine.BYTES else ()
    return sum((table_words(task)[0] for task in ahead), least)


def ring_words(job: Job, design: Design) -> Words:
    """The words for one row of the largest step, and for all that it reads.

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
    """What two steps must share to take the same cycles and memory."""
    filters = step.filters and (step.filters.shape, step.filters.encoding, step.filters.groups)
    ops = tuple(type(op) for op in (step.affine, step.add, step.multiply, step.quantize))
    tensors = tuple(
        (x.type.shape, x.type.encoding, x.span, memory) for x, memory in (*step.reads, *step.writes)
    )
    return filters, ops, tensors, tuple(step.rows), tuple(step.columns), step.combine, step.channels


class _Workload:
    """One model, with what has been worked out for the shapes so far."""

    def __init__(self, model: Model, budget: Budget) -> None:
        self._model, self._budget = model, budget
        self._selects = any(isinstance(layer.gather, Select) for layer in model.layers)
        self.on_bytes = cache(lambda limit: choices.on_bytes(model, limit))
        self._lower = cache(lambda chosen: lower(model, chosen))
        self._kinds, self._core, self.tensors = map(
            cache, (self._count_kinds, self._on_core, self._tensors)
        )

    def job(self, shape: Shape) -> Job:
        channels = shape.channels if self._selects else 1
        return self._lower(
            Choices(shape.rows, channels, self.on_bytes(shape.byte_limit), shape.narrowest)
        )

    def _count_kinds(self, job: Job) -> list[tuple[Step, int]]:
        """One of each kind of step, with their number. The first step is a kind of its own."""
        kinds: dict[Hashable, list[Step]] = {}
        for step in job.steps[1:]:
            kinds.setdefault(_signature(step), []).append(step)
        return [(job.steps[0], 1), *((steps[0], len(steps)) for steps in kinds.values())]

    def _on_core(
        self, job: Job, memory: Memory, shape: Shape
    ) -> tuple[list[tuple[Task, int]], dict[str, Any], Words, Words]:
        design = draft(shape, self._budget)
        tasks = [
            (Task(step, design), times) for step, times in self._kinds(job) if step.memory == memory
        ]
        whole, least = Words(), Words()
        for task, times in tasks:
            words, tile = table_words(task)
            whole += {
                x: count * (1 if x == task.taps and not task.kernel.own_taps else times)
                for x, count in words.items()
            }
            least |= tile + tile
        if tasks and tasks[0][0].step is job.steps[0] and tasks[0][0].engine == Engine.BYTES:
            least += table_words(tasks[0][0])[0]
        return tasks, task_needs([task for task, _ in tasks]), whole, least

    def cores(
        self, shape: Shape
    ) -> list[tuple[list[tuple[Task, int]], dict[str, Any], Words, Words]]:
        """For each core: its tasks, their needs, and their tables' words, all and at least."""
        job = self.job(shape)
        common = Shape(shape.rows, shape.channels, comparators=shape.comparators)
        own = {
            Memory.CODES: common._replace(
                columns=shape.columns, groups=shape.groups, group_lanes=shape.group_lanes
            ),
            Memory.BYTES: common._replace(
                byte_columns=shape.byte_columns,
                byte_lanes=shape.byte_lanes,
                concurrent=shape.concurrent,
            ),
            Memory.VALUES: common,
        }
        first = job.steps[0].memory
        return [
            self._core(job, memory, own[memory]) for memory in sorted(own, key=lambda x: x != first)
        ]

    def _tensors(
        self, job: Job, rows: int, channels: int, group_lanes: int
    ) -> tuple[Words, Words, dict[Held, int], Transfers, int]:
        """The words of all tensors whole, and at least; each one's; the formats; the streams' cycles."""
        design = draft(Shape(rows, channels, group_lanes=group_lanes), self._budget)
        sizes, live, most = {}, Words(), Words()
        last = {held: work for work in job.work for held in (*work.writes, *work.reads)}
        for work in job.work:
            for held in work.writes:
                if held not in sizes:
                    sizes[held] = Banked(design, held).line * held.tensor.height
                    live[held.memory] += sizes[held]
            dying = [
                held for held in dict.fromkeys((*work.reads, *work.writes)) if last[held] is work
            ]
            in_place = isinstance(work, Step) and work.add and work.reads[1] in dying
            most |= live - Words({Memory.VALUES: sizes[work.reads[1]]} if in_place else {})
            live.subtract(
                {
                    held.memory: sum(sizes[x] for x in dying if x.memory == held.memory)
                    for held in dying
                }
            )
        passages = [
            (x, stream_formats(design, x.held, x.outward)[0])
            for x in job.work
            if isinstance(x, Passage)
        ]
        checked = {private_formats(design, held)[0] for held in sizes}
        formats = Transfers.model_construct(
            loads=tuple({kind for x, kind in passages if not x.outward}), stores=tuple(checked)
        )
        streaming = sum(
            x.held.tensor.type.size * x.held.tensor.halves // kind.count
            + choices.INSTRUCTION_CYCLES
            for x, kind in passages
        )
        handed = Words({held.memory: sizes[held] for work in job.work[:2] for held in work.writes})
        return most + handed, ring_words(job, design), sizes, formats, streaming


class Estimator:
    def __init__(self, models: Sequence[Model], budget: Budget, latency: bool) -> None:
        self.workloads = [_Workload(model, budget) for model in models]
        self.budget, self._latency = budget, latency

    def jobs(self, shape: Shape) -> list[Job]:
        return [workload.job(shape) for workload in self.workloads]

    def __call__(self, shape: Shape) -> Estimate:
        budget, least, wish = self.budget, Words(), Words()
        loads = []
        for workload in self.workloads:
            job, cores = workload.job(shape), workload.cores(shape)
            tensors = workload.tensors(job, shape.rows, shape.channels, shape.group_lanes)
            tables = sum(
                (core[2] for core in cores),
                Words(
                    {Memory.PROGRAM: max(LEAST_PROGRAM_WORDS, _BEATS_A_STEP * (len(job.work) + 6))}
                ),
            )
            streamed = (
                cores[0][3]
                | cores[1][3]
                | cores[2][3]
                | Words({Memory.PROGRAM: LEAST_PROGRAM_WORDS})
            )
            wish |= tables + tensors[0]
            # Without a backing store, some tensor must be whole wherever the bands end.
            rings = (
                tensors[1]
                if budget.backing
                else tensors[1] | Words({x: y // 4 for x, y in tensors[0].items()})
            )
            least |= (streamed if budget.backing else tables) + rings
            loads.append((job, cores, tensors, tables))
        needs = widest(
            x
            for _, cores, tensors, _ in loads
            for x in (*(core[1] for core in cores), {"transfers": tensors[3]})
        )
        depths = {
            memory.key: max(2, min(words, 4 * least[memory] + 512))
            for memory, words in wish.items()
        }
        machine = isa.Machine(equipped(shape, budget, needs, depths=depths, rings=False))
        demands = {
            x: Demand(
                tuple(ram._replace(depth=0) for ram in rams), max(2, least[x]), max(2, wish[x])
            )
            for x, rams in machine.rams.items()
        }
        memories = allot(machine.design.fabric, demands, budget.blocks)
        used, cycles = area.logic(machine) + memories.area, []
        for job, cores, (whole, _, sizes, _, streaming), tables in loads:
            computing = choices.rough_cycles(
                [task for core in cores for task in core[0]], not self._latency
            )
            beats = sum(
                y * machine.word_beats[x]
                for x, y in tables.items()
                if y > memories.depths.get(x, y) and x != Memory.PROGRAM
            )
            short = max(1 - memories.depths[x] / whole[x] for x in TENSOR_MEMORIES if whole[x])
            spilled = [
                x
                for x, words in sizes.items()
                if budget.backing and whole[x.memory] > memories.depths[x.memory] < 2 * words
            ]
            # Shared bands keep about half of those on chip. The rest go out and come back.
            beats += (
                sum(x.tensor.type.size * x.tensor.type.encoding.bits for x in spilled)
                // budget.bus_bits
            )
            moving = streaming + beats * max(
                1, budget.backing.cycles_per_beat if budget.backing else 1
            )
            computing *= 1 + _BANDS_COST * max(0, short)
            total = (
                computing + moving
                if self._latency
                else max(computing, moving) + 0.15 * min(computing, moving)
            )
            cycles.append(total / (1 if self._latency else job.batch))
        fits = all(memories.depths[x] >= y.wish for x, y in demands.items())
        if not fits:
            used += Area(round(30 * machine.design.fabric.logic_share * (shape.groups + 2)))
        return Estimate(shape, cycles, used, budget, fits and budget.overshoot(memories.area) <= 1)
