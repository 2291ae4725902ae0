"""Describing an axis of a result as a few evenly spaced runs."""

from collections.abc import Sequence

from bitmill_hw.compiler.steps import Run

_LONGEST_PERIOD = 16


def whole(extent: int) -> list[Run]:
    """Return the axis along which each result reads the element in its own place."""
    return [Run(0, 1, extent, 0, 1)]


def windows(count: int, kernel: int, stride: int, margin: int, dilation: int = 1) -> Run:
    taps = tuple(range(0, kernel * dilation, dilation))
    return Run(0, 1, count, -margin, stride if count > 1 else 1, taps)


def pooled(run: Run, count: int, kernel: int, stride: int) -> Run:
    """Results that each take the largest of some of a run's."""
    pool = tuple(run.stride * k for k in range(kernel))
    return run._replace(count=count, stride=run.stride * stride if count > 1 else 1, pool=pool)


def runs(
    starts: Sequence[int], weights: Sequence[tuple[int, ...]] | None = None, first: int = 0
) -> list[Run]:
    """Return runs for results that read from `starts` on.

    Results with a negative start are left out.
    """

    def alike(a: int, b: int, stride: int) -> bool:
        same = weights is None or weights[a] == weights[b]
        return same and starts[a] >= 0 and starts[b] == starts[a] + stride

    found, here = [], 0
    while here < len(starts):
        if starts[here] < 0:
            here += 1
            continue
        period, stride, length = 1, 1, 1
        for trial in range(1, min(_LONGEST_PERIOD + 1, len(starts) - here)):
            apart, end = starts[here + trial] - starts[here], here + trial
            if min(starts[here:end]) < 0 or apart < 0:
                continue
            while end < len(starts) and alike(end - trial, end, apart):
                end += 1
            if (end - here) * period > length * trial:
                period, stride, length = trial, apart, end - here
        for place in range(here, here + period):
            count, factors = len(range(place, here + length, period)), weights and weights[place]
            taps = tuple(range(len(factors))) if factors else (0,)
            spacing = (period, stride) if count > 1 else (1, 1)
            found.append(
                Run(
                    first + place,
                    spacing[0],
                    count,
                    starts[place],
                    spacing[1],
                    taps,
                    factors or None,
                )
            )
        here += length
    return found
