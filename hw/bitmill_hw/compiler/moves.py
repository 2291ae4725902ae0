"""Steps that only move elements. They run on the vector unit."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby, product

import numpy as np

from bitmill.model import FILL, WIDE, DepthToSpace, Flatten, Select, SpaceToDepth, TensorType
from bitmill_hw.compiler import axes
from bitmill_hw.compiler.steps import Run, Step, Tensor
from bitmill_hw.fabric import ceil_div
from bitmill_hw.units.core import Combine


def copy(layer: str, source: Tensor) -> Step:
    """Return a step that gives its source as it is. The caller sets its result."""
    return Step(
        layer, source, source, source.type, axes.whole(source.height), axes.whole(source.width)
    )


def _with_channels(kind: TensorType, channels: int) -> TensorType:
    return replace(kind, shape=(channels, *kind.shape[1:]))


def _picking(step: Step, kind: TensorType, picks: Sequence[tuple[int, int, int]]) -> Step:
    step.sums, step.combine, step.picks = kind, Combine.PICK, np.array(picks, np.int64)
    return step


def rearrange(
    layer: str, op: Flatten | SpaceToDepth | DepthToSpace, source: Tensor, kind: TensorType
) -> list[Step]:
    channels, height, width = source.type.shape
    tall, wide = (height, width) if isinstance(op, Flatten) else op.block
    if (tall, wide) == (1, 1):
        return [copy(layer, source)]
    if not isinstance(op, DepthToSpace):
        step = copy(layer, source)
        step.rows = [axes.windows(height // tall, 1, tall, 0)]
        step.columns = [axes.windows(width // wide, 1, wide, 0)]
        return [_picking(step, kind, list(product(range(channels), range(tall), range(wide))))]
    steps = []
    for y, x in product(range(tall), range(wide)):
        step = copy(layer, source)
        step.rows, step.columns = [Run(y, tall, height, 0, 1)], [Run(x, wide, width, 0, 1)]
        steps.append(
            _picking(step, kind, [(k, 0, 0) for k in range(y * wide + x, channels, tall * wide)])
        )
    return steps


def select(
    layer: str, op: Select, parts: Sequence[Tensor], kind: TensorType, slot: int
) -> tuple[list[Step], list[Step]]:
    """Return the steps that must come first, with their results, and those that write the
    selection.
    """
    owners = [(part, channel) for part in parts for channel in range(part.type.channels)]
    indices = range(len(owners)) if op.channels is None else op.channels.tolist()
    first: list[Step] = []
    steps = _whole_slots(layer, [None if k == FILL else owners[k] for k in indices], kind, slot)
    if steps is None:
        joined, places = parts[0], list(range(len(owners)))
        if parts[1:]:
            joined, first, places = _side_by_side(layer, parts, slot)
        picks = [(FILL if k == FILL else places[k], 0, 0) for k in indices]
        steps = [_picking(copy(layer, joined), kind, picks)]
        if op.fill is not None:
            steps[0].fill = np.where(np.array(indices) == FILL, op.fill, 0).astype(np.int32)

    along = [
        np.arange(extent) if x is None else x
        for x, extent in zip((op.rows, op.columns), kind.shape[1:], strict=True)
    ]
    rows, columns = (axes.runs(x.tolist()) for x in along)
    for step in steps:
        step.rows, step.columns = rows, columns
    steps = [step for step in steps if rows and columns]

    # A window that starts before the image reads zeros, to which the fill is added.
    margins = [
        [
            x._replace(origin=-1, stride=0)
            for x in axes.runs(np.where(indices == FILL, 0, FILL).tolist())
        ]
        for indices in along
    ]
    for where in (margins[0], axes.whole(kind.shape[2])), (rows, margins[1]):
        if all(where):
            step = copy(layer, parts[0])
            step.sums, (step.rows, step.columns), step.fill = kind, where, op.fill
            steps.append(step)
    return first, steps


def _whole_slots(
    layer: str, wanted: Sequence[tuple[Tensor, int] | None], kind: TensorType, slot: int
) -> list[Step] | None:
    """Copies of runs of slots, if every slot of the result is one of a source's."""
    moves = []
    for start in range(0, len(wanted), slot):
        if (leader := wanted[start]) is None or leader[1] % slot:
            return None
        part, channel = leader
        if any(x != (part, channel + k) for k, x in enumerate(wanted[start : start + slot])):
            return None
        moves.append((part, (channel - start) // slot))
    steps, done = [], 0
    for (part, distance), same in groupby(moves):
        step, count = copy(layer, part), len(list(same))
        step.sums = _with_channels(kind, min(count * slot, len(wanted) - done * slot))
        step.source_slot, step.result_slot = done + distance, done
        steps.append(step)
        done += count
    return steps


def _side_by_side(
    layer: str, parts: Sequence[Tensor], slot: int
) -> tuple[Tensor, list[Step], list[int]]:
    """Return a tensor in which each part starts a slot, its steps, and where each channel went."""
    *starts, total = accumulate((ceil_div(part.type.channels, slot) for part in parts), initial=0)
    joined = Tensor(layer, TensorType.spanning((total * slot, *parts[0].type.shape[1:]), WIDE))
    steps = [
        replace(copy(layer, part), result=joined, result_slot=start)
        for part, start in zip(parts, starts, strict=True)
    ]
    places = [
        start * slot + k
        for part, start in zip(parts, starts, strict=True)
        for k in range(part.type.channels)
    ]
    return joined, steps, places
