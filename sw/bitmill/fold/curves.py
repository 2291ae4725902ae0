"""Choosing the 256 inputs of a curve's look-up table, and the values that its results stand for."""

import numpy as np

from bitmill.fold import staircase
from bitmill.fold.float_steps import Curve, Floats, Step
from bitmill.fold.graph import Observed
from bitmill.fold.value import Value
from bitmill.model import Encoding, signed, unsigned

GATE_REACH = 12
_UNEVEN, _LOPSIDED = 3, 12
_FLAT = 1 / 1024
"""Where a curve moves less than this share of its span, the table need not follow it."""


class Gate(Curve):
    """Rises from 0 to 1 within `GATE_REACH` of 0. Its table follows all of that rise."""


def first_curve(value: Value) -> int | None:
    return next((i for i, node in enumerate(value.pending) if isinstance(node.op, Curve)), None)


def table_of(value: Value) -> Floats | None:
    """Return what the steps make of each code, if they hold a curve and one table can
    do them all.
    """
    encoding, at = value.type.encoding, value.pool_at
    if first_curve(value) is None or not encoding.narrow:
        return None
    if at is not None and not value.direction(slice(at, None)).all():
        return None
    codes = np.arange(encoding.low, encoding.high + 1, encoding.step)
    table = staircase.evaluate(value.steps, np.tile(codes, (value.type.channels, 1)))
    return table[0] if alike(table) else None


def uneven(result: Observed) -> bool:
    """Return whether one scale for all of a curve's channels would cost accuracy."""
    return bool(result.peaks.max() > _UNEVEN * np.median(result.peaks)) or lopsided(result)


def lopsided(result: Observed | None) -> bool:
    """Return whether one scale would drown the channels that matter most."""
    if result is None:
        return False
    signal = np.linalg.norm(result.gain * result.peaks)
    return bool(result.peaks.max() * np.linalg.norm(result.gain) > _LOPSIDED * signal)


def alike(y: Floats) -> bool:
    """Return whether ``[channel, k]`` values are the same in every channel."""
    return bool((np.abs(y - y[0]) <= 1e-5 * np.abs(y).max()).all())


def operand_range(curve: Step, operand: Observed, result: Observed | None) -> tuple[float, float]:
    """Return the inputs that the table must tell apart: those seen and a margin, less any flat
    ends.
    """
    low, high = operand.low.min(), operand.high.max()
    if isinstance(curve, Gate):
        low, high, room = 0, 0, GATE_REACH
    else:
        # The result's range was chosen on held-out samples, and the operand takes the same margin.
        chosen = result.shared_reach.max() / (result.peaks.max() or 1) if result else 0
        room = (max(chosen, 1.05) - 1) * max(-low, high) or 1
    x = np.linspace(low - room, high + room, 512, dtype=np.float32)
    y = curve.apply(np.tile(x, (len(operand.low), 1)))[0]
    moved = [np.abs(y - end) > _FLAT * np.ptp(y) for end in (y[0], y[-1])]
    first, last = max(moved[0].argmax() - 1, 0), min(len(x) - moved[1][::-1].argmax(), len(x) - 1)
    return (float(x[first]), float(x[last])) if first < last else (float(x[0]), float(x[-1]))


def result_grid(
    low: float, high: float, zero_point: bool, is_signed: bool
) -> tuple[Encoding, float, float]:
    """Return an 8-bit encoding, a scale and a bias for values in a range.

    The value 0 is on the grid.
    """
    low, high = min(low, 0), max(high, 0)
    if is_signed or (low < 0 and not zero_point):
        return signed(8), (max(-low, high) or 1) / signed(8).high, 0
    scale = (high - low or 1) / (unsigned(8).high - (low < 0))
    return unsigned(8), scale, np.floor(low / scale) * scale
