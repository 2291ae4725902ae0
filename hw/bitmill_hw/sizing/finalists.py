"""Planning the most promising shapes for real, and learning how far off their estimates are."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, geometric_mean
from typing import NamedTuple

from bitmill_hw.budget import OverBudget
from bitmill_hw.sizing.estimates import Estimate
from bitmill_hw.sizing.fitting import Fitted
from bitmill_hw.sizing.goals import Goal
from bitmill_hw.sizing.shapes import Shape

MOST_FITTINGS = 16
_MOST_INSTRUCTIONS = 7000
"""Planning time follows the length of programs, so long ones leave room for fewer finalists."""
_DOUBT, _DOUBT_ON_CHIP = 0.12, 0.04
"""How much better than its estimate a shape may turn out, unless its like has been planned."""
_MOST_REFUSALS = 6
"""After so many, with no success, the smallest shapes are tried."""
_FORGONE = 1.08
"""No design is chosen for its size if another is quicker by more than this."""


class Finalist(NamedTuple):
    estimate: Estimate
    fitted: Fitted
    cycles: list[float]

    @property
    def error(self) -> float:
        return geometric_mean(self.cycles) / geometric_mean(self.estimate.cycles)


class Finalists:
    def __init__(
        self, estimates: Sequence[Estimate], goal: Goal, fit: Callable[[Estimate], Fitted]
    ) -> None:
        self._goal, self._fit = goal, fit
        allowed = [x for x in estimates if goal.budget.overshoot(x.area) <= 1]
        # If nothing is thought to fit, the nearest misses are tried for real all the same.
        self._queue = allowed or sorted(estimates, key=lambda x: goal.budget.overshoot(x.area))[:3]
        self._found: list[Finalist] = []
        self._refusals: list[OverBudget] = []
        self._refused: set[Shape] = set()

    def try_another(self) -> bool:
        """Whether there was one worth trying."""
        if (estimate := self._next()) is None:
            return False
        self._queue.remove(estimate)
        try:
            fitted = self._fit(estimate)
        except OverBudget as refusal:
            self._learn_from(refusal, estimate)
        else:
            self._found.append(Finalist(estimate, fitted, self._goal.cycles_of(fitted)))
        return True

    def _learn_from(self, refusal: OverBudget, estimate: Estimate) -> None:
        self._refusals.append(refusal)
        if math.isfinite(refusal.overshoot):
            # The estimates are short of area by that much.
            most = estimate.area.luts / refusal.overshoot
            self._queue = [x for x in self._queue if x.area.luts <= most] or self._queue
        else:
            self._refused.add(estimate.shape.frame)

    def _next(self) -> Estimate | None:
        goal, good = self._goal, self._reaching()
        queue = [x for x in self._queue if x.shape.frame not in self._refused] or self._queue
        planned = sum(len(x.issued) for found in self._found for x in found.fitted.programs)
        if not queue or (good and planned > _MOST_INSTRUCTIONS):
            return None
        if not self._found and len(self._refusals) >= _MOST_REFUSALS:
            return min(self._queue, key=lambda x: (x.area.blocks, x.area.luts))
        hopes = list(zip(queue, self._hopes(queue), strict=True))
        estimate, cycles = min(hopes, key=lambda pair: goal.score(pair[1], pair[0].area))
        if not good or goal.score(cycles, estimate.area) < min(map(self._score, good)):
            return estimate
        estimate, cycles = min(hopes, key=lambda pair: math.prod(pair[1]))
        quicker = geometric_mean(cycles) * _FORGONE < geometric_mean(self.best().cycles)
        return estimate if goal.wants_speed and quicker else None

    def _hopes(self, queue: Sequence[Estimate]) -> list[list[float]]:
        """The cycles that each shape might take, going by the finalists that are like it."""
        alike = {x.estimate.shape.frame: x.error for x in reversed(self._found)}
        usual = {}
        for whole, doubt in (True, _DOUBT_ON_CHIP), (False, _DOUBT):
            errors = [x.error for x in self._found if x.estimate.whole == whole]
            # A rate that is asked for must be reached, so there hope is of no use.
            usual[whole] = fmean(errors or [1]) * (1 - doubt * (not self._goal.cycles))
        return [[alike.get(x.shape.frame, usual[x.whole]) * y for y in x.cycles] for x in queue]

    def _score(self, finalist: Finalist) -> float:
        return self._goal.score(finalist.cycles, finalist.fitted.area)

    def _reaching(self) -> list[Finalist]:
        return [x for x in self._found if self._goal.reached(x.cycles)]

    def best(self) -> Finalist:
        """The best that reaches the goal's rate, or else the quickest."""
        if not self._found:
            raise min(self._refusals, key=lambda refusal: refusal.overshoot)
        if not (good := self._reaching()):
            return min(self._found, key=lambda x: max(x.cycles))
        if self._goal.wants_speed:
            most = _FORGONE * min(geometric_mean(x.cycles) for x in good)
            good = [x for x in good if geometric_mean(x.cycles) <= most]
        return min(good, key=self._score)
