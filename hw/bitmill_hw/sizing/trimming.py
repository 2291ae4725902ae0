"""Making a design of a shape: planning its models for real, and trimming it to what they use."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from bitmill_hw import area, isa
from bitmill_hw.budget import Budget, OverBudget
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.checks import checked_tensors
from bitmill_hw.compiler.instructions import TensorTransfer
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.plans import Planner
from bitmill_hw.compiler.program import Program, compile_job
from bitmill_hw.compiler.steps import Job
from bitmill_hw.compiler.tables import total_words, whole_tables
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.compiler.tensors import private_formats
from bitmill_hw.design import Design
from bitmill_hw.fabric import Area
from bitmill_hw.frame import TENSOR_MEMORIES, Memory
from bitmill_hw.sizing.depths import Allotment, allot
from bitmill_hw.sizing.estimates import (
    LEAST_PROGRAM_WORDS,
    Words,
    demands,
    least_words,
    ring_words,
    table_words,
)
from bitmill_hw.sizing.shapes import Shape, draft, equipped, every_format, task_needs, widest
from bitmill_hw.units.transfer import Transfers

_ATTEMPTS = 6
_BEYOND_TRIMMING = 2
"""A design that is so far over the budget is refused before the work of compiling for it."""
_TALL = 16
"""A tensor of more rows than this is likely to be cut into bands."""


class Fitted(NamedTuple):
    design: Design
    programs: list[Program]
    area: Area


def _formats(program: Program) -> Transfers:
    """Return the formats that a program uses, and the fewest more with which its layers can be
    checked.
    """
    moves = [x for x, _ in program.issued if isinstance(x, TensorTransfer)]
    loads, stores = (
        {x.packed.format for x in moves if x.outward == outward} for outward in (False, True)
    )
    options = [private_formats(program.design, held) for held in checked_tensors(program.job)]
    for formats in sorted(options, key=len):
        if not stores.intersection(formats):
            stores.add(formats[0])
    return Transfers(loads=tuple(sorted(loads)), stores=tuple(sorted(stores)))


def _words(jobs: Sequence[Job], roomy: Design) -> tuple[Words, Words]:
    """Return the least words of each memory, and those with which everything stays on chip."""
    least, wish = Words(), Words()
    for job in jobs:
        tasks = {step: Task(step, roomy) for step in job.steps}
        tables = total_words(whole_tables(tasks.values()))
        if not roomy.backing:
            tables[Memory.THRESHOLDS] = sum(
                table_words(x)[0][Memory.THRESHOLDS] for x in tasks.values()
            )
        ordered = list(tasks.values())
        plan = Planner(job, tasks, roomy).plans()[0]
        wish |= tables + Words({memory: plan.words(memory) for memory in TENSOR_MEMORIES})
        least |= (
            least_words(ordered, ahead=ordered[:2]) if roomy.backing else tables
        ) + ring_words(job, roomy)
    return least, wish


def _on_chip(design: Design, memories: Allotment) -> Counter[str]:
    """Return the KiB of each memory."""
    kinds = Counter[str]()
    for memory, rams in isa.machine(design).rams.items():
        held = -(-sum(ram.depth * ram.bits for ram in rams) // 8192)
        kinds[limits.MEMORY_NAMES[memory]] = round(memories.areas[memory].memory_kib) or held
    return kinds


def _backed(design: Design, tasks: Sequence[Task]) -> Counter[str]:
    """Return the KiB that each memory's tables take in the backing store."""
    beats = isa.machine(design).word_beats
    return Counter(
        {
            f"tables for the {limits.MEMORY_NAMES[x]}": words * beats[x] * design.bus_bits // 8192
            for x, words in total_words(whole_tables([Task(x.step, design) for x in tasks])).items()
        }
    )


