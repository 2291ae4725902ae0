"""The arrays and units worth trying for some models, before their memories are sized."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from bitmill.model import Model
from bitmill_hw import area, depths
from bitmill_hw.budget import Budget
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.lowering import lowerings, packable_reader
from bitmill_hw.compiler.passes import Pass, weight_words
from bitmill_hw.design import MAX_WORDS, Array, Design, Packer, ceil_div
from bitmill_hw.isa import DEPTH_FIELDS

_MOST_COMPARATORS = 3
_MOST_PACKED_WORDS = 16
_WIDER_CODES = (4, 8)
"""A bare sum takes a pass for every `code_bits` of it, so more than the least can pay."""
_MOST_ROWS = 6
_MOST_STRIPS = 8


@dataclass(frozen=True)
class Candidate:
    design: Design
    cycles: float
    """The least that one frame of each model could take."""
    least: area.Area


class StripCosts:
    """What splitting an image costs on each array. It is worked out only when asked for."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        self._known: dict[Array, tuple[float, dict[str, int]]] = {}

    def refine(self, cycles: float, design: Design) -> tuple[float, Design]:
        """A candidate's cycles with its idle rows, and its units widened to join the strips."""
        if design.array not in self._known:
            ways = [lowerings(model, design)[0] for model in self._models]
            widths = _widths([step for way in ways for step in way.passes])
            self._known[design.array] = sum(way.array_cycles for way in ways) / cycles, widths
        loss, widths = self._known[design.array]
        wider = {name: max(need, getattr(design, name)) for name, need in widths.items()}
        return cycles * loss, design.replace(**wider)


def with_every_unit(array: Array, budget: Budget) -> Design:
    colour_stem = (min(3, array.word_lanes // 8) or 1, 8, 49)
    return _roomy(array, _unit_counts(array.columns)[-1], budget, _packer(array, [colour_stem]))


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


def candidates(
    models: Sequence[Model], array: Array | None, budget: Budget, latency: bool
) -> Iterator[Candidate]:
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
        weights = max(min(weight_words(way.passes) for way in options) for options in ways)
        activations = max(min(way.activation_words for way in options) for options in ways)
        if packer:
            taps = max((step.taps for step in passes if step.source.packed), default=1)
            packer = _packer_for(shape, packer, taps)
        lean = roomy.replace(**_widths(passes), comparators=_comparators(passes), packer=packer)
        codes = [lean.code_bits, *(bits for bits in _WIDER_CODES if bits > lean.code_bits)]
        choices = product(_unit_counts(shape.columns), codes, {1, lean.comparators})
        for units, code_bits, comparators in choices:
            design = lean.replace(units=units, code_bits=code_bits, comparators=comparators)
            batch = sum(lowerings(model, design)[0].array_cycles for model in models)
            for rows, split in _heights(array, latency):
                taller = Array(rows=rows, columns=shape.columns, lanes=shape.lanes)
                sized = design.replace(array=taller, split=split)
                used = _least_area(sized, *((0, 0) if budget.backing else (weights, activations)))
                yield Candidate(sized, batch / rows, used)


def _heights(array: Array | None, latency: bool) -> list[tuple[int, bool]]:
    """Rows, and whether they share an image."""
    if array:
        return [(array.rows, latency and array.rows > 1)]
    batches = [(rows, False) for rows in range(1, 2 if latency else _MOST_ROWS + 1)]
    return batches + [(rows, True) for rows in range(2, _MOST_STRIPS + 1)]


def _least_area(design: Design, weights: int, activations: int) -> area.Area:
    """Its logic, and the blocks that its two large memories need for this many words."""
    array, fabric = design.array, area.FABRICS[design.family]
    rams = (
        area.Ram(weights, array.columns * array.lanes, design.bus_bits),
        area.Ram(activations // design.strips, design.word_bits, array.columns),
    )
    large = (ram for ram in rams if not depths.fits_luts(fabric, [ram]))
    blocks = sum(fabric.blocks(ram)[0] for ram in large)
    shallow = dict.fromkeys(DEPTH_FIELDS.values(), depths.LEAST_WORDS)
    logic = area.logic(design.model_copy(update=shallow))
    return replace(logic, blocks=blocks, memory_kib=blocks * fabric.block_bits / 8192)


def _widths(passes: Sequence[Pass]) -> dict[str, int]:
    widths = [limits.widths_needed(step) for step in passes]
    return {name: max(w[name] for w in widths) for name in widths[0]}


def _comparators(passes: Sequence[Pass]) -> int:
    thresholds = (step.target.type.encoding.count - 1 for step in passes if step.threshold)
    return min(max(thresholds, default=1), _MOST_COMPARATORS)
