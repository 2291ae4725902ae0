"""Choosing a design: the fastest that runs the given models within a budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill_hw import area, cycles
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.instructions import Compute
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.lowering import lower, packable_reader
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.compiler.residency import tile_runs
from bitmill_hw.design import MAX_WORDS, Array, Backing, BusBits, Design, Family, Packer, ceil_div
from bitmill_hw.isa import DEPTH_FIELDS, Memory

DEFAULT_LUTS = 20_000
DEFAULT_MEMORY_KIB = 512
EXTERNAL_MEMORY_BYTES = 1 << 28

_MOST_COMPARATORS = 3
_MOST_PACKED_WORDS = 16
_SHORTLIST = 3
_WORTHWHILE = 1.05
"""A larger design must be this much faster than a smaller one to be chosen over it."""


@dataclass(frozen=True)
class Budget:
    """What a design may use. A limit of None is no limit."""

    family: Family = "ecp5"
    luts: int | None = None
    """Without a limit or an array, `DEFAULT_LUTS` or the least that runs the models."""
    memory_kib: float | None = None
    """Of block RAM. With a backing store or no models, it defaults to `DEFAULT_MEMORY_KIB`."""
    multipliers: int | None = None
    bus_bits: BusBits = 64
    backing: Backing | None = None
    needs_backing: bool = False
    """Otherwise the backing store is left out of a design that can do without it."""

    def excess(self, design: Design) -> str | None:
        """What the design needs too much of, if anything."""
        used = area.estimate(design)
        for name, need, have in (
            ("LUTs", used.luts, self.luts),
            ("multipliers", used.multipliers, self.multipliers),
            ("KiB of block RAM", used.memory_kib, self.memory_kib),
        ):
            if have is not None and need > have:
                return f"about {need:,.0f} {name}, and the budget is {have:,.0f}"
        return None


class OverBudget(BitmillError):
    """No design for the models is small enough. `reason` gives the numbers."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"{reason}.\nRaise --luts or --memory-kib, add --external-memory, or choose a "
            "smaller --array."
        )


def external_memory(bus_bits: int = 64) -> Backing:
    return Backing(kind="axi", words=EXTERNAL_MEMORY_BYTES * 8 // bus_bits)


def size_design(
    models: Sequence[Model] = (), array: Array | None = None, budget: Budget | None = None
) -> Design:
    """The design with the best frame rate for `models`, with only the units that they need.

    Without models, it has every unit, and memories as large as the budget allows.
    """
    budget = budget or Budget()
    if not models:
        if array is None:
            raise BitmillError("say what to generate: --for MODEL, --array RxCxL, or both.")
        return _general_purpose(array, budget)
    if budget.backing and budget.memory_kib is None:
        budget = Budget(**vars(budget) | {"memory_kib": DEFAULT_MEMORY_KIB})

    ranked = sorted(_candidates(models, array, budget), key=lambda entry: entry[0])
    luts = {design: area.estimate(design).luts for _, design in ranked}
    ceiling = budget.luts or (math.inf if array else max(DEFAULT_LUTS, min(luts.values())))
    logic = Budget(luts=budget.luts, multipliers=budget.multipliers)
    affordable = [(t, d) for t, d in ranked if luts[d] <= ceiling and not logic.excess(d)]
    if not affordable:
        smallest = min(luts, key=lambda design: luts[design])
        raise OverBudget(f"array {smallest.array} needs {logic.excess(smallest)}")

    fitted: dict[Design, float] = {}
    refusals = []
    for bound, design in affordable:
        # Transfers only add to the array's own cycles, so the rest cannot be much faster.
        best = min(fitted.values(), default=math.inf)
        if bound > best * _WORTHWHILE or (len(fitted) >= _SHORTLIST and bound * _WORTHWHILE < best):
            break
        try:
            sized, frame = _with_memories(models, design, budget)
            fitted[sized] = frame
        except OverBudget as refusal:
            refusals.append((luts[design], refusal))
    if not fitted:
        raise min(refusals, key=lambda entry: entry[0])[1]
    good = [design for design in fitted if fitted[design] <= min(fitted.values()) * _WORTHWHILE]
    return min(good, key=lambda design: area.estimate(design).luts)


def _unit_counts(columns: int) -> list[int]:
    """Units that drain about 8 or 16 columns each."""
    divisors = [units for units in range(1, columns + 1) if columns % units == 0]
    return sorted({next(u for u in divisors if columns <= u * drain) for drain in (8, 16)})


def _roomy(array: Array, units: int, budget: Budget, packer: Packer | None) -> Design:
    """A design that lacks nothing, to plan on."""
    return Design(
        array=array, family=budget.family, bus_bits=budget.bus_bits, units=units,
        accumulator_bits=28, code_bits=16, comparators=_MOST_COMPARATORS, affine=True,
        delta_bits=40, packer=packer, extent_bits=10, **dict.fromkeys(DEPTH_FIELDS.values(), MAX_WORDS),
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
    words = ceil_div(taps, array.lanes // channels)
    return Packer(channels=channels, bits=bits, taps=ceil_div(taps, words), words=words)


def _candidates(
    models: Sequence[Model], array: Array | None, budget: Budget
) -> Iterator[tuple[float, Design]]:
    """Designs with the right units, each with the array's cycles for one frame of each model."""
    first_layers = [
        (model.input.shape[0], model.input.encoding.bits, math.prod(conv.kernel))
        for model in models
        if (conv := packable_reader(model))
    ]
    sizes = product((2, 4, 8, 16, 32, 64, 128), (16, 32, 64, 128))
    shapes = [array] if array else [Array(rows=1, columns=c, lanes=n) for c, n in sizes if c <= n]
    for shape in shapes:
        roomy = _roomy(shape, 1, budget, _packer(shape, first_layers))
        needs = [_needs(lower(model, roomy).passes) for model in models]
        lean = roomy.replace(**{name: max(need[name] for need in needs) for name in needs[0]})
        for units in _unit_counts(shape.columns):
            design = lean.replace(units=units)
            batch = sum(
                _array_cycles(step) for model in models for step in lower(model, design).passes
            )
            for rows in [array.rows] if array else range(1, 7):
                taller = Array(rows=rows, columns=shape.columns, lanes=shape.lanes)
                yield batch / rows, design.replace(array=taller)


def _needs(passes: Sequence[Pass]) -> dict[str, int]:
    widths = [limits.widths_needed(step) for step in passes]
    thresholds = (step.target.type.encoding.count - 1 for step in passes if step.threshold)
    comparators = min(max(thresholds, default=1), _MOST_COMPARATORS)
    return {name: max(w[name] for w in widths) for name in widths[0]} | {"comparators": comparators}


def _array_cycles(step: Pass) -> int:
    rows = range(step.target.height)
    runs = tile_runs(step, step.tiles)
    return sum(cycles.compute_cycles(Compute(step, rows, tiles, (), None, {})) for tiles in runs)


def _frame_cycles(models: Sequence[Model], design: Design) -> float:
    return sum(compile_model(model, design).frame_cycles for model in models)


def _with_memories(models: Sequence[Model], design: Design, budget: Budget) -> tuple[Design, float]:
    """Memories that hold everything if the budget allows, or else the best share of it."""
    block = area.FABRICS[design.family].block_shapes[0][0]
    programs = [compile_model(model, design) for model in models]
    used = {memory: max(program.words_used(memory) for program in programs) for memory in Memory}
    snug = {DEPTH_FIELDS[memory]: ceil_div(used[memory], block) * block for memory in Memory}
    # A retrained network may need twice the thresholds, if a PReLU's slope turns negative.
    spare = {"parameter_words": ceil_div(2 * used[Memory.PARAMETERS], block) * block}
    backing = {"backing": budget.backing, "program_words": block}
    always = backing if budget.needs_backing else {}
    for depths in snug | spare, snug:
        whole = design.replace(**depths | always)
        if not budget.excess(whole):
            return whole, _frame_cycles(models, whole)
    refusal = f"array {design.array} needs {budget.excess(whole)}"
    if budget.backing:
        whole = whole.replace(**backing)
        for tiled in _shares(whole, budget, block):
            try:
                return tiled, _frame_cycles(models, tiled)
            except DoesNotFit as error:
                refusal = error.reason(f"array {design.array} within this budget").rstrip(".")
    raise OverBudget(refusal)


def _shares(whole: Design, budget: Budget, block: int) -> list[Design]:
    """Ways to cut the memories down to the budget, in which none could be doubled."""
    names = ("activation_words", "weight_words", "parameter_words")
    options = [
        [
            min(block << n, getattr(whole, name))
            for n in range(ceil_div(getattr(whole, name), block).bit_length() + 1)
        ]
        for name in names
    ]

    def cut(depths: Sequence[int]) -> Design:
        return whole.model_copy(update=dict(zip(names, depths, strict=True)))

    fitting = [d for d in product(*map(set, options)) if not budget.excess(cut(d))]
    largest = [
        d for d in fitting if not any(e != d and all(map(int.__ge__, e, d)) for e in fitting)
    ]
    # Activations gain the most from staying on chip: tables load ahead of their use anyway.
    return [cut(depths).replace() for depths in sorted(largest, reverse=True)[:_SHORTLIST]]


def _general_purpose(array: Array, budget: Budget) -> Design:
    colour_stem = (min(3, array.word_lanes // 8) or 1, 8, 49)
    design = _roomy(array, _unit_counts(array.columns)[-1], budget, _packer(array, [colour_stem]))
    bits = 8192 * (budget.memory_kib or DEFAULT_MEMORY_KIB)
    widths = area.memory_shapes(design)
    block = area.FABRICS[design.family].block_shapes[0][0]
    shares = {
        Memory.ACTIVATIONS: 0.25,
        Memory.WEIGHTS: 0.55,
        Memory.PARAMETERS: 0.1,
        Memory.PROGRAM: 0.02,
    }
    depths = {
        DEPTH_FIELDS[memory]: min(
            MAX_WORDS, block * max(1, int(bits * share / sum(widths[memory]) / block))
        )
        for memory, share in shares.items()
    }
    if budget.backing:
        depths["program_words"] = block
    design = design.replace(**depths, step_words=2 * block, backing=budget.backing)
    if excess := budget.excess(design):
        raise OverBudget(f"array {array} needs {excess}")
    return design
