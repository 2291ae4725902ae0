"""Pools with tall windows, as two smaller ones whose rows need not all be on chip at once."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from bitmill.model import WIDE, Affine, MaxPool, SumPool, TensorType
from bitmill_hw.compiler.steps import Step, Tensor
from bitmill_hw.fabric import ceil_div
from bitmill_hw.units.core import Combine

Pool = TypeVar("Pool", SumPool, MaxPool)

_TALLEST_WINDOW = 8
_SMALL_MAP = 1 << 14
"""In elements."""
_HALF = 16
_WEIGHT = -128
"""The largest factor that the vector unit can apply."""


def is_tall(op: SumPool | MaxPool) -> bool:
    return op.kernel[0] > _TALLEST_WINDOW and op.kernel[1] > 1


def split(op: Pool, source: TensorType) -> tuple[Pool, Pool]:
    """Return a pool along bands of rows, and one down the columns, that together make `op`."""
    top, left, bottom, right = op.padding
    (height, width), band = op.kernel, 1
    if height == source.shape[1] and not top + bottom:
        # A band, and both halves of every band's sum, are on chip at once. This makes them least.
        band = max(1, round(math.sqrt(2 * height / width)))
    across = {
        "kernel": (band, width),
        "stride": (band, op.stride[1]),
        "padding": (0, left, -height % band, right),
    }
    down = {
        "kernel": (ceil_div(height, band), 1),
        "stride": (op.stride[0], 1),
        "padding": (top, 0, bottom, 0),
    }
    return op.model_copy(update=across), op.model_copy(update=down)


def is_small_and_global(op: SumPool, source: TensorType) -> bool:
    """Return whether the window is a whole map that is cheap to hold on chip."""
    whole = op.kernel == source.shape[1:] and not any(op.padding)
    small = op.kernel[0] <= 2 * _TALLEST_WINDOW and op.kernel[1] <= 4 * _TALLEST_WINDOW
    return whole and small and is_tall(op) and source.size <= _SMALL_MAP


def columns_first(op: SumPool) -> tuple[SumPool, SumPool]:
    """Split a global pool so that the design's rows share the work: each sums its own columns."""
    height, width = op.kernel
    return SumPool(kernel=(height, 1), stride=(1, 1)), SumPool(kernel=(1, width), stride=(1, 1))


def _repeats(first: SumPool) -> int:
    """Return how many equal parts of the upper half of a band's sum there must be, for
    each to fit.
    """
    return 1 << (ceil_div(math.prod(first.kernel) + 1, -_WEIGHT) - 1).bit_length()


def in_halves(step: Step, first: SumPool) -> tuple[list[Step], Tensor]:
    """Return steps for partial sums that outgrow the 16 bits which a core reads, and their
    result.

    Row 2y has each sum's lower half, signed. Row 2y + 1 has what is left, over `_WEIGHT` and the
    repeats.
    """
    (rows,), (channels, height, width) = step.rows, step.sums.shape
    slope = (1 << _HALF) // _WEIGHT // _repeats(first)
    offset, shift, slopes, bias = (np.full(channels, x) for x in (-WIDE.low, _HALF, slope, 0))
    upper = Affine.model_construct(
        offset=offset, pre_shift=shift, positive=slopes, negative=slopes, bias=bias, shift=0,
        encoding=WIDE, low=WIDE.low, high=WIDE.high,
    )  # fmt: skip
    steps = [
        replace(step, rows=[rows._replace(step=2)]),
        replace(step, rows=[rows._replace(first=1, step=2)], affine=upper),
    ]
    return steps, Tensor(step.layer, TensorType.spanning((channels, 2 * height, width), WIDE))


def joining_halves(step: Step, first: SumPool) -> Step:
    """Return a step that adds partial sums up, made to read them from the result of `in_halves`."""
    (rows,), repeats = step.rows, _repeats(first)
    taps = tuple(2 * tap + half for tap in rows.taps for half in (0, *[1] * repeats))
    weights = (1, *[_WEIGHT] * repeats) * len(rows.taps)
    rows = rows._replace(origin=2 * rows.origin, stride=2 * rows.stride, taps=taps, weights=weights)
    return replace(step, rows=[rows], combine=Combine.WEIGH)
