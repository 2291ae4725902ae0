"""Weighing speed against area, and choosing among the shapes that a search has found."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import NamedTuple

from bitmill.model import Conv, Model
from bitmill.support.arguments import checked
from bitmill_hw.budget import DEFAULT_LUTS, DEFAULT_MEMORY_KIB, Budget, OverBudget
from bitmill_hw.design import Design
from bitmill_hw.fabric import Area
from bitmill_hw.frame import Array
from bitmill_hw.sizing import search
from bitmill_hw.sizing.estimates import Estimate, Estimator
from bitmill_hw.sizing.fitting import Fitted, fit
from bitmill_hw.sizing.general import general_purpose
from bitmill_hw.sizing.shapes import Shape

_AREA_WEIGHT = 0.2
"""A design must be 15% faster to be worth twice the LUTs."""
_UNLIMITED_AREA_WEIGHT = 1.0
"""Where nothing limits the LUTs, the units beside a given array must earn theirs in proportion."""
_PENALTY = 5
_DOUBT, _DOUBT_ON_CHIP = 0.25, 0.05
"""How much better than its estimate a shape may turn out."""
_FINALISTS = 4
_MOST_FITTINGS = 10
_MOST_INSTRUCTIONS = 3000
"""Planning time follows the length of programs, so long ones leave room for fewer finalists."""
_ALTERNATIVES = 4


class Alternative(NamedTuple):
    """Another point of area against speed. Its figures are rougher than a whole design's."""

    array: str
    luts: int
    multipliers: int
    cycles_per_frame: float
    """Of the slowest model."""


class Progress(NamedTuple):
    done: int
    total: int
    alternatives: tuple[Alternative, ...] = ()
    """Given once, at the end."""


@dataclass(frozen=True)
class _Goal:
    budget: Budget
    latency: bool
    cycles: float | None

    def score(self, cycles: Sequence[float], used: Area) -> float:
        """Lower is better. A shape over the budget scores badly, but may lead to a good one."""
        over = _PENALTY * math.log(max(1, self.budget.overshoot(used)))
        size = math.log(used.luts + 10 * used.multipliers + 10 * used.blocks)
        if self.cycles:
            return size + over + _PENALTY * math.log(max(1, max(cycles) / self.cycles))
        weight = _AREA_WEIGHT if self.budget.luts else _UNLIMITED_AREA_WEIGHT
        return math.log(geometric_mean(cycles)) + weight * size + over

    def cycles_of(self, fitted: Fitted) -> list[float]:
        return [x.cycles() if self.latency else x.frame_cycles for x in fitted.programs]

    def reached(self, cycles: Sequence[float]) -> bool:
        return self.cycles is None or max(cycles) <= self.cycles


