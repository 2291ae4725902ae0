"""The integer ops. Each checks its operand and proves its result's range; golden computes them."""

import math
import operator
from collections.abc import Iterable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from bitmill.model.arrays import (
    BoolVector,
    Int8Matrix,
    Int16Vector,
    Int32Matrix,
    Int32Vector,
    Uint8Vector,
)
from bitmill.model.encoding import ACCUMULATOR, MAX_ELEMENTS, TERNARY, WIDE, Encoding, TensorType
from bitmill.model.weights import Weights
from bitmill.support.record import Record, require

MAX_EXTENT = 1 << 15
MAX_ACCUMULATOR = (1 << 30) - 1
"""Bounds sums, an affine's offset and its bias, so that adding any two stays within int32."""
MAX_PRE_SHIFT = 15
MAX_SHIFT = 24

Extent = Annotated[int, Field(ge=1, le=MAX_EXTENT)]
Margin = Annotated[int, Field(ge=0, le=MAX_EXTENT)]
Pair = tuple[Extent, Extent]
"""Along y, along x."""
Padding = tuple[Margin, Margin, Margin, Margin]
"""Top, left, bottom, right."""


def _positions(x: TensorType, span: Pair, stride: Pair, padding: Padding) -> Pair:
    height, width = (x.shape[1 + axis] + padding[axis] + padding[axis + 2] for axis in (0, 1))
    require(
        height >= span[0] and width >= span[1],
        f"a {span[0]}×{span[1]} window does not fit its {height}×{width} input",
    )
    require(x.channels * height * width <= MAX_ELEMENTS, "its padded input is past the size limit")
    return (height - span[0]) // stride[0] + 1, (width - span[1]) // stride[1] + 1


def sum_type(shape: tuple[int, int, int], terms: int, *extremes: int) -> TensorType:
    low, high = terms * min(0, *extremes), terms * max(0, *extremes)
    require(
        max(-low, high) <= MAX_ACCUMULATOR,
        f"a sum of {terms} terms could pass 2^30: use fewer bits or a smaller window",
    )
    return TensorType(shape, ACCUMULATOR, low, high)


def _saturated(shape: tuple[int, int, int], ends: Iterable[int], low: int, high: int) -> TensorType:
    require(WIDE.low <= low <= high <= WIDE.high, "its bounds do not fit 16 bits")
    return TensorType(shape, WIDE, *(min(max(end, low), high) for end in ends))


def _require_channels(x: TensorType, channels: int) -> None:
    require(x.channels == channels, f"it expects {channels} channels and is given {x.channels}")


class Conv(Record):
    """A convolution. A dense layer's kernel covers its whole input."""

    op: Literal["conv"] = "conv"
    weights: Weights
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = Field(default=1, ge=1)
    pad_value: int = Field(default=0, exclude_if=operator.not_)
    """0, or any value of the operand's encoding."""

    @property
    def kernel(self) -> Pair:
        return self.weights.shape[2:]

    @property
    def span(self) -> Pair:
        """The input rows and columns that one window covers."""
        height, width = ((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))
        return height, width

    def result(self, x: TensorType) -> TensorType:
        filters, channels = self.weights.shape[:2]
        require(x.encoding.narrow, f"a convolution takes at most 8 bits, not {x.encoding}")
        require(filters % self.groups == 0, f"{self.groups} groups do not divide {filters} filters")
        _require_channels(x, channels * self.groups)
        values = range(x.encoding.low, x.encoding.high + 1, x.encoding.step)
        require(
            not self.pad_value or self.pad_value in values,
            f"it pads with {self.pad_value}, which is not a {x.encoding} value",
        )
        weight = self.weights.encoding
        products = [
            a * w for a in (x.low, x.high, self.pad_value) for w in (weight.low, weight.high)
        ]
        positions = _positions(x, self.span, self.stride, self.padding)
        return sum_type((filters, *positions), self.weights.terms, *products)


class SumPool(Record):
    """An average pool without its divisor, which joins the next scale. Padding is the value 0."""

    op: Literal["sum_pool"] = "sum_pool"
    kernel: Pair
    stride: Pair
    padding: Padding = (0, 0, 0, 0)

    def result(self, x: TensorType) -> TensorType:
        positions = _positions(x, self.kernel, self.stride, self.padding)
        return sum_type((x.channels, *positions), math.prod(self.kernel), x.low, x.high)


class Multiply(Record):
    """``clip((x * other + half) >> shift, low, high)``, a wide value. Halves round up."""

    op: Literal["multiply"] = "multiply"
    other: str
    """An earlier layer of the same shape, or with one value for each channel."""
    shift: int = Field(default=0, ge=0, le=MAX_SHIFT)
    low: int = WIDE.low
    high: int = WIDE.high

    @property
    def half(self) -> int:
        return (1 << self.shift) >> 1

    def result(self, x: TensorType, other: TensorType) -> TensorType:
        require(
            other.shape in (x.shape, (x.channels, 1, 1)),
            f"it multiplies shapes {x.shape} and {other.shape}",
        )
        products = [a * b for a in (x.low, x.high) for b in (other.low, other.high)]
        ends = [(end + self.half) >> self.shift for end in (min(products), max(products))]
        return _saturated(x.shape, ends, self.low, self.high)