def _refusal(design: Design, kinds: Counter[str], jobs: Sequence[Job], cause: str) -> OverBudget:
    """Says how much each kind of memory takes, and which layer needs most."""
    shares = ", ".join(f"{kib:,.0f} KiB of {name}" for name, kib in kinds.most_common(4) if kib)

    def bits(task: Task) -> int:
        tensors = sum(
            x.type.size * isa.machine(design).storages[memory].bits
            for x, memory in (*task.step.reads, *task.step.writes)
        )
        return tensors + sum(
            words * sum(isa.machine(design).tables[x]) for x, words in table_words(task)[0].items()
        )

    largest = max((Task(step, design) for job in jobs for step in job.steps), key=bits)
    return OverBudget(f"{cause}. It has {shares}; layer '{largest.step.layer}' needs most")


def fit(
    shape: Shape, jobs: Sequence[Job], budget: Budget, asked: Callable[[Words], None]
) -> Fitted:
    """Raises `OverBudget` if the models cannot be made to fit.

    Whenever a plan needs more of a memory, `asked` is given the least words of each.
    """
    needs: dict[str, Any] = {"transfers": every_format(shape.channels, budget.bus_bits)}
    roomy = draft(shape, budget)
    # A step's shifts depend on the low bits that other steps make its core keep.
    for _ in range(2):
        tasks = [Task(step, roomy) for job in jobs for step in job.steps]
        needs |= task_needs(tasks)
        roomy = equipped(shape, budget, needs)
    try:
        least, wish = _words(jobs, roomy)
    except DoesNotFit as error:
        raise OverBudget(error.reason(f"array {shape.array} in this budget")[:-1]) from None
    tall = (
        total_words(whole_tables([Task(x.step, roomy)]))
        for x in tasks
        if x.step.result.height > _TALL
    )
    layer, block = reduce(or_, tall, Words()), roomy.fabric.block_words
    least[Memory.PROGRAM], wish[Memory.PROGRAM] = 2 * LEAST_PROGRAM_WORDS, block
    for attempt in range(_ATTEMPTS):
        deepest = {memory.key: max(2, words) for memory, words in wish.items()}
        machine = isa.Machine(equipped(shape, budget, needs, depths=deepest))
        memories = allot(roomy.fabric, demands(machine, least, wish, layer), budget.blocks)
        fields: dict[str, Any] = {
            "depths": {
                memory.key: memories.depths[memory]
                for memory in Memory
                if memory in memories.depths
            },
            "in_luts": tuple(memory.key for memory in Memory if memory in memories.in_luts),
        }
        design = equipped(shape, budget, needs, **fields)
        # Most formats will be trimmed away, and in a small design they are most of the logic.
        bare = design.model_copy(update={"transfers": Transfers()})
        refusal = budget.refusal(shape.array, area.estimate(bare))
        if refusal and budget.overshoot(memories.area) > 1:
            raise _refusal(design, _on_chip(design, memories), jobs, refusal.reason)
        if refusal and refusal.overshoot > _BEYOND_TRIMMING:
            raise refusal
        try:
            programs = [compile_job(job, design) for job in jobs]
            break
        except DoesNotFit as error:
            if error.memory is None or error.memory == Memory.BACKING or attempt == _ATTEMPTS - 1:
                backed = error.memory == Memory.BACKING
                kinds = _backed(design, tasks) if backed else _on_chip(design, memories)
                cause = error.reason(f"array {shape.array} in this budget")[:-1]
                raise _refusal(design, kinds, jobs, cause) from None
            if error.memory == Memory.PROGRAM:
                wish[Memory.PROGRAM] = -(-error.words // block) * block
            least[error.memory] = max(error.words, least[error.memory] + 1)
            wish[error.memory] = max(wish[error.memory], least[error.memory])
            asked(least)

    stages = [stage for x in programs for stage in (x.plan.head, *x.plan.body) if stage]
    rings = any(rows < held.tensor.height for stage in stages for held, rows in stage.rings.items())
    transfers = widest({"transfers": _formats(program)} for program in programs)["transfers"]
    fields = dict(design) | {
        "rings": rings,
        "transfers": transfers,
        "span_bits": design.span_bits * (shape.rows > 1),
    }
    design = Design.model_validate(Design.model_construct(**fields).model_dump())
    used = area.estimate(design)
    if refusal := budget.refusal(shape.array, used):
        raise refusal
    return Fitted(design, programs, used)
