"""A model compiled for a design: its schedule, and the streams that load it."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate

from bitmill.model import Model
from bitmill.support.arguments import checked
from bitmill_hw import isa
from bitmill_hw.collector import collecting_rarely
from bitmill_hw.compiler import limits, schedule
from bitmill_hw.compiler.choices import lowerings
from bitmill_hw.compiler.emission import Emission
from bitmill_hw.compiler.excerpts import excerpts
from bitmill_hw.compiler.instructions import Compute, Instruction, Transfer, encode
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.plans import Plan, Planner
from bitmill_hw.compiler.steps import Job, Passage
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.compiler.tensors import Packed
from bitmill_hw.design import Design
from bitmill_hw.frame import TENSOR_MEMORIES, Memory
from bitmill_hw.units.sequencer import Engine, When

STREAMS = {
    "weights": (Memory.BIT_WEIGHTS, Memory.BYTE_WEIGHTS, Memory.VECTOR_WEIGHTS),
    "thresholds": (Memory.AFFINES, Memory.THRESHOLDS, Memory.BORDERS, Memory.LOOKUPS),
    "program": (Memory.TAPS, Memory.BYTE_TAPS, Memory.PROGRAM),
}
"""The streams that load a model, and the memories whose tables each carries."""

_PLANS_SCHEDULED = 2


class Program:
    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan, self.batch = job, plan, job.batch
        self.design = design = plan.stager.design
        self.machine = machine = isa.machine(design)
        emission = Emission(plan)
        self.stages = emission.stages
        """Each stage's instructions and marks, in an order that is right for one batch."""
        body_first = self.stages[bool(plan.head) :] + self.stages[: bool(plan.head)]
        self.issued, self._further_batch_cycles = schedule.schedule(
            machine, [x for stage in body_first for x in stage if isinstance(x, Instruction)]
        )
        sizes = (machine.instruction_beats[x.engine] for x, _ in self.issued)
        self.addresses = list(accumulate(sizes, initial=emission.backing_end))
        """Of each instruction, and of the end. In a backing store the program comes last."""
        memory = Memory.BACKING if design.backing else Memory.PROGRAM
        if self.words_used(memory) > design.depth(memory):
            layer = self.layer_at(design.depth(memory))
            raise limits.short_of(design, memory, layer, self.words_used(memory), ", with the rest")
        passages = [(x, plan.stager.streams[x]) for x in job.work if isinstance(x, Passage)]
        self.inputs: dict[str, Packed] = {
            x.layer: packed for x, packed in passages if not x.outward
        }
        self.outputs: dict[str, Packed] = {x.layer: packed for x, packed in passages if x.outward}
        """The form of each on its stream, in the order in which they travel."""

    def words_used(self, memory: Memory) -> int:
        if memory == Memory.PROGRAM:
            return self.addresses[-1] - self.addresses[0]
        if memory == Memory.BACKING:
            # The last page of the program is read whole, even past its end.
            return self.addresses[-1] + self.design.depth(Memory.PROGRAM)
        if memory in TENSOR_MEMORIES:
            return self.plan.words(memory)
        return max(
            (stop for x, _ in self.issued for where, _, stop in x.reads if where == memory),
            default=0,
        )

    @cached_property
    def _first_batch_cycles(self) -> int:
        return schedule.run_cycles(self.machine, self.issued)

    def cycles(self, batches: int = 1) -> int:
        """Return the modelled cycles of a run."""
        return self._first_batch_cycles + self._further_batch_cycles * (batches - 1)

    @property
    def frame_cycles(self) -> float:
        """The modelled cycles for each sample of a long run."""
        return self._further_batch_cycles / self.batch

    def layer_at(self, address: int) -> str:
        """Return the layer that the program is working on when it has issued up to an address."""
        reached = (
            x for (x, _), start in zip(self.issued, self.addresses, strict=False) if start < address
        )
        layers = [x.layer for x in reached if isinstance(x, Compute)]
        return layers[-1] if layers else self.job.steps[0].layer

    @cached_property
    def by_layer(self) -> dict[str, list[schedule.Issued]]:
        """Each layer's instructions as they would run alone, without inputs and outputs."""
        layers: dict[str, list[Instruction]] = {step.layer: [] for step in self.job.steps}
        for instruction, _ in self.issued:
            if instruction.layer in layers and not (
                isinstance(instruction, Transfer) and instruction.backing is None
            ):
                layers[instruction.layer].append(instruction)
        return {layer: schedule.with_waits(instructions) for layer, instructions in layers.items()}

    def sequence(self, issued: Sequence[schedule.Issued], data: Iterable[bytes] = ()) -> bytes:
        """Return a stream for the accelerator to obey, in which each load is followed by its
        `data`.
        """
        parts, data = [], iter(data)
        for instruction, wait in issued:
            parts.append(encode(self.machine, instruction, wait, When.ALWAYS))
            if (
                isinstance(instruction, Transfer)
                and not instruction.outward
                and (instruction.backing is None or instruction.memory == Memory.BACKING)
            ):
                parts.append(next(data))
        return b"".join([*parts, bytes(self.design.bus_bits // 8)])

    @cached_property
    def streams(self) -> dict[str, bytes]:
        """Each is a sequence of instructions with their data, for the accelerator to obey."""
        streams = {}
        for name, memories in STREAMS.items():
            fills = [fill for memory in memories for fill in self._fills(memory)]
            streams[name] = self.sequence(
                [(x, frozenset()) for x, _ in fills], (data for _, data in fills)
            )
        return streams

    @cached_property
    def tag(self) -> int:
        """The 32 bits, never 0, by which a device says that it holds these streams."""
        digest = hashlib.sha256(b"".join(self.streams.values())).digest()
        return int.from_bytes(digest[:4]) or 1

    def _fills(self, memory: Memory) -> Iterator[tuple[Transfer, bytes]]:
        allocation, size = self.plan.allocation, self.design.bus_bits // 8
        resident = b"".join(x.contents() for x in allocation.resident if x.memory == memory)
        backed = [(at, x.contents()) for x, at in allocation.backed.items() if x.memory == memory]
        if memory == Memory.PROGRAM:
            program = b"".join(encode(self.machine, x, wait, x.when) for x, wait in self.issued)
            resident, backed = (
                (b"", [(self.addresses[0], program)]) if self.design.backing else (program, [])
            )
        if resident:
            yield (
                Transfer(
                    layer="",
                    engine=Engine.TRANSFER,
                    memory=memory,
                    address=0,
                    beats=len(resident) // size,
                ),
                resident,
            )
        most = size << self.machine.instructions[Engine.TRANSFER]["counts"].shape["chunk"].width
        for address, image in backed:
            for start in range(0, len(image), most):
                part = image[start : start + most]
                yield (
                    Transfer(
                        layer="",
                        engine=Engine.TRANSFER,
                        memory=Memory.BACKING,
                        address=0,
                        beats=len(part) // size,
                        backing=address + start // size,
                    ),
                    part,
                )


@collecting_rarely()
def compile_job(job: Job, design: Design) -> Program:
    tasks = {step: Task(step, design) for step in job.steps}
    limits.check(list(tasks.values()), design)
    try:
        return _quickest(job, Planner(job, tasks, design).plans())
    except DoesNotFit as refusal:
        if refusal.memory != Memory.BACKING:
            raise
    # Larger chunks of tables hide less of their loading, but make a shorter program.
    shortest = _quickest(job, Planner(job, tasks, design, halved=()).plans())
    allocation = shortest.plan.allocation
    if allocation.backed:
        with suppress(DoesNotFit):
            between = _quickest(job, Planner(job, tasks, design, [allocation.busiest()]).plans())
            return min(shortest, between, key=lambda program: program.frame_cycles)
    return shortest


def _quickest(job: Job, plans: Sequence[Plan]) -> Program:
    programs: list[Program] = []
    for plan in plans:
        hopeless = programs and plan.cycles > 1.1 * programs[0].frame_cycles * job.batch
        if hopeless or len(programs) == _PLANS_SCHEDULED:
            break
        try:
            programs.append(Program(job, plan))
        except DoesNotFit:
            if plan is plans[-1] and not programs:
                raise
    return min(programs, key=lambda program: program.frame_cycles)


def _first_that_fits(jobs: Iterable[Job], design: Design) -> Program:
    refusals = []
    for job in jobs:
        try:
            return compile_job(job, design)
        except DoesNotFit as refusal:
            layers = (index for index, x in enumerate(job.layers) if x == refusal.layer)
            refusals.append((next(layers, 0) if refusal.memory is None else math.inf, refusal))
    # The job that came nearest says most: one that lacks only room, or else got furthest.
    raise max(refusals, key=lambda pair: pair[0])[1]


@checked
def compile_model(model: Model, design: Design, layer: str | None = None) -> Program:
    """Plan a model, or one of its layers, for a design. Raises `DoesNotFit` if it cannot run."""
    program = _first_that_fits(lowerings(model, design), design)
    if layer is None:
        return program
    return _first_that_fits(excerpts(program.job, model.layer(layer).name), design)
