"""What the cycle model predicts for a compiled model, layer by layer."""

from dataclasses import dataclass

from bitmill.model import Conv, Model
from bitmill_hw import cycles
from bitmill_hw.compiler.instructions import Compute
from bitmill_hw.compiler.program import Program, Segment
from bitmill_hw.design import Design
from bitmill_hw.isa import Memory, Opcode


@dataclass(frozen=True)
class LayerCost:
    """Layers that run fused have their cycles under the first of them, and 0 under the rest."""

    name: str
    cycles: int
    """For one batch: as many samples as the array has rows."""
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
    return useful / (cycle_count * design.array.columns * design.array.lanes)


def _bottleneck(program: Program, segment: Segment) -> str:
    """What takes most of a segment's time."""
    busy = dict.fromkeys(
        ("array", "drain", "packer", "weight loads", "activation loads", "stores"), 0
    )
    for instruction, _ in program.issued[segment.instructions.start : segment.instructions.stop]:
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
