"""Pools with tall windows. They go along the rows first, which then need not be on chip at once."""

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


def _repeats(across: SumPool) -> int:
    """Return how many equal parts of the upper half of a band's sum there must be, for
    each to fit.
    """
    return 1 << (ceil_div(math.prod(across.kernel) + 1, -_WEIGHT) - 1).bit_length()


def in_halves(step: Step, across: SumPool) -> tuple[list[Step], Tensor]:
    """Return steps for sums along rows that outgrow the 16 bits which a core reads, and their
    result.

    Row 2y has each sum's lower half, signed. Row 2y + 1 has what is left, over `_WEIGHT` and the
    repeats.
    """
    (rows,), (channels, height, width) = step.rows, step.sums.shape
    slope = (1 << _HALF) // _WEIGHT // _repeats(across)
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


def joining_halves(step: Step, across: SumPool) -> Step:
    """Return a step that sums down columns, made to read them from the result of `in_halves`."""
    (rows,), repeats = step.rows, _repeats(across)
    taps = tuple(2 * tap + half for tap in rows.taps for half in (0, *[1] * repeats))
    weights = (1, *[_WEIGHT] * repeats) * len(rows.taps)
    rows = rows._replace(origin=2 * rows.origin, stride=2 * rows.stride, taps=taps, weights=weights)
    return replace(step, rows=[rows], combine=Combine.WEIGH)