class Affine(Record):
    """A per-channel line in fixed point, with a slope for each sign::

        t = clip((x + offset) >> pre_shift, -32768, 32767)
        y = clip((t * (negative if t < 0 else positive) + bias + half) >> shift, low, high)

    ``>>`` rounds down, and ``half`` is ``(1 << shift) >> 1``. No step leaves int32.
    """

    offset: Int32Vector
    pre_shift: Uint8Vector
    positive: Int16Vector
    negative: Int16Vector
    bias: Int32Vector
    shift: int = Field(ge=0, le=MAX_SHIFT)
    encoding: Encoding
    low: int
    high: int

    @model_validator(mode="after")
    def _check(self) -> Self:
        vectors = (self.offset, self.pre_shift, self.positive, self.negative, self.bias)
        require(len({len(vector) for vector in vectors}) == 1, "its vectors differ in length")
        require(self.pre_shift.max() <= MAX_PRE_SHIFT, f"a pre-shift is above {MAX_PRE_SHIFT}")
        for name, vector, extra in ("an offset", self.offset, 0), ("a bias", self.bias, self.half):
            largest = max(-int(vector.min()), int(vector.max()) + extra)
            require(largest <= MAX_ACCUMULATOR, f"{name} reaches 2^30")
        require(
            self.encoding.step == 1 and self.encoding != ACCUMULATOR,
            f"an affine cannot give {self.encoding} values",
        )
        return self

    @property
    def half(self) -> int:
        return (1 << self.shift) >> 1

    def result(self, x: TensorType) -> TensorType:
        _require_channels(x, len(self.bias))
        return TensorType(x.shape, self.encoding, self.low, self.high)


class Add(Record):
    """``clip(x + other, low, high)``, a wide value. ``low = 0`` is a ReLU after the sum."""

    other: str
    """An earlier layer of the same shape, whose integers are on the same scale."""
    low: int = WIDE.low
    high: int = WIDE.high

    def result(self, x: TensorType, other: TensorType) -> TensorType:
        require(x.encoding != ACCUMULATOR, "a sum needs an affine before it is added")
        require(x.shape == other.shape, f"it adds shapes {x.shape} and {other.shape}")
        return _saturated(x.shape, (x.low + other.low, x.high + other.high), self.low, self.high)


class Threshold(Record):
    """A per-channel staircase: ``code = base + sum(steps[k] for k where x >= levels[k])``.

    Steps are +1, -1 or 0 (unused), so it may rise, fall, or do both in turn.
    """

    op: Literal["threshold"] = "threshold"
    encoding: Encoding
    base: Uint8Vector
    levels: Int32Matrix
    """``[channel, k]``, ascending in k."""
    steps: Int8Matrix

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.encoding.narrow, "thresholds give at most 8 bits")
        require(
            self.levels.shape == self.steps.shape and len(self.levels) == len(self.base),
            "its arrays differ in shape",
        )
        require((self.levels[:, 1:] >= self.levels[:, :-1]).all(), "its levels must ascend")
        require(np.isin(self.steps, (-1, 0, 1)).all(), "its steps must be -1, 0 or +1")
        codes = np.cumsum(np.column_stack([self.base, self.steps]), axis=1)
        require(
            codes.min() >= 0 and codes.max() < self.encoding.count,
            f"it steps outside the {self.encoding} encoding",
        )
        return self

    def result(self, x: TensorType) -> TensorType:
        _require_channels(x, len(self.base))
        return TensorType.spanning(x.shape, self.encoding)


class Ternarize(Record):
    """TBN's input-dependent quantizer: +1 above Δ, -1 below -Δ, else 0.

    ``Δ = (sum(|x|) * multiplier) >> shift``, summed over one sample's whole tensor.
    """

    op: Literal["ternarize"] = "ternarize"
    multiplier: int = Field(ge=0, le=WIDE.high)
    shift: int = Field(ge=0, le=62)

    def result(self, x: TensorType) -> TensorType:
        return TensorType.spanning(x.shape, TERNARY)


class Lookup(Record):
    """Any function of a narrow value, the same in every channel: ``table[code]``."""

    op: Literal["lookup"] = "lookup"
    table: Int16Vector
    """The result for each code of the operand's encoding."""
    encoding: Encoding

    def result(self, x: TensorType) -> TensorType:
        require(x.encoding.narrow, f"a look-up table takes at most 8 bits, not {x.encoding}")
        require(len(self.table) == x.encoding.count, f"its table does not cover {x.encoding}")
        require(self.encoding != ACCUMULATOR, "a look-up table gives at most 16 bits")
        result = TensorType.spanning(x.shape, self.encoding)
        values = range(result.low, result.high + 1, self.encoding.step)
        require(
            all(value in values for value in self.table.tolist()),
            f"its table leaves the {self.encoding} encoding",
        )
        return result


class MaxPool(Record):
    """The largest value of each window. Padding takes no part."""

    kernel: Pair
    stride: Pair
    padding: Padding = (0, 0, 0, 0)
    minimum: BoolVector | None = None
    """Channels that take the smallest: a falling step was moved from after the pool to before."""

    def result(self, x: TensorType) -> TensorType:
        require(x.encoding != ACCUMULATOR, "a sum needs an affine or thresholds before a max pool")
        require(
            all(margin < self.kernel[side % 2] for side, margin in enumerate(self.padding)),
            "a max pool's padding must be smaller than its window",
        )
        if self.minimum is not None:
            _require_channels(x, len(self.minimum))
        positions = _positions(x, self.kernel, self.stride, self.padding)
        return TensorType((x.channels, *positions), x.encoding, x.low, x.high)
