"""Choosing a design: a search by estimates, and then real plans for its best shapes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from bitmill.model import Conv, Model
from bitmill.support.arguments import checked
from bitmill_hw.budget import DEFAULT_LUTS, DEFAULT_MEMORY_KIB, Budget, OverBudget, TooSlow
from bitmill_hw.compiler.collector import collecting_rarely
from bitmill_hw.design import Design
from bitmill_hw.frame import Array
from bitmill_hw.sizing import search
from bitmill_hw.sizing.estimates import Estimate, Estimator
from bitmill_hw.sizing.finalists import MOST_FITTINGS, Finalist, Finalists
from bitmill_hw.sizing.general import general_purpose
from bitmill_hw.sizing.goals import Goal
from bitmill_hw.sizing.shapes import Shape
from bitmill_hw.sizing.trimming import Fitted, fit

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
    """Return the design with the best frame rate for `models`, with only the units that they need.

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
    goal = Goal(budget, latency, cycles)
    chosen = _choose(models, array, goal, budgets, report)
    if cycles and budget.luts and not goal.reached(chosen.cycles):
        # A search for speed alone may find what one for the least area has missed.
        fastest = _choose(models, array, replace(goal, cycles=None), budgets, report)
        chosen = min(chosen, fastest, key=lambda x: max(x.cycles))
    if cycles and not goal.reached(chosen.cycles):
        raise TooSlow(max(chosen.cycles), cycles)
    return chosen.fitted.design


@collecting_rarely()
def _choose(
    models: Sequence[Model],
    array: Array | None,
    goal: Goal,
    budgets: list[Budget],
    report: Callable[[Progress], None],
) -> Finalist:
    """Choose a design.

    `budgets` has one without a backing store first, if the models might do without it.
    """
    estimators = [Estimator(models, x, goal.latency) for x in budgets]
    total = search.EXPANSIONS + MOST_FITTINGS

    def score(estimate: Estimate) -> float:
        return goal.score(estimate.cycles, estimate.area)

    def estimator(shape: Shape) -> Estimate:
        first = estimators[0](shape)
        return (
            first if first.whole else min([first, *(x(shape) for x in estimators[1:])], key=score)
        )

    space = search.Space(models, estimators[0], array)
    tried = search.explore(space, estimator, score, lambda done: report(Progress(done, total)))
    finalists = Finalists(tried, goal, lambda estimate: _fit(estimate, estimators))
    for done in range(search.EXPANSIONS, total):
        report(Progress(done, total))
        if not finalists.try_another():
            break
    chosen = finalists.best()
    # A smaller shape that seems quicker than the choice has an estimate that is wrong.
    slower = (x for x in tried if max(x.cycles) > max(chosen.cycles))
    allowed = [x for x in slower if goal.budget.overshoot(x.area) <= 1]
    report(Progress(total, total, _alternatives(allowed, chosen.fitted.area.luts)))
    return chosen


def _fit(estimate: Estimate, estimators: list[Estimator]) -> Fitted:
    """Fit a shape to the budget that the estimate was made for, or else with a backing store."""
    shape, first, last = estimate.shape, estimators[0], estimators[-1]
    if estimate.budget != last.budget:
        with suppress(OverBudget):
            return fit(shape, first.jobs(shape), first.budget)
    return fit(shape, last.jobs(shape), last.budget)


def _alternatives(estimates: Sequence[Estimate], luts: int) -> tuple[Alternative, ...]:
    """Return the fastest shape within each of some shares of the chosen design's LUTs."""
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
