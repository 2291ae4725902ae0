"""Choosing a design: the fastest that runs the given models within a budget."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from bitmill.arguments import checked
from bitmill.model import Conv, Model
from bitmill_hw import area, depths
from bitmill_hw.budget import DEFAULT_LUTS, DEFAULT_MEMORY_KIB, Budget, OverBudget
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.lowering import lowerings, packable_reader
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.design import MAX_WORDS, Array, Design, Packer, ceil_div
from bitmill_hw.isa import DEPTH_FIELDS

_MOST_COMPARATORS = 3
_MOST_PACKED_WORDS = 16
_WIDER_CODES = (4, 8)
"""A bare sum takes a pass for every `code_bits` of it, so more than the least can pay."""
_MOST_ROWS = 6
_MOST_STRIPS = 8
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
    Without models, it has every unit, and is as large as the budget allows.
    """
    budget = budget or Budget()
    if not models:
        return _general_purpose(array, budget, latency) if array else _largest(budget, latency)
    if budget.backing and budget.memory_kib is None:
        budget = replace(budget, memory_kib=DEFAULT_MEMORY_KIB)
    for model in models:
        _check_weights(model, budget)

    least = {
        design: (bound, used) for bound, design, used in _candidates(models, array, budget, latency)
    }
    luts = {design: used.luts for design, (_, used) in least.items()}
    ceiling = budget.luts or (math.inf if array else max(DEFAULT_LUTS, min(luts.values())))
    affordable = [
        (bound, design)
        for design, (bound, used) in least.items()
        if used.luts <= ceiling and not budget.excess(used)
    ]
    if not affordable:
        smallest = min(luts, key=lambda design: luts[design])
        raise OverBudget(f"array {smallest.array} needs {budget.excess(least[smallest][1])}")
    if latency:
        affordable = _with_idle_rows(models, affordable)

    fitted: dict[Design, float] = {}
    refusals = []
    for bound, design in sorted(affordable, key=lambda entry: entry[0]):
        # Transfers only add to the array's own cycles, so the rest cannot be much faster.
        best = min(fitted.values(), default=math.inf)
        if bound > best * _WORTHWHILE or (len(fitted) >= _SHORTLIST and bound * _WORTHWHILE < best):
            break
        try:
            sized, frame = depths.fitted(models, design, budget)
            fitted[sized] = frame
        except OverBudget as refusal:
            refusals.append((luts[design], refusal))
    if not fitted:
        raise min(refusals, key=lambda entry: entry[0])[1]
    good = [design for design in fitted if fitted[design] <= min(fitted.values()) * _WORTHWHILE]
    return min(good, key=lambda design: area.estimate(design).luts)


def _with_idle_rows(
    models: Sequence[Model], ranked: Sequence[tuple[float, Design]]
) -> list[tuple[float, Design]]:
    """Closer bounds: strips are rounded up, and the last layers use one row."""
    losses: dict[Array, float] = {}
    for bound, design in ranked:
        if design.array not in losses:
            losses[design.array] = _array_cycles(models, design) / bound
    return [(bound * losses[design.array], design) for bound, design in ranked]


def _array_cycles(models: Sequence[Model], design: Design) -> int:
    return sum(lowerings(model, design)[0].array_cycles for model in models)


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


def _unit_counts(columns: int) -> list[int]:
    """Units that drain about 8 or 16 columns each."""
    divisors = [units for units in range(1, columns + 1) if columns % units == 0]
    return sorted({next(u for u in divisors if columns <= u * drain) for drain in (8, 16)})


def _roomy(array: Array, units: int, budget: Budget, packer: Packer | None) -> Design:
    """A design that lacks nothing, to plan on."""
    return Design(
        array=array, family=budget.family, bus_bits=budget.bus_bits, units=units,
        accumulator_bits=28, code_bits=16, comparators=_MOST_COMPARATORS, affine=True,
        delta_bits=40, packer=packer, extent_bits=10,
        **dict.fromkeys(DEPTH_FIELDS.values(), MAX_WORDS),
    )  # fmt: skip


