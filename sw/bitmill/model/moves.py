"""The ops that move or blend elements, with no learned weights."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from bitmill.model.arrays import Int8Matrix, Int32Vector
from bitmill.model.encoding import TensorType
from bitmill.model.ops import Extent, sum_type
from bitmill.support.record import Record, require

FILL = -1
"""The index by which a `Select` asks for its constant."""


class Flatten(Record):
    """Make every element a channel, in torch's order: channel, y, x."""

    op: Literal["flatten"] = "flatten"

    def result(self, x: TensorType) -> TensorType:
        return TensorType((x.size, 1, 1), x.encoding, x.low, x.high)


class Select(Record):
    """``out[c, y, x] = joined[channels[c], rows[y], columns[x]]``.

    ``joined`` has the channels of the layer's source, and then those of each of `others`. An axis
    with no indices is kept whole. An element with an index of `FILL` is ``fill[c]``, or else 0.
    """

    op: Literal["select"] = "select"
    others: tuple[str, ...] = ()
    channels: Int32Vector | None = None
    rows: Int32Vector | None = None
    columns: Int32Vector | None = None
    fill: Int32Vector | None = None

    def result(self, x: TensorType, *others: TensorType) -> TensorType:
        parts = (x, *others)
        for part in others:
            require(part.shape[1:] == x.shape[1:], f"it joins shapes {x.shape} and {part.shape}")
            require(part.encoding == x.encoding, f"it joins {x.encoding} and {part.encoding}")
        extents = (sum(part.channels for part in parts), *x.shape[1:])
        shape, filled = [], False
        for extent, indices in zip(extents, (self.channels, self.rows, self.columns), strict=True):
            if indices is not None:
                require(indices.min() >= FILL and indices.max() < extent, "an index is outside")
                filled |= bool(indices.min() == FILL)
            shape.append(extent if indices is None else len(indices))
        bounds = [bound for part in parts for bound in (part.low, part.high)]
        require(self.fill is None or len(self.fill) == shape[0], "it needs one fill a channel")
        if filled:
            fill = np.zeros(1, np.int64) if self.fill is None else self.fill.astype(np.int64)
            on_grid = not ((fill - x.encoding.low) % x.encoding.step).any()
            require(on_grid, f"its fill is not a {x.encoding} value")
            bounds += [int(fill.min()), int(fill.max())]
        return TensorType((shape[0], shape[1], shape[2]), x.encoding, min(bounds), max(bounds))


class DepthToSpace(Record):
    """``out[c, y·h + i, x·w + j] = in[(c·h + i)·w + j, y, x]``, as torch's pixel shuffle."""

    op: Literal["depth_to_space"] = "depth_to_space"
    block: tuple[Extent, Extent]
    """``(h, w)``."""

    def result(self, x: TensorType) -> TensorType:
        (channels, height, width), (tall, wide) = x.shape, self.block
        require(channels % (tall * wide) == 0, f"{tall}×{wide} does not divide {channels} channels")
        shape = channels // (tall * wide), height * tall, width * wide
        return TensorType(shape, x.encoding, x.low, x.high)


class SpaceToDepth(Record):
    """The inverse of `DepthToSpace`."""

    op: Literal["space_to_depth"] = "space_to_depth"
    block: tuple[Extent, Extent]

    def result(self, x: TensorType) -> TensorType:
        (channels, height, width), (tall, wide) = x.shape, self.block
        require(
            height % tall == width % wide == 0, f"{tall}×{wide} does not divide {height}×{width}"
        )
        shape = channels * tall * wide, height // tall, width // wide
        return TensorType(shape, x.encoding, x.low, x.high)


class Resample(Record):
    """Weighted sums along one axis: ``out[i] = sum(weights[i, k] * in[starts[i] + k])``.

    One for each axis makes bilinear scaling, or an average pool with uneven windows.
    """

    op: Literal["resample"] = "resample"
    axis: Literal["y", "x"]
    starts: Int32Vector
    weights: Int8Matrix

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(len(self.starts) == len(self.weights), "its arrays differ in length")
        return self

    def result(self, x: TensorType) -> TensorType:
        channels, height, width = x.shape
        extent = height if self.axis == "y" else width
        last = int(self.starts.max()) + self.weights.shape[1]
        require(self.starts.min() >= 0 and last <= extent, "a window lies outside its input")
        count = len(self.starts)
        shape = (channels, count, width) if self.axis == "y" else (channels, height, count)
        weights = self.weights.astype(np.int64)
        ends = np.sort([weights * x.low, weights * x.high], axis=0).sum(axis=2)
        return sum_type(shape, 1, int(ends.min()), int(ends.max()))