@checked
def size_design(
    models: Sequence[Model] = (),
    array: Array | None = None,
    budget: Budget | None = None,
    *,
    latency: bool = False,
    cycles: float | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Design:
    """The design with the best frame rate for `models`, with only the units that they need.

    With `latency` it is the one that answers a single image soonest. With `cycles` it is the
    smallest in which no model takes more than that for a frame. Without models, it has every unit,
    and is as large as the budget allows.
    """
    budget = budget or Budget()
    if not models:
        return general_purpose(array, budget)
    if budget.backing and budget.memory_kib is None:
        budget = replace(budget, memory_kib=DEFAULT_MEMORY_KIB)
    if not (budget.luts or array or cycles):
        budget = replace(budget, luts=DEFAULT_LUTS)
    for model in models:
        _check_weights(model, budget)
    if (
        budget.backing
        and not budget.needs_backing
        and _weight_kib(models) < 0.9 * (budget.memory_kib or 0)
    ):
        budgets = [replace(budget, backing=None), budget]
    else:
        budgets = [budget]
    report = progress or (lambda _: None)
    return _choose(models, array, _Goal(budget, latency, cycles), budgets, report)


def _choose(
    models: Sequence[Model],
    array: Array | None,
    goal: _Goal,
    budgets: list[Budget],
    report: Callable[[Progress], None],
) -> Design:
    """`budgets` has one without a backing store first, if the models might do without it."""
    total, estimators = (
        search.EXPANSIONS + _MOST_FITTINGS,
        [Estimator(models, x, goal.latency) for x in budgets],
    )

    def estimator(shape: Shape) -> Estimate:
        estimates = []
        for each in estimators:
            estimates.append(each(shape))
            if estimates[-1].whole:
                break
        return min(estimates, key=lambda x: goal.score(x.cycles, x.area))

    space = search.Space(models, estimators[0], array)
    tried = search.explore(
        space,
        estimator,
        lambda x: goal.score(x.cycles, x.area),
        lambda done: report(Progress(done, total)),
    )
    allowed = [x for x in tried if goal.budget.overshoot(x.area) <= 1]
    # If nothing is thought to fit, the nearest misses are tried for real all the same.
    queue = allowed or sorted(tried, key=lambda x: goal.budget.overshoot(x.area))[:3]
    found: list[tuple[float, Fitted]] = []
    refusals: list[OverBudget] = []
    for attempt in range(_MOST_FITTINGS):
        good = [score for score, fitted in found if goal.reached(goal.cycles_of(fitted))]
        planned = sum(len(x.issued) for _, fitted in found for x in fitted.programs)
        if not queue or len(good) >= _FINALISTS or (good and planned > _MOST_INSTRUCTIONS):
            break
        doubt = _DOUBT_ON_CHIP if queue[0].whole else _DOUBT
        if good and goal.score(queue[0].cycles, queue[0].area) > min(good) + doubt:
            break
        report(Progress(search.EXPANSIONS + attempt, total))
        estimate, *queue = queue
        try:
            fitted = _fit(estimate, estimators)
        except OverBudget as refusal:
            refusals.append(refusal)
            if math.isfinite(refusal.overshoot):
                # The estimates are short of area by that much.
                queue = [
                    x for x in queue if x.area.luts * refusal.overshoot <= estimate.area.luts
                ] or queue
            if not found and attempt >= _MOST_FITTINGS - 3:
                queue.sort(key=lambda x: (x.area.blocks, x.area.luts))
            continue
        cycles = goal.cycles_of(fitted)
        found.append((goal.score(cycles, fitted.area), fitted))
        if not goal.reached(cycles):
            error = max(cycles) / max(estimate.cycles)
            queue = [x for x in queue if goal.reached([max(x.cycles) * error])] or queue
        # Finalists should differ in more than a detail.
        queue = [x for x in queue if x.shape[:7] != estimate.shape[:7]]
    if not found:
        raise min(refusals, key=lambda refusal: refusal.overshoot)
    reaching = [pair for pair in found if goal.reached(goal.cycles_of(pair[1]))]
    if not reaching:
        fastest = min(max(goal.cycles_of(fitted)) for _, fitted in found)
        raise OverBudget(
            f"the fastest design takes {fastest:,.0f} cycles a frame, and the rate that was asked "
            f"for allows {goal.cycles:,.0f}"
        )
    chosen = min(reaching, key=lambda pair: pair[0])[1]
    report(Progress(total, total, _alternatives(allowed, chosen.area.luts)))
    return chosen.design


def _fit(estimate: Estimate, estimators: list[Estimator]) -> Fitted:
    """With the budget that the estimate was made for, or else with a backing store."""
    shape, first, last = estimate.shape, estimators[0], estimators[-1]
    if estimate.budget != last.budget:
        with suppress(OverBudget):
            return fit(shape, first.jobs(shape), first.budget)
    return fit(shape, last.jobs(shape), last.budget)


def _alternatives(estimates: Sequence[Estimate], luts: int) -> tuple[Alternative, ...]:
    """The fastest shape within each of some shares of the chosen design's LUTs."""
    points = {}
    for step in range(1, _ALTERNATIVES + 1):
        within = [x for x in estimates if x.area.luts <= luts * 0.75**step]
        if best := min(within, key=lambda x: max(x.cycles), default=None):
            points[best.shape] = Alternative(
                str(best.shape.array), best.area.luts, best.area.multipliers, max(best.cycles)
            )
    return tuple(points.values())


def _weight_kib(models: Sequence[Model]) -> float:
    def bits(model: Model) -> int:
        weights = (layer.gather.weights for layer in model.layers if isinstance(layer.gather, Conv))
        return sum(math.prod(x.shape) * x.encoding.bits for x in weights)

    return max(map(bits, models)) / 8192


def _check_weights(model: Model, budget: Budget) -> None:
    """Refuse without a search what no design can hold."""
    if budget.memory_kib is None:
        return
    backed = budget.backing.words * budget.bus_bits if budget.backing else 0
    # A block's parity bits can hold weights too.
    need, have = _weight_kib([model]), budget.memory_kib + backed / 8192
    if need > have * 9 / 8:
        largest = max(
            model.layers,
            key=lambda x: x.gather.weights.planes.size if isinstance(x.gather, Conv) else 0,
        )
        raise OverBudget(
            f"the weights alone take {need:,.0f} KiB, and the budget is {have:,.0f} KiB of memory; "
            f"layer '{largest.name}' needs most"
        )
