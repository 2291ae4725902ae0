"""Choosing a design: the fastest that runs the given models within a budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from bitmill.errors import BitmillError
from bitmill.model import Conv, Model
from bitmill_hw import area
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.lowering import lowerings, packable_reader
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import MAX_WORDS, Array, Backing, BusBits, Design, Family, Packer, ceil_div
from bitmill_hw.gateware.memory import tail_words
from bitmill_hw.isa import DEPTH_FIELDS, Memory

DEFAULT_LUTS = 20_000
DEFAULT_MEMORY_KIB = 512
EXTERNAL_MEMORY_BYTES = 1 << 28

_MOST_COMPARATORS = 3
_MOST_PACKED_WORDS = 16
_WIDER_CODES = (4, 8)
"""A bare sum takes a pass for every `code_bits` of it, so more than the least can pay."""
_LEAST_WORDS = 64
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

    def usage(self, design: Design) -> area.Area:
        return area.estimate(design, self.memory_kib)

    def excess(self, design: Design) -> str | None:
        """What the design needs too much of, if anything."""
        used = self.usage(design)
        for name, need, have in (
            ("KiB of block RAM", used.memory_kib, self.memory_kib),
            ("LUTs", used.luts, self.luts),
            ("multipliers", used.multipliers, self.multipliers),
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
        budget = replace(budget, memory_kib=DEFAULT_MEMORY_KIB)
    for model in models:
        _check_weights(model, budget)

    ranked = sorted(_candidates(models, array, budget), key=lambda entry: entry[0])
    # No design is smaller than the same one with the shallowest memories.
    shallow = dict.fromkeys(DEPTH_FIELDS.values(), _LEAST_WORDS)
    least = {design: design.model_copy(update=shallow) for _, design in ranked}
    luts = {design: area.logic_luts(least[design]) for design in least}
    ceiling = budget.luts or (math.inf if array else max(DEFAULT_LUTS, min(luts.values())))
    affordable = [(t, d) for t, d in ranked if luts[d] <= ceiling and not budget.excess(least[d])]
    if not affordable:
        smallest = min(luts, key=lambda design: luts[design])
        raise OverBudget(f"array {smallest.array} needs {budget.excess(least[smallest])}")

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
    return min(good, key=lambda design: budget.usage(design).luts)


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
    words = ceil_div(taps, array.lanes // channels)
    return Packer(channels=channels, bits=bits, taps=ceil_div(taps, words), words=words)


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
    models: Sequence[Model], array: Array | None, budget: Budget
) -> Iterator[tuple[float, Design]]:
    """Designs with the right units, each with the array's cycles for one frame of each model."""
    first_layers = [
        (model.input.shape[0], model.input.encoding.bits, math.prod(conv.kernel))
        for model in models
        if (conv := packable_reader(model))
    ]
    for shape in [array] if array else _shapes(first_layers):
        packer = _packer(shape, first_layers)
        # Bundles of narrow pixels widen the first window, and may use the lanes left over.
        wide = packer and packer.model_copy(update={"taps": shape.lanes // packer.channels})
        roomy = _roomy(shape, _unit_counts(shape.columns)[-1], budget, wide)
        passes = [step for model in models for step in lowerings(model, roomy)[0].passes]
        if packer:
            taps = max((step.taps for step in passes if step.source.packed), default=1)
            packer = packer.model_copy(update={"taps": ceil_div(taps, packer.words)})
        lean = roomy.replace(**_needs(passes), packer=packer)
        codes = [lean.code_bits, *(bits for bits in _WIDER_CODES if bits > lean.code_bits)]
        choices = product(_unit_counts(shape.columns), codes, {1, lean.comparators})
        for units, code_bits, comparators in choices:
            design = lean.replace(units=units, code_bits=code_bits, comparators=comparators)
            batch = sum(lowerings(model, design)[0].array_cycles for model in models)
            for rows in [array.rows] if array else range(1, 7):
                taller = Array(rows=rows, columns=shape.columns, lanes=shape.lanes)
                yield batch / rows, design.replace(array=taller)


def _needs(passes: Sequence[Pass]) -> dict[str, int]:
    widths = [limits.widths_needed(step) for step in passes]
    thresholds = (step.target.type.encoding.count - 1 for step in passes if step.threshold)
    comparators = min(max(thresholds, default=1), _MOST_COMPARATORS)
    return {name: max(w[name] for w in widths) for name in widths[0]} | {"comparators": comparators}


def _frame_cycles(models: Sequence[Model], design: Design) -> float:
    return sum(compile_model(model, design).frame_cycles for model in models)


def _with_memories(models: Sequence[Model], design: Design, budget: Budget) -> tuple[Design, float]:
    """Memories that hold everything if the budget allows, or else the best share of it."""
    fabric = area.FABRICS[design.family]
    block = fabric.block_shapes[0][0]
    programs = [compile_model(model, design) for model in models]
    used = {memory: max(program.words_used(memory) for program in programs) for memory in Memory}
    backing = {"backing": budget.backing, "program_words": block}
    always = backing if budget.needs_backing else {}
    options = {memory: _depths(used[memory], fabric) for memory in Memory}
    # A retrained network may need twice the thresholds, if a PReLU's slope turns negative.
    spare = 2 * used[Memory.PARAMETERS]
    options[Memory.PARAMETERS] += _depths(spare, fabric)
    if always:
        options[Memory.PROGRAM] = [block]
    shapes, room = area.rams(design), budget.memory_kib

    def costs(depths: dict[Memory, int]) -> tuple[float, bool, int]:
        sized = {m: [ram._replace(depth=depths[m]) for ram in shapes[m]] for m in Memory}
        taken = area.place_memories(fabric, sized, room)
        over = max(0, taken.memory_kib - room) if room is not None else 0
        return over, depths[Memory.PARAMETERS] < spare, taken.luts

    def with_depths(depths: dict[Memory, int]) -> Design:
        return design.replace(**{DEPTH_FIELDS[m]: depths[m] for m in Memory} | always)

    choices = [
        dict(zip(options, depths, strict=True))
        for depths in product(*map(dict.fromkeys, options.values()))
    ]
    priced = [(costs(depths), depths) for depths in choices]
    for order in (lambda x: x[0]), (lambda x: x[0][::2]):  # then without insisting on the spare
        whole = with_depths(min(priced, key=order)[1])
        if not budget.excess(whole):
            return whole, _frame_cycles(models, whole)
    refusal, whole = f"array {design.array} needs {budget.excess(whole)}", with_depths(choices[0])
    if budget.backing:
        whole = whole.replace(**backing)
        for tiled in _shares(whole, used[Memory.STEPS], budget):
            try:
                return tiled, _frame_cycles(models, tiled)
            except DoesNotFit as error:
                refusal = error.reason(f"array {design.array} within this budget").rstrip(".")
    raise OverBudget(refusal)


def _depths(words: int, fabric: area.Fabric) -> list[int]:
    """Roomiest first. Only a power of two needs no multiplexer behind the blocks."""
    block = fabric.block_shapes[0][0]
    depths = [max(block, 1 << (words - 1).bit_length()), ceil_div(words, block) * block]
    exact = max(_LEAST_WORDS, ceil_div(words, area.LUT_RAM_WORDS) * area.LUT_RAM_WORDS)
    fits_luts = fabric.lut_ram_bits and (exact < block or tail_words(exact))
    return [*depths, exact] if fits_luts else depths


def _shares(whole: Design, steps: int, budget: Budget) -> list[Design]:
    """Ways to cut the memories down to the budget, in which none could be doubled."""
    fabric = area.FABRICS[whole.family]
    block = fabric.block_shapes[0][0]
    names = ("activation_words", "weight_words", "parameter_words")
    options = [
        {block << n for n in range((getattr(whole, name) // block).bit_length())} for name in names
    ]
    # With a backing store the small memories are only windows, and may as well be in LUTs.
    small: list[dict[str, int]] = [{}]
    if fabric.lut_ram_bits:
        options[-1].add(2 * _LEAST_WORDS)
        small.append({"program_words": _LEAST_WORDS, "step_words": _depths(steps, fabric)[-1]})

    fitting: dict[tuple[int, ...], Design] = {}
    for depths, rest in product(product(*options), small):
        cut = whole.model_copy(update=dict(zip(names, depths, strict=True)) | rest)
        if depths not in fitting and not budget.excess(cut):
            fitting[depths] = cut
    largest = [
        d for d in fitting if not any(e != d and all(map(int.__ge__, e, d)) for e in fitting)
    ]
    # Activations gain the most from staying on chip: tables load ahead of their use anyway.
    return [fitting[depths].replace() for depths in sorted(largest, reverse=True)[:_SHORTLIST]]


def _general_purpose(array: Array, budget: Budget) -> Design:
    colour_stem = (min(3, array.word_lanes // 8) or 1, 8, 49)
    design = _roomy(array, _unit_counts(array.columns)[-1], budget, _packer(array, [colour_stem]))
    block = area.FABRICS[design.family].block_shapes[0][0]
    depths = dict.fromkeys(DEPTH_FIELDS.values(), block) | {"step_words": 2 * block}
    design = design.replace(**depths, backing=budget.backing)
    if excess := budget.excess(design):
        raise OverBudget(f"array {array} needs {excess}")
    budget = replace(budget, memory_kib=budget.memory_kib or DEFAULT_MEMORY_KIB)
    shares = {Memory.ACTIVATIONS: 25, Memory.WEIGHTS: 55, Memory.PARAMETERS: 10}
    if not budget.backing:
        shares[Memory.PROGRAM] = 2
    while shares:
        rams = area.rams(design)
        memory = min(shares, key=lambda m: sum(r.depth * r.bits for r in rams[m]) / shares[m])
        depth = 2 * rams[memory][0].depth
        doubled = design.model_copy(update={DEPTH_FIELDS[memory]: depth})
        if depth > MAX_WORDS or budget.excess(doubled):
            del shares[memory]
        else:
            design = doubled.replace()
    return design
