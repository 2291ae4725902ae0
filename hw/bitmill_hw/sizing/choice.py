"""Choosing a design: a search by estimates, and then real plans for its best shapes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from bitmill.model import Conv, Model
from bitmill.support.arguments import checked
from bitmill_hw.budget import DEFAULT_LUTS, DEFAULT_MEMORY_KIB, Budget, OverBudget, TooSlow
from bitmill_hw.collector import collecting_rarely
from bitmill_hw.design import Design
from bitmill_hw.frame import Array
from bitmill_hw.sizing import search
from bitmill_hw.sizing.estimates import Estimate, Estimator
from bitmill_hw.sizing.finalists import MOST_FITTINGS, Finalist, Finalists
from bitmill_hw.sizing.general import general_purpose
from bitmill_hw.sizing.goals import Goal
from bitmill_hw.sizing.shapes import Shape
from bitmill_hw.sizing.trimming import Fitted, fit

_ALTERNATIVE_SHARES = 0.7, 0.45, 0.25
"""Of the chosen design's LUTs."""
_SEARCHES = 4
"""Without a backing store, each search knows more of the memory that the models' plans need."""
_STEPS = search.EXPANSIONS + MOST_FITTINGS


class Alternative(NamedTuple):
    """Another point of area against speed: a smaller design, planned as the chosen one is."""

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
    finalists = _compete(models, array, goal, budgets, report)
    if cycles and budget.luts and not goal.reached(finalists.best().cycles):
        # A search for speed alone may find what one for the least area has missed.
        finalists.found += _compete(
            models, array, replace(goal, cycles=None), budgets, report
        ).found
    chosen = finalists.best()
    if cycles and not goal.reached(chosen.cycles):
        raise TooSlow(max(chosen.cycles), cycles)
    if progress:
        with collecting_rarely():
            smaller = finalists.smaller(chosen, _ALTERNATIVE_SHARES)
        progress(Progress(_STEPS, _STEPS, tuple(map(_alternative, smaller))))
    return chosen.fitted.design


@collecting_rarely()
def _compete(
    models: Sequence[Model],
    array: Array | None,
    goal: Goal,
    budgets: list[Budget],
    report: Callable[[Progress], None],
) -> Finalists:
    """Search the shapes, and plan the best of them.

    `budgets` has one without a backing store first, if the models might do without it.
    """
    estimators = [Estimator(models, x, goal.latency) for x in budgets]
    strict = False

    def score(estimate: Estimate) -> float:
        return goal.score(estimate.cycles, estimate.area, strict)

    def estimator(shape: Shape) -> Estimate:
        first = estimators[0](shape)
        return (
            first if first.whole else min([first, *(x(shape) for x in estimators[1:])], key=score)
        )

    space = search.Space(models, estimators[0], array)
    finalists = Finalists(goal, lambda estimate: _fit(estimate, estimators))
    for _ in range(_SEARCHES):
        finalists.consider(
            search.explore(space, estimator, score, lambda done: report(Progress(done, _STEPS)))
        )
        for done in range(search.EXPANSIONS, _STEPS):
            report(Progress(done, _STEPS))
            if not finalists.try_another():
                break
        if not (finalists.found or strict):
            strict = True
        elif goal.budget.backing or not finalists.misled:
            break
    return finalists


def _fit(estimate: Estimate, estimators: list[Estimator]) -> Fitted:
    """Fit a shape to the budget that the estimate was made for, or else with a backing store."""
    shape, first, last = estimate.shape, estimators[0], estimators[-1]
    if estimate.budget != last.budget:
        with suppress(OverBudget):
            return fit(shape, first.jobs(shape), first.budget, partial(first.learn, shape))
    return fit(shape, last.jobs(shape), last.budget, partial(last.learn, shape))


def _alternative(finalist: Finalist) -> Alternative:
    design, _, used = finalist.fitted
    return Alternative(str(design.array), used.luts, used.multipliers, max(finalist.cycles))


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
