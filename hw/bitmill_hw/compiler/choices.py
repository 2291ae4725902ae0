"""The few ways to lower a model that are worth comparing, and a quick count of their cycles."""

import math
from collections import Counter
from collections.abc import Sequence

from bitmill.model import INPUT, Conv, Layer, Model, SumPool
from bitmill_hw.compiler import collisions, pools
from bitmill_hw.compiler.layout import lower
from bitmill_hw.compiler.lowering import Choices, is_depthwise
from bitmill_hw.compiler.steps import Job
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.design import Design
from bitmill_hw.units.sequencer import Engine

INSTRUCTION_CYCLES = 55
"""A rough cost of starting and ending an instruction."""
BYTE_LIMITS = (math.inf, 128, 64, 32, 16, 8, 0)
"""From a byte array that does nothing, through one for first layers, to one that does all."""
_FEW_CHANNELS = 4


def on_bytes(model: Model, limit: float) -> frozenset[str]:
    """Return the convolutions with at least `limit` pairs of planes, which the byte array is to
    take.
    """

    def pairs(layer: Layer, conv: Conv) -> int:
        bits = model.types[layer.source].encoding.bits
        # A first layer leaves most of the bit array's lanes empty.
        sparse = layer.source == INPUT and conv.weights.shape[1] <= _FEW_CHANNELS and bits > 2
        return BYTE_LIMITS[1] if sparse else bits * conv.weights.encoding.bits

    convolutions = ((x, x.gather) for x in model.layers if isinstance(x.gather, Conv))
    return frozenset(
        x.name for x, conv in convolutions if not is_depthwise(conv) and pairs(x, conv) >= limit
    )


def narrow_widths(model: Model, rows: int) -> list[int]:
    """Return the values of `Choices.narrowest` that differ: the widths that waste many
    of the rows.
    """
    widths = {kind.shape[2] for kind in model.types.values()}
    wasteful = [x for x in sorted(widths) if x > 1 and -x % rows > x / 8 and x < max(widths)]
    return [0, *wasteful[:3]] if rows > 1 else [0]


def rough_cycles(tasks: Sequence[tuple[Task, int]], overlap: bool = True) -> float:
    """Estimate a batch's cycles, with everything on chip.

    Each task is given with the times that it is done.
    """
    busy = Counter[Engine]()
    for task, times in tasks:
        busy[task.engine] += times * (task.work[2] + INSTRUCTION_CYCLES * len(task.pieces))
    first = tasks[0][0]
    if not overlap or first.engine != Engine.BYTES:
        return busy.total()
    # The first layer works a batch ahead. It holds the rest up at the finisher and the byte array.
    ahead = first.work[2] + 4 * INSTRUCTION_CYCLES
    rest = max(1, busy.total() - first.work[2] - INSTRUCTION_CYCLES)
    hindered = sum(
        times * task.work[2] * (1 - collisions.speeds(task.pace, first.pace)[0])
        for task, times in tasks
        if task.engine != Engine.BYTES
    )
    lost = min(first.work[1], hindered * ahead / rest)
    longest = max(rest + lost, 1.05 * busy[Engine.BYTES] + 3 * INSTRUCTION_CYCLES)
    return longest + 0.02 * min(rest, ahead)


def lowerings(model: Model, design: Design) -> list[Job]:
    """Return the ways to run a model on the cores that a design has, the quickest first."""
    options = list(dict.fromkeys(on_bytes(model, limit) for limit in BYTE_LIMITS))
    if not design.byte_core or not design.bit_core:
        options = options[-1:] if design.byte_core else options[:1]
    small_pool = design.rows > 1 and any(
        isinstance(x.gather, SumPool) and pools.is_small_and_global(x.gather, model.types[x.source])
        for x in model.layers
    )
    jobs = [
        lower(model, Choices(design.rows, design.channels, layers, narrowest, whole_maps))
        for layers in options
        for narrowest in narrow_widths(model, design.rows)
        for whole_maps in (True, False)[: 1 + small_pool]
    ]
    return sorted(jobs, key=lambda job: rough_cycles([(Task(x, design), 1) for x in job.steps]))