def _packer(array: Array, layers: Sequence[tuple[int, int, int]]) -> Packer | None:
    """One for those of the first layers, given as channels, bits and taps, that gain from it."""
    served = [
        (channels, bits, taps)
        for channels, bits, taps in layers
        if 2 * channels <= array.lanes
        and channels * bits <= array.word_lanes
        and taps <= array.lanes // channels * _MOST_PACKED_WORDS
    ]
    if not served:
        return None
    channels, bits, taps = map(max, zip(*served, strict=True))
    bits = min(bits, array.word_lanes // channels)
    return _packer_for(array, Packer(channels=channels, bits=bits, taps=1, words=1), taps)


def _packer_for(array: Array, packer: Packer, taps: int) -> Packer:
    """The same pixels, for a window of this many taps."""
    words = ceil_div(taps, array.lanes // packer.channels)
    return packer.model_copy(update={"taps": ceil_div(taps, words), "words": words})


def _shapes(first_layers: Sequence[tuple[int, int, int]]) -> list[Array]:
    """Powers of two, and lanes that just hold a first layer's window in one word or two."""
    windows = (
        channels * ceil_div(taps, words) for channels, _, taps in first_layers for words in (1, 2)
    )
    snug = {lanes + lanes % 2 for lanes in windows if 16 <= lanes <= 128}
    return [
        Array(rows=1, columns=columns, lanes=lanes)
        for columns, lanes in product((2, 4, 8, 16, 32, 64, 128), sorted({16, 32, 64, 128} | snug))
        if 5 * (lanes % columns) < lanes and columns <= lanes
    ]


def _candidates(
    models: Sequence[Model], array: Array | None, budget: Budget, latency: bool
) -> Iterator[tuple[float, Design, area.Area]]:
    """Designs with the right units, each with the least cycles and area that it could take."""
    first_layers = [
        (model.input.shape[0], model.input.encoding.bits, math.prod(conv.kernel))
        for model in models
        if (conv := packable_reader(model))
    ]
    for shape in [array] if array else _shapes(first_layers):
        packer = _packer(shape, first_layers)
        # Bundles of narrow pixels widen the first window, by up to a word.
        wide = packer and _packer_for(
            shape, packer, (packer.words + 1) * (shape.lanes // packer.channels)
        )
        roomy = _roomy(shape, _unit_counts(shape.columns)[-1], budget, wide)
        ways = [lowerings(model, roomy) for model in models]
        passes = [step for options in ways for step in options[0].passes]
        weights = max(min(way.weight_words for way in options) for options in ways)
        activations = max(min(way.activation_words for way in options) for options in ways)
        if packer:
            taps = max((step.taps for step in passes if step.source.packed), default=1)
            packer = _packer_for(shape, packer, taps)
        lean = roomy.replace(**_needs(passes), packer=packer)
        codes = [lean.code_bits, *(bits for bits in _WIDER_CODES if bits > lean.code_bits)]
        choices = product(_unit_counts(shape.columns), codes, {1, lean.comparators})
        for units, code_bits, comparators in choices:
            design = lean.replace(units=units, code_bits=code_bits, comparators=comparators)
            batch, most = _array_cycles(models, design), _MOST_STRIPS if latency else _MOST_ROWS
            for rows in [array.rows] if array else range(1, most + 1):
                taller = Array(rows=rows, columns=shape.columns, lanes=shape.lanes)
                sized = design.replace(array=taller, split=latency and rows > 1)
                used = _least_area(sized, *((0, 0) if budget.backing else (weights, activations)))
                yield batch / rows, sized, used


def _least_area(design: Design, weight_words: int, activation_words: int) -> area.Area:
    """Its logic, and the blocks that its two large memories cannot do without."""
    array, fabric = design.array, area.FABRICS[design.family]
    rams = (
        area.Ram(weight_words, array.columns * array.lanes, design.bus_bits),
        area.Ram(activation_words // design.strips, design.word_bits, array.columns),
    )
    blocks = (replace(area.ram_area(fabric, ram), luts=0) for ram in rams)
    shallow = dict.fromkeys(DEPTH_FIELDS.values(), depths.LEAST_WORDS)
    return sum(blocks, area.logic(design.model_copy(update=shallow)))


def _needs(passes: Sequence[Pass]) -> dict[str, int]:
    widths = [limits.widths_needed(step) for step in passes]
    thresholds = (step.target.type.encoding.count - 1 for step in passes if step.threshold)
    comparators = min(max(thresholds, default=1), _MOST_COMPARATORS)
    return {name: max(w[name] for w in widths) for name in widths[0]} | {"comparators": comparators}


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
    colour_stem = (min(3, array.word_lanes // 8) or 1, 8, 49)
    design = _roomy(array, _unit_counts(array.columns)[-1], budget, _packer(array, [colour_stem]))
    return depths.largest(design.replace(split=latency and array.rows > 1), budget)
