"""Planning the most promising shapes for real, and learning how far off their estimates are."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from statistics import fmean, geometric_mean
from typing import NamedTuple

from bitmill_hw.budget import OverBudget
from bitmill_hw.fabric import Area
from bitmill_hw.sizing.estimates import Estimate
from bitmill_hw.sizing.goals import Goal, bulk
from bitmill_hw.sizing.shapes import Shape
from bitmill_hw.sizing.trimming import Fitted

MOST_FITTINGS = 16
_MOST_INSTRUCTIONS = 9000
"""Planning time follows the length of programs, so long ones leave room for fewer finalists."""
_DOUBT, _DOUBT_ON_CHIP = 0.12, 0.04
"""How much better than its estimate a shape may turn out, unless its like has been planned."""
_DOUBT_OF_ERROR = 0.75
"""The share of the other kinds' error that a new kind of shape may be without."""
_MOST_ERROR = 1.15
"""A shape that is short of memory, and slower still, has just missed some memory's limit."""
_NEARLY = 1.01
"""A whole design is often a little smaller than its estimate."""
_USUAL_SHORTFALL = 1.02
"""A shape that is further over the budget has had to keep a memory of its own in LUTs."""
_SUSPICION = 1.03
"""How much slower a shape is taken to be for each like it that has been refused."""
_EXCUSED = 1
"""With each further refusal of one kind of shape, the suspicion of its others grows faster."""
_MOST_REFUSALS = 12
"""After so many, with no success, the smallest shapes are tried."""
_MISLEADING_REFUSALS = 8
_WORTH_A_TRY = 1.04
_FORGONE = 1.05
"""Of the designs that are within this of the quickest, the one that does most for its area wins."""


class Finalist(NamedTuple):
    estimate: Estimate
    fitted: Fitted
    cycles: list[float]

    @property
    def error(self) -> float:
        """The error of its estimate, as far as that says anything of other shapes."""
        error = geometric_mean(self.cycles) / geometric_mean(self.estimate.cycles)
        return error if self.estimate.whole else min(_MOST_ERROR, error)


def _foretells(planned: Shape, other: Shape) -> bool:
    """Return whether `other` will miss its estimate as `planned` did.

    More groups only cost memory. A much larger byte array has less of its work to hide.
    """
    ours, theirs = ((x.slot, x.columns, x.groups * x.group_lanes) for x in (planned, other))
    doubled = other.byte_columns * other.byte_lanes >= 2 * planned.byte_columns * planned.byte_lanes
    return ours == theirs and planned.groups <= other.groups and not doubled


def _spills_like(planned: Shape, other: Shape) -> bool:
    """Compare the slot and the weight word, whose sizes decide what leaves the chip."""
    return planned.slot == other.slot and 0.5 < planned.weight_word / other.weight_word < 2


