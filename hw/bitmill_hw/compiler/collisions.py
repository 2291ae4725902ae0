"""What two engines cost each other at the finisher, which they share."""

from functools import lru_cache
from typing import NamedTuple

_TILES = 200
"""Enough for the collisions to settle into their pattern."""


class Pace(NamedTuple):
    """The cycles that an engine takes for a tile when it is alone, and those of its slots."""

    period: int
    slots: int


@lru_cache(maxsize=1 << 14)
def speeds(first: Pace, second: Pace) -> tuple[float, float]:
    """Return the share of its own speed that each keeps. `second` is served before `first`."""
    paces, starts = (first, second), (0, second.period // 2)
    ended, counts, free = list(starts), [0, 0], 0
    while sum(counts) < _TILES or not counts[1]:
        turn = int(ended[1] <= max(free, ended[0]))
        free = max(free, ended[turn]) + paces[turn].slots
        ended[turn] = max(ended[turn] + paces[turn].period, free)
        counts[turn] += 1
    ours, theirs = (counts[k] * paces[k].period / (max(free, ended[k]) - starts[k]) for k in (0, 1))
    return ours, theirs
