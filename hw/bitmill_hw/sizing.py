"""Choosing a design: the fastest that runs the given models within a budget."""

import heapq
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bitmill.arguments import checked
from bitmill.model import Conv, Model
from bitmill_hw import area, depths
from bitmill_hw.budget import DEFAULT_LUTS, DEFAULT_MEMORY_KIB, Budget, OverBudget
from bitmill_hw.candidates import Candidate, StripCosts, candidates, with_every_unit
from bitmill_hw.design import Array, Design

_USUAL_ARRAYS = (
    "4x64x64", "3x64x64", "2x64x64", "1x64x64", "1x32x64", "1x32x32", "1x16x32", "1x8x32", "1x8x16",
    "1x4x16", "1x2x16",
)  # fmt: skip
_SHORTLIST = 3
_WORTHWHILE = 1.05
"""A larger design must be this much faster than a smaller one to be chosen over it."""


@checked
def size_design(
    models: Sequence[Model] = (),
    array: Array | None = None,
    budget: Budget | None = None,
    *,
    latency: bool = False,
) -> Design:
    """The design with the best frame rate for `models`, with only the units that they need.

    With `latency` it is the one that answers a single image soonest: its rows share that image.
    They may do so anyway, where a batch would not fit in memory, unless `array` is given.
    Without models, it has every unit, and is as large as the budget allows.
    """
    budget = budget or Budget()
    if not models:
        return _general_purpose(array, budget, latency) if array else _largest(budget, latency)
    if budget.backing and budget.memory_kib is None:
        budget = replace(budget, memory_kib=DEFAULT_MEMORY_KIB)
    for model in models:
        _check_weights(model, budget)

    options = list(candidates(models, array, budget, latency))
    if budget.luts is None and array is None:
        ceiling = max(DEFAULT_LUTS, min(option.least.luts for option in options))
        options = [option for option in options if option.least.luts <= ceiling]
    fitted = _shortlist(models, options, budget)
    good = [design for design in fitted if fitted[design] <= min(fitted.values()) * _WORTHWHILE]
    return min(good, key=lambda design: area.estimate(design).luts)


def _shortlist(
    models: Sequence[Model], options: Sequence[Candidate], budget: Budget
) -> dict[Design, float]:
    """The fastest few that fit, with their memories and cycles. Or raises the nearest miss."""
    refusals = []
    queue: list[tuple[float, int, bool, Design]] = []
    for index, option in enumerate(options):
        if refusal := budget.refusal(option.design.array, option.least):
            refusals.append(refusal)
        else:
            heapq.heappush(queue, (option.cycles, index, option.design.split, option.design))
    fitted: dict[Design, float] = {}
    strips, misses = StripCosts(models), []
    while queue:
        bound, index, rough, design = heapq.heappop(queue)
        # Transfers only add to the array's own cycles, so the rest cannot be much faster.
        best = min(fitted.values(), default=math.inf)
        if bound > best * _WORTHWHILE or (len(fitted) >= _SHORTLIST and bound * _WORTHWHILE < best):
            break
        if rough:
            bound, design = strips.refine(bound, design)
            heapq.heappush(queue, (bound, index, False, design))
            continue
        try:
            sized, frame = depths.fitted(models, design, budget)
            fitted[sized] = frame
        except OverBudget as miss:
            misses.append(miss)
    if not fitted:
        raise min(misses or refusals, key=lambda refusal: refusal.overshoot)
    return fitted


def _check_weights(model: Model, budget: Budget) -> None:
    """Refuse without a search what no design can hold."""
    if budget.memory_kib is None:
        return
    bits = sum(
        math.prod(layer.gather.weights.shape) * layer.gather.weights.encoding.bits
        for layer in model.layers
        if isinstance(layer.gather, Conv)
    )
    backed = budget.backing.words * budget.bus_bits if budget.backing else 0
    need, have = bits / 8192, budget.memory_kib + backed / 8192
    if need > have:
        raise OverBudget(
            f"the weights alone take {need:,.0f} KiB, and the budget is {have:,.0f} KiB of memory"
        )


def _largest(budget: Budget, latency: bool) -> Design:
    budget = replace(budget, luts=budget.luts or DEFAULT_LUTS)
    *larger, smallest = map(Array.parse, _USUAL_ARRAYS)
    for array in larger:
        with suppress(OverBudget):
            return _general_purpose(array, budget, latency)
    try:
        return _general_purpose(smallest, budget, latency)
    except OverBudget as refusal:
        advice = "Give --for MODEL, to leave out the units that it does not need"
        raise OverBudget(f"with every unit, {refusal.reason}. {advice}") from None


def _general_purpose(array: Array, budget: Budget, latency: bool) -> Design:
    design = with_every_unit(array, budget)
    return depths.largest(design.replace(split=latency and array.rows > 1), budget)
