"""Recognizing arithmetic that treats each element alone, however it was written.

A hand-written sign with a straight-through gradient is a dozen operations on one tensor, and so is
a Brevitas quantizer. Such a group is evaluated as one function, and replaced by the step that it
comes to: a quantizer, a clip, a line or a curve.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bitmill.fold import grids
from bitmill.fold.float_steps import (
    Clip,
    Column,
    Floats,
    Linear,
    Quantizer,
    Rectifier,
    Sampled,
    Step,
    column,
)
from bitmill.fold.graph import Formula, Graph, Node, Product, Sum
from bitmill.fold.refusals import blame
from bitmill.support.record import require

Function = Callable[[Floats], Floats]

_FAR = 2.0**10
_LEVEL_ERROR = 1e-4
"""Of a quantizer's span. ``x + (q - x)`` gives q only to the precision of x."""
_COMMON_ZEROS = 2e-3
_FINE_STEPS = 1 / 256
"""A staircase whose steps are this small a share of its values can be taken for its line."""


@dataclass(frozen=True)
class _Block:
    """Nodes that together make `end` a function of `start` alone."""

    start: Node
    nodes: list[Node]

    @property
    def end(self) -> Node:
        return self.nodes[-1]

    @property
    def unknown(self) -> bool:
        return any(isinstance(node.op, Formula | Product) for node in self.nodes)


def recognize(graph: Graph) -> None:
    """Replace each group of nodes that holds a `Formula`, or multiplies a tensor by itself."""
    order = {node: place for place, node in enumerate(graph.nodes)}
    exits = {result.node for result in graph.results}
    exits.update(x for node in graph.nodes if node.root is node for x in node.inputs)
    for node in sorted(exits, key=order.__getitem__):
        blocks = list(_blocks(node, order))[::-1]
        while any(block.unknown for block in blocks):
            if isinstance(blocks[0].end.op, Step):
                del blocks[0]
                continue
            with blame(graph.noun, blocks[0].end.name):
                count, step = _quantizer_in(blocks) or (1, _step(blocks[0]))
            end = blocks[count - 1].end
            end.op, end.inputs = step, (blocks[0].start,)
            del blocks[:count]
    graph.prune()


def _blocks(node: Node, order: dict[Node, int]) -> Iterator[_Block]:
    """From a node back to its root, cut wherever all paths meet."""
    while node.root is not node:
        nodes, frontier = [node], set(node.inputs)
        while len(frontier) > 1:
            nodes.append(max(frontier, key=order.__getitem__))
            frontier = (frontier - {nodes[-1]}) | set(nodes[-1].inputs)
        (node,) = frontier
        yield _Block(node, nodes[::-1])


def _function(blocks: list[_Block], low: float, high: float) -> Function:
    """Return what some blocks compute, with their operand kept to the range in which it was
    studied.
    """
    program = [(node, node.op, node.inputs) for block in blocks for node in block.nodes]

    def apply(x: Floats) -> Floats:
        values = {blocks[0].start: x.clip(np.float32(low), np.float32(high))}
        with np.errstate(all="ignore"):
            for node, op, inputs in program:
                assert isinstance(op, Step | Formula | Sum | Product)
                y = op.apply(*(values[operand] for operand in inputs))
                y = y * op.scale + op.bias if isinstance(op, Quantizer) else y
                values[node] = y.astype(np.float32, copy=False)
        return values[node]

    return apply


def _reaches(start: Node) -> list[float]:
    """Return how far from 0 to study a function: far out first, then only around what was seen."""
    peak = float(start.observed.peaks.max()) if start.observed else 0
    return [max(_FAR, 16 * peak), 16 * peak, 2 * peak] if peak else [_FAR]


def _points(start: Node, low: float, high: float) -> Floats:
    """Return one ascending row, with values of every size.

    It has 0 only if calibration often saw 0.
    """
    sizes = max(-low, high) * np.geomspace(2.0**-44, 1, 700)
    points = [-sizes, sizes, np.array([low, high])]
    if seen := start.observed:
        points.append(np.linspace(seen.low.min(), seen.high.max(), 1000))
    x = np.unique(np.concatenate(points).clip(low, high).astype(np.float32))
    zeros = seen is not None and seen.zeros.max() > _COMMON_ZEROS
    return (np.union1d(x, np.zeros(1, np.float32)) if zeros else x[x != 0])[None]


def _bounds(node: Node) -> tuple[float, float]:
    """Return the least and greatest value that the steps before a node allow it."""
    op = node.op
    if not isinstance(op, Step):
        return -np.inf, np.inf
    low, high = np.clip(_bounds(node.inputs[0]), -(2.0**40), 2.0**40)
    y = op.extremes(node.shape[0], low, high)
    return float(y.min()), float(y.max())


