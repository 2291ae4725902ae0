"""A tensor part-way through the fold: integers, and the float steps that they still await."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bitmill.fold.float_steps import Clip, Column, Linear, Step, column
from bitmill.fold.graph import Node, Observed
from bitmill.fold.line import Line
from bitmill.fold.staircase import extremes
from bitmill.model import Layer, MaxPool, TensorType


@dataclass(frozen=True, eq=False)
class Value:
    layer: Layer
    """The ops so far, which later ones may still join. With no ops, its source is the tensor."""
    type: TensorType
    bounds: tuple[int, int]
    """The integers' range with these very weights, which may be tighter than the type's."""
    pending: tuple[Node, ...]
    """Steps, with at most one max pool among them, that turn the integers into the node's value."""

    @property
    def node(self) -> Node:
        return self.pending[-1]

    @property
    def steps(self) -> list[Step]:
        return [node.op for node in self.pending if isinstance(node.op, Step)]

    @property
    def pool_at(self) -> int | None:
        places = (i for i, node in enumerate(self.pending) if isinstance(node.op, MaxPool))
        return next(places, None)

    @property
    def line(self) -> Line | None:
        return Line.through(self.steps, self.type.channels, *self.bounds)

    @property
    def straight(self) -> tuple[Column, Column] | None:
        """The scale and bias that the steps come to, if they do no more than that."""
        line = self.clipped().line
        return None if line is None or line.bent or line.clipped else (line.right, line.at(0))

    @property
    def unit(self) -> float | None:
        """The one positive number that the steps multiply by, if they do no more than that."""
        if self.straight is None:
            return None
        scale, bias = self.straight
        uniform = scale.min() > 0 and np.ptp(scale) <= 1e-9 * scale.min() and not bias.any()
        return float(scale.min()) if uniform else None

    @property
    def extremes(self) -> tuple[Column, Column]:
        """Each channel's least and greatest float value, whatever the input."""
        low, high = extremes(self.steps, self.type.channels, *self.bounds)
        return column(low), column(high)

    @property
    def observed(self) -> Observed:
        """What calibration saw or, where it did not look, what can be proven."""
        if self.node.observed is not None:
            return self.node.observed
        low, high = self.extremes
        return Observed.of(low, high, (low + high) / 2)

    def then(self, *nodes: Node) -> Self:
        return replace(self, pending=self.pending + nodes)

    def until(self, count: int) -> Self:
        return replace(self, pending=self.pending[:count])

    def direction(self, steps: slice) -> Column:
        """+1 for channels that never fall through some of `pending`, -1 never rise, 0 turn."""
        direction = np.ones((self.type.channels, 1))
        for node in self.pending[steps]:
            direction = direction * node.op.direction if isinstance(node.op, Step) else direction
        return direction

    def clipped(self) -> Self:
        """Return a copy with bounds narrowed to those of a clip that falls on the same integers in
        each channel.

        Integers that are then clipped to these bounds give the same floats as before.
        """
        for count, step in enumerate(self.steps):
            if isinstance(step, Linear):
                continue
            line = Line.through(self.steps[:count], self.type.channels, *self.bounds)
            if not isinstance(step, Clip) or line is None or not line.right.all():
                break
            ends = np.sort((np.array([step.low, step.high]) - line.at(0)) / line.right, axis=1)
            ends = ends.clip(*self.bounds)
            if np.abs(ends - np.rint(ends[0])).max() < 1e-6:
                low, high = np.rint(ends[0])
                return replace(self, bounds=(int(low), int(high)))
            break
        return self

    def extended(self, bounds: tuple[int, int] | None = None, **stage: Any) -> Self:
        """Return a copy with one more op in its layer.

        `stage` names a field of `Layer`; an add is not one.
        """
        (op,) = stage.values()
        result = op.result(self.type)
        layer = self.layer.model_copy(update=stage)
        return replace(self, layer=layer, type=result, bounds=bounds or (result.low, result.high))

    def meaning(self, node: Node, scale: ArrayLike, bias: ArrayLike = 0) -> Self:
        """Return a copy whose integers stand for `node`, as ``integer * scale + bias``."""
        return replace(self, pending=(replace(node, op=Linear.of(scale, bias), inputs=()),))


def moved_pool(node: Node, direction: Column) -> MaxPool:
    """Return a node's max pool, moved across steps. Channels that fall in them take the minimum."""
    assert isinstance(node.op, MaxPool)
    falling = direction.ravel() < 0
    op = node.op
    minimum = falling if falling.any() else None
    return MaxPool(kernel=op.kernel, stride=op.stride, padding=op.padding, minimum=minimum)