class Finalists:
    def __init__(self, goal: Goal, fit: Callable[[Estimate], Fitted]) -> None:
        self._goal, self._fit = goal, fit
        self._queue: list[Estimate] = []
        self.found: list[Finalist] = []
        self._refusals: list[OverBudget] = []
        self._refused: Counter[Hashable] = Counter()
        self._failures = 0
        self._tried: set[Shape] = set()

    def consider(self, estimates: Sequence[Estimate]) -> None:
        """Take the shapes that are tried next from these."""
        budget, estimates = self._goal.budget, [x for x in estimates if x.shape not in self._tried]
        allowed = [
            x
            for x in estimates
            if budget.overshoot(replace(x.area, luts=round(x.area.luts / _NEARLY))) <= 1
        ]
        # If nothing is thought to fit, the nearest misses are tried for real all the same.
        self._queue = allowed or sorted(estimates, key=lambda x: budget.overshoot(x.area))[:3]
        self._failures = 0

    @property
    def misled(self) -> bool:
        """Whether so many of the shapes were refused that their estimates must be short of room."""
        return self._failures >= _MISLEADING_REFUSALS

    def try_another(self) -> bool:
        """Plan one more shape, and return whether there was one worth trying."""
        if (estimate := self._next()) is None:
            return False
        self._plan(estimate)
        return True

    def _plan(self, estimate: Estimate) -> bool:
        """Return whether the shape fits."""
        self._queue.remove(estimate)
        self._tried.add(estimate.shape)
        try:
            fitted = self._fit(estimate)
        except OverBudget as refusal:
            self._learn_from(refusal, estimate)
            return False
        self.found.append(Finalist(estimate, fitted, self._goal.cycles_of(fitted)))
        return True

    def _learn_from(self, refusal: OverBudget, estimate: Estimate) -> None:
        self._refusals.append(refusal)
        self._failures += 1
        if math.isfinite(refusal.overshoot):
            # The estimates are short of area by that much.
            most = estimate.area.luts / refusal.overshoot
            self._queue = [
                x
                for x in self._queue
                if x.area.luts <= most
                or (refusal.overshoot > _USUAL_SHORTFALL and x.shape.frame != estimate.shape.frame)
            ] or self._queue
        else:
            self._refused.update([estimate.shape.frame, estimate.shape.kind])

    def _next(self) -> Estimate | None:
        good = self._reaching()
        planned = sum(len(x.issued) for found in self.found for x in found.fitted.programs)
        if not self._queue or (good and planned > _MOST_INSTRUCTIONS):
            return None
        if not self.found and self._failures >= _MOST_REFUSALS:
            return min(self._queue, key=lambda x: (x.area.blocks, x.area.luts))
        hopes = self._hopes()
        if good and self._goal.wants_speed:
            quickest = min(hopes, key=lambda x: math.prod(hopes[x]))
            if geometric_mean(hopes[quickest]) * _WORTH_A_TRY < self._least_cycles():
                return self._queue[quickest]
        ranks = {x: self._rank(cycles, self._queue[x].area) for x, cycles in hopes.items()}
        likeliest = min(ranks, key=ranks.__getitem__)
        if good and ranks[likeliest] >= self._rank((x := self.best()).cycles, x.fitted.area):
            return None
        return self._queue[likeliest]

    def _hopes(self) -> dict[int, list[float]]:
        """Return the cycles that each shape in the queue might take."""
        errors = [(x.estimate, x.error) for x in self.found]
        hopes = {}
        for place, estimate in enumerate(self._queue):
            error = self._hoped_error(estimate, errors)
            again = max(0, self._refused[estimate.shape.kind] - _EXCUSED)
            error *= _SUSPICION ** (self._refused[estimate.shape.frame] + again**2)
            hopes[place] = [error * cycles for cycles in estimate.cycles]
        return hopes

    def _hoped_error(self, estimate: Estimate, errors: list[tuple[Estimate, float]]) -> float:
        """Judge an estimate by the errors of the finalists that are most like it."""
        for planned, error in errors:
            if _foretells(planned.shape, estimate.shape):
                return error
        kin = [(x.shape, error) for x, error in errors if x.whole == estimate.whole]
        doubt = _DOUBT_ON_CHIP if estimate.whole else _DOUBT
        closer = [(shape, error) for shape, error in kin if _spills_like(shape, estimate.shape)]
        if closer and not estimate.whole:
            kin, doubt = closer, doubt / 2
        # A rate that is asked for must be reached, so there hope is of no use.
        error = fmean([error for _, error in kin] or [1])
        if self._goal.cycles:
            return error
        if estimate.whole and all(shape.kind != estimate.shape.kind for shape, _ in kin):
            doubt = max(doubt, (1 - 1 / error) * _DOUBT_OF_ERROR)
        return (1 - doubt) * error

    def _least_cycles(self) -> float:
        return min(geometric_mean(x.cycles) for x in self.found)

    def _rank(self, cycles: Sequence[float], used: Area) -> float:
        """Return a key for sorting, in which lower is better."""
        if not (self.found and self._goal.wants_speed):
            return self._goal.score(cycles, used)
        mean = geometric_mean(cycles)
        return mean * bulk(used) if mean <= _FORGONE * self._least_cycles() else math.inf

    def _reaching(self) -> list[Finalist]:
        return [x for x in self.found if self._goal.reached(x.cycles)]

    def best(self) -> Finalist:
        """Return the best finalist that reaches the goal's rate, or else the quickest."""
        if not self.found:
            raise min(self._refusals, key=lambda refusal: refusal.overshoot)
        if not (good := self._reaching()):
            return min(self.found, key=lambda x: max(x.cycles))
        return min(good, key=lambda x: self._rank(x.cycles, x.fitted.area))

    def smaller(self, chosen: Finalist, shares: Sequence[float]) -> list[Finalist]:
        """Plan the most promising shape within each share of a design's LUTs.

        Each that is returned is smaller and slower than the one before.
        """
        points = [chosen]
        for share in shares:
            most = min(share * chosen.fitted.area.luts, points[-1].fitted.area.luts)
            self._queue = [x for x in self._queue if x.area.luts <= most]
            if not self._queue:
                break
            hopes = self._hopes()
            if self._plan(self._queue[min(hopes, key=lambda x: max(hopes[x]))]):
                point, last = self.found[-1], points[-1]
                if point.fitted.area.luts < last.fitted.area.luts:
                    points += [point] * (max(point.cycles) > max(last.cycles))
        return points[1:]
