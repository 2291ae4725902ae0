"""What a compiled model costs in cycles and memory, layer by layer, with no simulation."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bitmill.model import Model
from bitmill.summary import describe
from bitmill.support.arguments import checked
from bitmill_hw.compiler import cycles, schedule
from bitmill_hw.compiler.instructions import Compute, TensorTransfer
from bitmill_hw.compiler.limits import MEMORY_NAMES
from bitmill_hw.compiler.program import Program
from bitmill_hw.design import Design
from bitmill_hw.folder import compile_for_folder
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import When


@dataclass(frozen=True)
class LayerCost:
    """A layer that is fused into the one before it has 0 cycles."""

    name: str
    op: str
    cycles: int
    """For one batch, when the layer runs alone."""
    utilization: float
    bottleneck: str
    """The unit that takes most of that time."""


def utilization(model: Model, program: Program, layer: str, cycle_count: int) -> float:
    """Return the share of its core's products that a layer's convolution needed, or else 0."""
    design = program.design
    step = next((x for x in program.job.steps if x.layer == layer and x.filters), None)
    if step is None or step.filters is None:
        return 0.0
    useful, each_cycle = model.products(model.layer(layer)) * program.batch, design.lanes
    if step.memory == Memory.CODES:
        useful *= step.filters.encoding.bits * step.source.type.encoding.bits
        each_cycle = design.array.products
    elif step.memory == Memory.BYTES and design.byte_core:
        each_cycle = design.rows * design.byte_core.columns * design.byte_core.lanes
    return useful / (cycle_count * each_cycle)


def _bottleneck(program: Program, layer: str) -> str:
    busy: Counter[str] = Counter()
    for instruction, _ in program.by_layer[layer]:
        work, total = cycles.duration(program.machine, instruction)
        if isinstance(instruction, Compute):
            task = instruction.task
            core, finisher, _ = task.work
            busy[
                "finisher" if finisher > core else getattr(program.design, task.kernel.unit).title
            ] += work
            busy["pipeline"] += total - work
        elif isinstance(instruction, TensorTransfer):
            busy["stores" if instruction.outward else "activation loads"] += total
        else:
            busy["weight loads"] += total
    return busy.most_common(1)[0][0]


def predict(model: Model, program: Program) -> list[LayerCost]:
    """Return the modelled cycles of each layer run on its own, as `simulate` counts them."""
    costs = []
    for name, tensor in program.job.layers.items():
        layer = model.layer(name)
        op = describe(layer.ops[0], model.types[layer.source].shape)
        if name in program.by_layer:
            count = schedule.obeyed_cycles(program.machine, program.by_layer[name])
            share = utilization(model, program, name, count)
            costs.append(LayerCost(name, op, count, share, _bottleneck(program, name)))
        else:
            host = next(step.layer for step in program.job.steps if step.result is tensor)
            costs.append(LayerCost(name, op, 0, 0.0, f"fused with {host}"))
    return costs


def latency(program: Program) -> int:
    """Return the modelled latency of one batch.

    As in the hardware, the count starts with the first input word.
    """
    clock, works_ahead = (
        cycles.Clock(program.machine, program.design.backing is not None),
        program.plan.head,
    )
    for when in (When.AHEAD, When.BEHIND)[: 1 if works_ahead else 2]:
        for instruction, wait in program.issued:
            clock.issue(instruction, wait, skipped=instruction.when != when)
            tensor = instruction if isinstance(instruction, TensorTransfer) else None
            if tensor and tensor.when == when and tensor.backing is None:
                # The stream gives up a beat only with that beat's last chunk.
                return program.cycles() - clock.now - tensor.chunks // tensor.beats
        clock.rewind()
    raise AssertionError("every program takes an input")


@dataclass(frozen=True)
class Forecast:
    """What `simulate` would count, in a run long enough for its first batch not to matter."""

    array: str
    label: str
    """The main compute unit, and its size."""
    batch: int
    cycles_per_frame: float
    latency_cycles: int
    layers: list[LayerCost]


@checked
def forecast(model: Model, folder: str | Path) -> Forecast:
    """Return a model's cycles on the design in a folder from `generate`."""
    program = compile_for_folder(model, Design.load(folder), folder)
    design, layers = program.design, predict(model, program)
    return Forecast(
        str(design.array),
        design.label,
        program.batch,
        program.frame_cycles,
        latency(program),
        layers,
    )


@dataclass(frozen=True)
class MemoryUse:
    """One memory's words, and those that each layer touches."""

    name: str
    depth: int
    used: int
    reads: dict[str, list[range]]
    writes: dict[str, list[range]]


def memory_map(program: Program) -> list[MemoryUse]:
    """List the memories that layers work in, and the model's part of any backing store."""

    def touched(memory: Memory, access: str) -> dict[str, list[range]]:
        return {
            layer: _merged(
                range(start, stop)
                for x, _ in issued
                for where, start, stop in getattr(x, access)
                if where == memory
            )
            for layer, issued in program.by_layer.items()
        }

    uses = []
    for memory, name in MEMORY_NAMES.items():
        if (
            memory != Memory.PROGRAM
            and program.design.depth(memory)
            and (used := program.words_used(memory))
        ):
            depth = used if memory == Memory.BACKING else program.design.depth(memory)
            uses.append(
                MemoryUse(name, depth, used, touched(memory, "reads"), touched(memory, "writes"))
            )
    return uses


def _merged(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged
