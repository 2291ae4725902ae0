"""What a compiled model costs in cycles and memory, layer by layer, with no simulation."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bitmill.arguments import checked
from bitmill.model import Conv, Model
from bitmill_hw import cycles, isa
from bitmill_hw.compiler.instructions import BACKING, Compute, Instruction, Transfer
from bitmill_hw.compiler.limits import MEMORY_NAMES
from bitmill_hw.compiler.program import Program, Segment
from bitmill_hw.design import Design
from bitmill_hw.folder import compile_for_folder
from bitmill_hw.isa import Memory, Opcode


@dataclass(frozen=True)
class LayerCost:
    """Layers that run fused have their cycles under the first of them, and 0 under the rest."""

    name: str
    cycles: int
    """For one batch."""
    utilization: float
    bottleneck: str


def utilization(model: Model, design: Design, layers: tuple[str, ...], cycle_count: int) -> float:
    """The share of the array's binary products that the layers' convolutions needed."""
    useful = sum(
        model.products(layer)
        * layer.gather.weights.encoding.bits
        * model.types[layer.source].encoding.bits
        for layer in map(model.layer, layers)
        if isinstance(layer.gather, Conv)
    )
    return useful / (cycle_count * design.array.products / design.batch)


def _instructions(program: Program, segment: Segment) -> list[Instruction]:
    return [program.issued[index][0] for index in segment.instructions]


def _bottleneck(program: Program, segment: Segment) -> str:
    """What takes most of a segment's time."""
    busy = dict.fromkeys(
        ("array", "drain", "packer", "weight loads", "activation loads", "stores"), 0
    )
    for instruction in _instructions(program, segment):
        if isinstance(instruction, Compute):
            part = (
                "drain" if cycles.tile_cycles(instruction) > 1.1 * instruction.products else "array"
            )
            if instruction.step.source.packed and instruction.step.taps > instruction.products + 1:
                part = "packer"
            busy[part] += cycles.compute_cycles(instruction)
        else:
            part = (
                "activation loads" if instruction.memory == Memory.ACTIVATIONS else "weight loads"
            )
            part = "stores" if instruction.opcode == Opcode.STORE else part
            busy[part] += cycles.transfer_cycles(program.design, instruction)
    return max(busy, key=lambda part: busy[part])


def predict(model: Model, program: Program) -> list[LayerCost]:
    """Modelled cycles for each layer run on its own, as `simulate` counts them."""
    costs = []
    for segment in program.segments[1:-1]:
        first, *fused = segment.layers
        count = program.cycles(segment=segment)
        share = utilization(model, program.design, segment.layers, count)
        costs.append(LayerCost(first, count, share, _bottleneck(program, segment)))
        costs += [LayerCost(name, 0, 0.0, f"fused with {first}") for name in fused]
    return costs


def latency(program: Program) -> int:
    """Modelled for one batch. As in the hardware, the count starts with the first input word."""
    clock = cycles.Clock(program.design)
    for instruction, wait in program.issued:
        clock.issue(instruction, wait)
        if isinstance(instruction, Transfer) and not instruction.backing:
            break
    return program.cycles() - clock.now


@dataclass(frozen=True)
class Forecast:
    """What `simulate` would count, in a run long enough for its first batch not to matter."""

    array: str
    batch: int
    cycles_per_frame: float
    latency_cycles: int
    layers: list[LayerCost]


@checked
def forecast(model: Model, folder: str | Path) -> Forecast:
    """A model's cycles on the design in a folder from `generate`."""
    program = compile_for_folder(model, Design.load(folder), folder)
    array, layers = program.design.array, predict(model, program)
    return Forecast(
        str(array), program.design.batch, program.frame_cycles, latency(program), layers
    )


@dataclass(frozen=True)
class MemoryUse:
    """One memory's words, and those that each layer touches. Fused layers count as the first."""

    name: str
    depth: int
    used: int
    reads: dict[str, list[range]]
    writes: dict[str, list[range]]


def memory_map(program: Program) -> list[MemoryUse]:
    """The memories that layers work in. Of a backing store, the part that the model takes."""
    design = program.design
    sizes: dict[Memory | str, tuple[str, int, int]] = {
        memory: (f"{name} memory", isa.depth(design, memory), program.words_used(memory))
        for memory, name in MEMORY_NAMES.items()
        if memory != Memory.PROGRAM
    }
    if design.backing:
        sizes[BACKING] = "backing store", program.backing_beats, program.addresses[-1]

    def touched(space: Memory | str, access: str) -> dict[str, list[range]]:
        return {
            segment.layers[0]: _merged(
                span
                for instruction in _instructions(program, segment)
                for where, span in getattr(instruction, access)
                if where == space
            )
            for segment in program.segments[1:-1]
        }

    return [
        MemoryUse(*size, touched(space, "reads"), touched(space, "writes"))
        for space, size in sizes.items()
    ]


def _merged(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged
