"""Cheaper ops for a source's quantizer of 7 or 8 bits, whose exact thresholds would be slow."""

import numpy as np

from bitmill.fold import staircase
from bitmill.fold.float_steps import Clip, Linear, Quantizer, Step, column
from bitmill.fold.line import Line
from bitmill.fold.value import Value
from bitmill.model import Affine, Encoding, Lookup

_FEWEST_CODES = 128
_WORST_ERROR = 0.25
"""Of a code's width: how far from its place the affine may put the edge between two codes."""


def instead_of_thresholds(
    value: Value, op: Quantizer, encoding: Encoding
) -> Lookup | Affine | None:
    """Return an exact table, or else an affine that differs only next to the edges
    between codes.
    """
    if encoding.count < _FEWEST_CODES or encoding.step != 1:
        return None
    given, channels = value.type.encoding, value.type.channels
    if given.narrow:
        codes = np.tile(np.arange(given.low, given.high + 1, given.step), (channels, 1))
        table = staircase.evaluate([*value.steps, op], codes).clip(encoding.low, encoding.high)
        if (table == table[0]).all():
            return Lookup(table=table[0], encoding=encoding)
    steps = _as_line(op, encoding, channels)
    line = steps and Line.through([*value.steps, *steps], channels, *value.bounds)
    affine = line and line.affine(column(1), encoding, *value.bounds, _WORST_ERROR / 2)
    if not (line and affine):
        return None
    exact = np.stack([line.right, line.left])[:, :, 0] * 2.0**affine.pre_shift
    slopes = np.stack([affine.positive, affine.negative]) / 2**affine.shift
    # A channel that never leaves one code has no slope in the affine.
    # One that training left nearly flat has a coarse slope, but crosses few codes with it.
    reach = 2 * np.abs(exact) * (value.bounds[1] - value.bounds[0]) / 2.0**affine.pre_shift
    crossed = np.minimum(encoding.count, reach) * slopes.any(0)
    errors = np.abs(slopes / np.where(exact, exact, np.inf) - 1) * crossed
    errors = errors * (exact != 0) / 2 + np.abs(slopes) / 2 * (affine.pre_shift > 0)
    return affine if errors.max() <= _WORST_ERROR else None


def _as_line(op: Quantizer, encoding: Encoding, channels: int) -> list[Step] | None:
    """Return the steps that give a quantizer's integers once they are rounded, if its codes are
    even.
    """
    ends = staircase.evaluate([op], np.tile([-(2.0**40), 2.0**40], (channels, 1)))
    low, high = ends[0].clip(encoding.low, encoding.high)
    if (ends != ends[0]).any() or high - low < 2:
        return None
    first, last = staircase.first_floats(op.apply, np.array([low + 1, high]), channels).T
    width = (column(last) - column(first)) / (high - low - 1)
    if not (np.isfinite(width).all() and width.all()):
        return None
    origin, codes = column(first) - (low + 0.5) * width, np.arange(low, high + 1)
    sides = (staircase.evaluate([op], origin + (codes + side) * width) for side in (-0.45, 0.45))
    if not all((side == codes).all() for side in sides):
        return None
    return [Linear.of(1 / width, -origin / width), Clip.of(low, high)]
