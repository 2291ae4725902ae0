"""Choosing the 256 inputs of a curve's look-up table, and the values that its results stand for."""

import numpy as np

from bitmill.fold.graph import Observed
from bitmill.fold.steps import Floats, Step
from bitmill.model import Encoding, signed, unsigned

OPERAND = unsigned(8)

_FLAT = 1 / 1024
"""Where a curve moves less than this share of its span, the table need not follow it."""


def alike(y: Floats) -> bool:
    """Whether ``[channel, k]`` values are the same in every channel."""
    return bool((np.abs(y - y[0]) <= 1e-5 * np.abs(y).max()).all())


def operand_range(curve: Step, operand: Observed, result: Observed) -> tuple[float, float]:
    """The inputs that the table must tell apart: those seen and a margin, less any flat ends."""
    # The result's range was chosen on held-out samples, and the operand takes the same margin.
    margin = max(result.shared_reach.max() / (result.peaks.max() or 1), 1.05) - 1
    low, high = operand.low.min(), operand.high.max()
    room = margin * max(-low, high) or 1
    x = np.linspace(low - room, high + room, 512, dtype=np.float32)
    y = curve.apply(np.tile(x, (len(operand.low), 1)))[0]
    moved = [np.abs(y - end) > _FLAT * np.ptp(y) for end in (y[0], y[-1])]
    first, last = max(moved[0].argmax() - 1, 0), min(len(x) - moved[1][::-1].argmax(), len(x) - 1)
    return (float(x[first]), float(x[last])) if first < last else (float(x[0]), float(x[-1]))


def result_grid(
    low: float, high: float, zero_point: bool, is_signed: bool
) -> tuple[Encoding, float, float]:
    """An 8-bit encoding, a scale and a bias for values in a range. The value 0 is on the grid."""
    low, high = min(low, 0), max(high, 0)
    if is_signed or (low < 0 and not zero_point):
        return signed(8), (max(-low, high) or 1) / signed(8).high, 0
    scale = (high - low or 1) / (OPERAND.high - (low < 0))
    return unsigned(8), scale, np.floor(low / scale) * scale
