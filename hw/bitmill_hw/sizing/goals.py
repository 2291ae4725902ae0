"""Weighing speed against area."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from bitmill_hw.budget import Budget
from bitmill_hw.fabric import Area
from bitmill_hw.sizing.trimming import Fitted

_AREA_WEIGHT = 0.2
"""A design must be 15% faster to be worth twice the LUTs."""
_UNLIMITED_AREA_WEIGHT = 1.0
"""Where nothing limits the LUTs, the units beside a given array must earn theirs in proportion."""
_PENALTY = 5
_STRICTNESS = 50
"""Once a search has found nothing that fits, the next cares for little else."""


def bulk(used: Area) -> int:
    """Return one figure for an area, in LUTs."""
    return used.luts + 10 * used.multipliers + 10 * used.blocks


@dataclass(frozen=True)
class Goal:
    budget: Budget
    latency: bool
    cycles: float | None

    def score(self, cycles: Sequence[float], used: Area, strict: bool = False) -> float:
        """Score a shape; lower is better.

        A shape over the budget scores badly, but may lead to a good one.
        """
        excess = math.log(max(1, self.budget.overshoot(used)))
        over, unfit = _PENALTY * excess, _STRICTNESS * excess * strict
        size = math.log(bulk(used))
        if self.cycles:
            # The budget is the harder limit of the two.
            return size + 5 * over + _PENALTY * math.log(max(1, max(cycles) / self.cycles)) + unfit
        weight = _AREA_WEIGHT if self.budget.luts else _UNLIMITED_AREA_WEIGHT
        return math.log(geometric_mean(cycles)) + weight * size + over + unfit

    def cycles_of(self, fitted: Fitted) -> list[float]:
        return [x.cycles() if self.latency else x.frame_cycles for x in fitted.programs]

    def reached(self, cycles: Sequence[float]) -> bool:
        return self.cycles is None or max(cycles) <= self.cycles

    @property
    def wants_speed(self) -> bool:
        """Whether to use the budget wherever that is clearly quicker."""
        return self.cycles is None and self.budget.luts is not None
