"""What the fold says that its integers stand for, noted for the proof to check."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bitmill.fold.float_steps import Column, Floats, column
from bitmill.fold.graph import Node
from bitmill.fold.value import Value

KNEE_ERROR = 1 / 256
"""The share of a tensor's range that one affine may err by, to save a second layer."""

_FLOAT_ERROR = 1e-4
_WIDE_STEPS = 4
"""A 16-bit result has 16-bit factors, so it errs by a few steps."""
_COARSEST_STEP = 1 / 16
"""Rounding to 8 bits explains no more than this share of a range, whatever step was chosen."""
_WORST_WEIGHT_ERROR = 4
_DEVIATIONS = 6


@dataclass(frozen=True, eq=False)
class Claim:
    """``integer * scale + bias`` is the source's value of `node`, give or take `slack`."""

    node: Node
    scale: Column
    bias: Column
    slack: Column
    bits: int | None
    """What the tensor was rounded to, if the source does not round it."""

    @classmethod
    def of(cls, value: Value, rounded: bool = False, codes: int = 0) -> Self:
        """Return the claim of a straight value, which may also be off by some whole `codes`."""
        assert value.straight is not None
        scale, bias = value.straight
        peak = value.observed.peaks.max()
        slack = _FLOAT_ERROR * peak + codes * np.abs(scale)
        if rounded and value.type.encoding.narrow:
            slack += 2 * KNEE_ERROR * peak + np.minimum(np.abs(scale), _COARSEST_STEP * peak)
        elif rounded:
            slack += 2 * KNEE_ERROR * peak + _WIDE_STEPS * np.abs(scale)
        return cls(
            value.node, scale, bias, slack, min(value.type.encoding.bits, 16) if rounded else None
        )


@dataclass(frozen=True, eq=False)
class WeightError:
    """How far rounding a convolution's weights can move its sums."""

    spread: Column
    """For each filter, the most that a sum moves for each unit of ``|window - mean|``."""
    mean: Column
    """For each input channel, the integer at which the sum's bias cancels the error."""

    @classmethod
    def of(cls, errors: Floats, mean: Column) -> Self:
        """The errors are like noise, apart from the part that all of a filter's have in common."""
        rows = errors.reshape(len(errors), -1).clip(-_WORST_WEIGHT_ERROR, _WORST_WEIGHT_ERROR)
        spread = _DEVIATIONS * np.sqrt(np.einsum("ij,ij->i", rows, rows)) + np.abs(rows.sum(axis=1))
        return cls(column(spread) / np.sqrt(rows.shape[1]), mean)


class Claims:
    """The claims about one model. The tables are keyed by the `id` of an op."""

    def __init__(self) -> None:
        self.results: dict[int, Claim] = {}
        self.operands: dict[int, Claim] = {}
        self.weights: dict[int, WeightError] = {}
        self.outputs: list[Claim] = []
        self._ops: list[object] = []  # Kept alive, so that no other op takes the id of one.

    def gives(
        self, value: Value, rounded: bool = False, edge: object = None, codes: int = 0
    ) -> Value:
        """Note what a value's last op gives or, if its layer has none, what the `edge` does."""
        op = value.layer.ops[-1] if value.layer.ops else edge
        if op is not None and (rounded or id(op) not in self.results) and value.straight:
            self._ops.append(op)
            self.results[id(op)] = Claim.of(value, rounded, codes)
        return value

    def reads(self, op: object, value: Value | None, error: WeightError | None = None) -> None:
        """Note what an op that mixes elements takes its operand to be."""
        self._ops.append(op)
        if value is not None:
            self.operands[id(op)] = Claim.of(value)
        if error is not None:
            self.weights[id(op)] = error
