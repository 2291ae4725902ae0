"""Finding thresholds by bisection, on the source's own float32 steps rather than by algebra."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bitmill.fold.float_steps import Column, Floats, Step
from bitmill.model import TERNARY, Encoding, Threshold, signed, unsigned

Integers = NDArray[np.int64]

_LARGEST_INPUT = int(np.float32(2**60).view(np.int32))


def narrowest(low: float, high: float) -> Encoding | None:
    """Return the cheapest encoding that holds every integer from `low` to `high`, if 8 bits do."""
    encodings = [kind(bits) for bits in range(1, 9) for kind in (unsigned, signed)]
    encodings[1] = TERNARY
    return next((e for e in encodings if e.low <= low and high <= e.high), None)


def evaluate(steps: Sequence[Step], x: NDArray[np.number]) -> Floats:
    """Return what `steps` make of ``[channel, k]`` values."""
    y: Floats = x.astype(np.float32)
    with np.errstate(over="ignore", under="ignore"):
        for step in steps:
            y = step.apply(y)
    return y


def monotone_pieces(steps: Sequence[Step], channels: int, low: int, high: int) -> Integers:
    """Return ``[channel, k]``: ascending integers from `low` to `high`, between which nothing
    turns.
    """
    edges = np.tile(np.array([low, high], np.int64), (channels, 1))
    for count, step in enumerate(steps):
        if not step.direction.all():

            def side(x: Integers, count: int = count, turn: Column | float = step.turn) -> Integers:
                return (evaluate(steps[:count], x) >= turn).astype(np.int64)

            start, end = edges[:, :-1], edges[:, 1:]
            first = side(start)
            turns = _first(lambda x, first=first, side=side: side(x) != first, start, end)  # type: ignore[misc]
            turns = turns.clip(low + 1, max(high, low + 1))
            edges = np.sort(np.hstack([edges, turns - 1, turns]).clip(low, high), axis=1)
    return edges


def extremes(steps: Sequence[Step], channels: int, low: int, high: int) -> tuple[Floats, Floats]:
    """Return each channel's least and greatest result, over the integers from `low` to `high`."""
    values = evaluate(steps, monotone_pieces(steps, channels, low, high))
    return values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)


def thresholds(
    steps: Sequence[Step], encoding: Encoding, channels: int, low: int, high: int
) -> Threshold:
    """Return the op that equals `steps`, which end in a quantizer, on every integer in a range."""

    def code(x: Integers) -> Integers:
        return (evaluate(steps, x).astype(np.int64) - encoding.low) // encoding.step

    edges = monotone_pieces(steps, channels, low, high)
    codes = code(edges)
    levels, signs = [], []
    for (start, first), (end, last) in pairwise(zip(edges.T, codes.T, strict=True)):
        sign, climb = np.sign(last - first)[:, None], np.abs(last - first)[:, None]
        rungs = np.arange(1, max(1, climb.max()) + 1)

        def reached(x: Integers, first=first, sign=sign, rungs=rungs) -> NDArray[np.bool_]:  # type: ignore[no-untyped-def]
            return sign * (code(x) - first[:, None]) >= rungs

        levels.append(_first(reached, start[:, None] + 0 * rungs, end[:, None] + 0 * rungs))
        signs.append(sign * (rungs <= climb))
    level, step = np.hstack(levels), np.hstack(signs)
    used = np.argsort(step == 0, axis=1, kind="stable")[:, : max(1, (step != 0).sum(axis=1).max())]
    level, step = (np.take_along_axis(table, used, axis=1) for table in (level, step))
    spare = ((0, 0), (0, max(0, encoding.count - 1 - step.shape[1])))
    step = np.pad(step, spare)
    level = np.where(step == 0, high, np.pad(level, spare))
    return Threshold(encoding=encoding, base=codes[:, 0], levels=level, steps=step)


def float_levels(function: Callable[[Floats], Floats], encoding: Encoding, channels: int) -> Floats:
    """Return ``[channel, k]``: the least float32 at which a rising function reaches each next
    value.
    """
    targets = encoding.low + encoding.step * np.arange(1, encoding.count)
    return first_floats(function, targets, channels)


def first_floats(function: Callable[[Floats], Floats], targets: Integers, channels: int) -> Floats:
    """Return ``[channel, k]``: the least float32 at which a rising function reaches each target."""
    end = np.full((channels, len(targets)), _LARGEST_INPUT, np.int64)
    found = _first(lambda rank: function(_float(rank)) >= targets, -end, end)
    return np.where(np.abs(found) == end, np.copysign(np.inf, found), _float(found)).astype("f4")


def _float(rank: Integers) -> Floats:
    """Numbers the float32 values in order, with 0 at 0."""
    return np.copysign(np.abs(rank).astype(np.int32).view(np.float32), rank, dtype=np.float32)


def _first(
    reached: Callable[[Integers], NDArray[np.bool_]], start: Integers, end: Integers
) -> Integers:
    """Return the first integer from `start` at which a monotone test holds, or `end` if none
    before.
    """
    while (start < end).any():
        middle = (start + end) >> 1
        holds = reached(middle) | (start >= end)
        start, end = np.where(holds, start, middle + 1), np.where(holds, middle, end)
    return start