def _quantizer_in(blocks: list[_Block]) -> tuple[int, Quantizer] | None:
    """Return the most blocks, from the first on, that come to a quantizer of at most 8 bits."""
    start, counts = blocks[0].start, [1]
    for count, block in enumerate(blocks[1:], 2):
        op = block.end.op
        if isinstance(op, Quantizer):
            break
        # What follows the rounding belongs to it, until something treats channels differently.
        plain = isinstance(op, Clip) or (
            isinstance(op, Linear) and op.bias.size == op.scale.size == 1
        )
        counts += [count] * (block.unknown or (plain and counts[-1] == count - 1))
    for reach in _reaches(start):
        for count in reversed(counts):
            # If the steps before leave it one value, it is still the quantizer that it would be.
            for low, high in np.clip(_bounds(start), -reach, reach), (-reach, reach):
                function = _function(blocks[:count], low, high)
                y = function(x := _points(start, low, high))
                if x.size > 1 and np.ptp(y, axis=1).any():
                    if found := _quantizer(function, y):
                        return count, found
                    break
    return None


def _quantizer(function: Function, y: Floats) -> Quantizer | None:
    least, span = column(y[:, 0]), column(y[:, -1]) - column(y[:, 0])
    if not np.isfinite(y).all() or ((span == 0) & (y != least)).any():
        return None
    shares = (y - least) / np.where(span, span, 1)
    if np.diff(shares).min() < -2 * _LEVEL_ERROR:
        return None
    if (counts := grids.divisions(shares, _LEVEL_ERROR)) is None:
        return None
    step = span / column(counts)
    return grids.quantizer(function, least, np.where(step, step, step.max() or 1), counts.max() + 1)


def _step(block: _Block) -> Step:
    """Return the simplest step that computes a block."""
    for reach in _reaches(block.start):
        low, high = np.clip(_bounds(block.start), -reach, reach)
        low, high = (low, high) if low < high else (-reach, reach)
        function, x = _function([block], low, high), _points(block.start, low, high)
        if np.isfinite(y := function(x)).all():
            break
    require(np.isfinite(y).all(), "it can give NaN or infinity. Clamp its operand first")
    floor = float(y.min()) if y[0, 0] > 0.999 * x[0, 0] + 1e-3 * x[0, -1] else -np.inf
    ceiling = float(y.max()) if y[0, -1] < 0.999 * x[0, -1] + 1e-3 * x[0, 0] else np.inf
    slope = column(y[:, -1] - y[:, 0]) / (x[0, -1] - x[0, 0])
    clip = Clip.of(floor, ceiling)
    for step in clip, Rectifier.of(y[:, 0] / (x[0, 0] or 1)), Linear.of(slope, _origin(function)):
        if np.allclose(step.apply(x), y, rtol=1e-6, atol=0):
            return step
    if seen := block.start.observed:
        error = y - clip.apply(x)
        # Rounding errs up and down all along. A smooth curve that is near a clip does not.
        zigzag = (np.abs(np.diff(error[0])) > np.abs(error).max() / 8).sum() > 64
        if zigzag and np.abs(error).max() <= _FINE_STEPS * 2 * seen.peaks.max():
            return clip
    return _curve(function, x, y)


def _origin(function: Function) -> Column:
    return column(function(np.zeros((1, 1), np.float32)))


def _curve(function: Function, x: Floats, y: Floats) -> Sampled:
    """Return a function that, in each channel, turns at most once."""
    noise = 1e-5 * np.maximum(np.abs(y), np.minimum(np.abs(y).max(), 1))

    def steady(sign: int, way: int) -> NDArray[np.bool_]:
        """Return whether ``sign * y`` has not fallen, up to each place from the left (1) or right
        (-1).
        """
        walked = (sign * y)[:, ::way]
        furthest = walked >= np.maximum.accumulate(walked, axis=1) - noise[:, ::way]
        return np.logical_and.accumulate(furthest, axis=1)[:, ::way]

    rises, falls = steady(1, 1), steady(-1, 1)
    valley, hill = (falls & steady(-1, -1)).any(axis=1), (rises & steady(1, -1)).any(axis=1)
    require((valley | hill).all(), "it rises and falls more than once. Use another activation")
    sign = np.where(valley, 1, -1)[:, None]
    best = (sign * y).argmin(axis=1)
    ends = x[0, (best - 1).clip(0)], x[0, (best + 1).clip(max=x.size - 1)]
    near = np.linspace(*ends, 256, axis=1, dtype=np.float32)
    turns = np.take_along_axis(near, (sign * function(near)).argmin(axis=1)[:, None], axis=1)
    directions = np.where(rises[:, -1], 1, np.where(falls[:, -1], -1, 0))
    return Sampled(function, None, column(directions), column(turns))
