"""Finding the evenly spaced values behind floats that a quantizer gave."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bitmill.fold.float_steps import Column, Floats, Quantizer, column
from bitmill.fold.graph import Convolution
from bitmill.fold.staircase import Integers, narrowest
from bitmill.model import Encoding, odd

_MOST_DIVISIONS = 255
_WEIGHT_ERRORS = 4e-6, 2e-4
"""What float32 leaves, of a filter's largest weight; and what ``w + (q - w)`` does, of a step."""
_GLIMPSE = 24


def divisions(rows: NDArray[np.floating], error: float, slack: float = 0) -> Integers | None:
    """Return, for each row of numbers from -1 to 1, the least m up to 255 that makes them all
    whole.

    Each number may be off by `error`, and each product by `slack` besides.
    """

    def whole(numbers: NDArray[np.floating], m: Integers | int) -> NDArray[np.bool_]:
        return (np.abs(numbers * m - np.rint(numbers * m)) <= error * m + slack).all(axis=-1)

    glimpse = rows[:, :: max(1, rows.shape[1] // _GLIMPSE)].astype(np.float64)
    candidates = np.arange(1, _MOST_DIVISIONS + 1)
    if not whole(glimpse[:4, None], candidates[:, None]).any(axis=1).all():
        return None
    found, left = np.zeros(len(rows), np.int64), np.arange(len(rows))
    for m in candidates.tolist():
        likely = left[whole(glimpse[left], m)]
        found[likely[whole(rows[likely], m)]] = m
        if not len(left := np.flatnonzero(found == 0)):
            return found
    return None


def convolution(weights: Floats, declared: Encoding | None = None) -> Convolution:
    """Return the op for some weights: with integers, if each filter's are whole multiples of one
    number.

    They take the `declared` encoding if they fit it, and otherwise the narrowest.
    """
    rows = weights.reshape(len(weights), -1)
    peaks = np.maximum(rows.max(axis=1, keepdims=True), -rows.min(axis=1, keepdims=True))
    live = peaks.ravel() > 0
    first = np.flatnonzero(live)[:4]
    if not np.isfinite(peaks).all() or not (live.any() or declared):
        return Convolution(weights)
    if live.any() and divisions(rows[first] / peaks[first], *_WEIGHT_ERRORS) is None:
        return Convolution(weights)
    # A pruned filter is all ones times 0, which every encoding but signed1 can hold.
    shares = np.divide(rows, peaks, out=np.ones_like(rows), where=peaks > 0)
    if (counts := divisions(shares, *_WEIGHT_ERRORS)) is None:
        return Convolution(weights)
    integers = np.rint(shares * counts[:, None].astype(np.float32))
    low, high = int(integers.min()), int(integers.max())
    all_odd = bool((integers.astype(np.int16) & 1).all())
    choices = [declared, narrowest(low, high), odd(max(-low, high).bit_length())]
    fitting = [
        e for e in choices if e and e.low <= low and high <= e.high and (e.step == 1 or all_odd)
    ]
    if not fitting:
        return Convolution(weights)
    encoding = min(fitting, key=lambda e: (e != declared, e.bits))
    return Convolution(integers.reshape(weights.shape), encoding, column(peaks) / column(counts))


def quantizer(
    apply: Callable[[Floats], Floats], least: Column, step: Column, count: int
) -> Quantizer:
    """Return the step for a rising function that gives ``least + step * code``, for `count` codes.

    Where it costs no bit, the integer 0 stands for the value 0, as padding needs.
    """
    zero, plain = -least / step, narrowest(0, count - 1)
    assert plain is not None
    centred = narrowest(-np.rint(zero.max()), count - 1 - np.rint(zero.min()))
    if centred and np.allclose(zero, np.rint(zero), rtol=0, atol=1e-3):
        encoding, scale, first, bias = centred, step, -np.rint(zero), 0 * zero
    elif count == plain.count and np.allclose(2 * zero, count - 1, rtol=0, atol=1e-3):
        encoding, scale, first, bias = odd(plain.bits), step / 2, column(1 - count), 0 * zero
    else:
        encoding, scale, first, bias = plain, step, column(0), least

    def integers(x: Floats) -> Floats:
        # A value halfway between two codes, as torch.sign gives at 0, takes the upper one.
        codes = np.floor((apply(x) - least) / step + 0.51).clip(0, count - 1)
        return (first + encoding.step * codes).astype(np.float32)

    return Quantizer(integers, encoding, scale, bias)
