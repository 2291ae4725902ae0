"""Sharing a budget's block RAM among a design's memories."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, islice, product

from bitmill.model import Model
from bitmill_hw import area, isa
from bitmill_hw.budget import DEFAULT_MEMORY_KIB, Budget, OverBudget
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import compile_model, smallest_program
from bitmill_hw.design import MAX_WORDS, Design, ceil_div
from bitmill_hw.isa import DEPTH_FIELDS, Memory

LEAST_WORDS = 64
_MOST_LUTS_AS_RAM = 3_000
"""In one memory. More would be slow, and hard to route."""
_SHARES_TRIED = 3

Depths = dict[Memory, int]


def fitted(models: Sequence[Model], design: Design, budget: Budget) -> tuple[Design, float]:
    """Memories that hold everything if the budget allows, or else the best share of it.

    Returns the design, and its cycles for one frame of each model.
    """
    block = area.FABRICS[design.family].block_shapes[0][0]
    paged = {"backing": budget.backing, "program_words": block}
    for plan in (compile_model,) if budget.backing else (compile_model, smallest_program):
        programs = [plan(model, design) for model in models]
        used = {memory: max(x.words_used(memory) for x in programs) for memory in Memory}
        if budget.needs_backing:
            used[Memory.PROGRAM] = block
        for depths in _holding(used, design, budget):
            whole = _with_depths(design, depths).replace(**paged if budget.needs_backing else {})
            if not budget.refuses(whole):
                return whole, _frame_cycles(models, whole)
    whole = _spilled(whole, budget)
    if not (refusal := budget.refuses(whole)):
        return whole, _frame_cycles(models, whole)
    if budget.backing:
        roomiest = {memory: _depths(design, memory, used[memory])[0] for memory in Memory}
        whole = _with_depths(design, roomiest).replace(**paged)
        for tiled in islice(_shares(whole, used[Memory.STEPS], budget), _SHARES_TRIED):
            try:
                return tiled, _frame_cycles(models, tiled)
            except DoesNotFit as error:
                reason = error.reason(f"array {design.array} within this budget").rstrip(".")
                refusal = OverBudget(reason, refusal.overshoot)
    raise refusal


def fits_luts(fabric: area.Fabric, rams: Iterable[area.Ram]) -> bool:
    return fabric.lut_ram_bits > 0 and sum(map(fabric.ram_luts, rams)) <= _MOST_LUTS_AS_RAM


def _spilled(design: Design, budget: Budget) -> Design:
    """With whole memories moved into LUTs, to come within the budget or as near as can be."""
    fabric = area.FABRICS[design.family]
    small = [memory.name for memory, rams in area.rams(design).items() if fits_luts(fabric, rams)]
    moves = chain(*(combinations(small, count) for count in range(len(small) + 1)))

    def cost(option: Design) -> tuple[float, int]:
        refusal = budget.refusal(option.array, used := area.estimate(option))
        return refusal.overshoot if refusal else 0, used.luts

    return min((design.replace(in_luts=names) for names in moves), key=cost)


def _frame_cycles(models: Sequence[Model], design: Design) -> float:
    return sum(compile_model(model, design).frame_cycles for model in models)


def _with_depths(design: Design, depths: Depths) -> Design:
    return design.replace(**{DEPTH_FIELDS[memory]: depth for memory, depth in depths.items()})


def _pricing(design: Design, budget: Budget) -> Callable[[Depths], tuple[float, int]]:
    """A function that gives the KiB of blocks past the budget, and the memories' LUTs."""
    fabric, shapes, room = area.FABRICS[design.family], area.rams(design), budget.memory_kib

    def price(depths: Depths) -> tuple[float, int]:
        sized = (ram._replace(depth=depths[m]) for m in Memory for ram in shapes[m])
        taken = sum((area.ram_area(fabric, ram) for ram in sized), area.Area(0, 0, 0, 0))
        return 0 if room is None else max(0, taken.memory_kib - room), taken.luts

    return price


def _holding(used: Depths, design: Design, budget: Budget) -> list[Depths]:
    """The cheapest depths that hold the words `used`: first with thresholds to spare, then any."""
    price = _pricing(design, budget)
    options = {memory: _depths(design, memory, used[memory]) for memory in Memory}
    # A retrained network may need twice the thresholds, if a PReLU's slope turns negative.
    spare = 2 * used[Memory.PARAMETERS]
    options[Memory.PARAMETERS] += _depths(design, Memory.PARAMETERS, spare)
    choices = [
        dict(zip(options, depths, strict=True))
        for depths in product(*map(dict.fromkeys, options.values()))
    ]
    choices.sort(key=price)
    return [next(x for x in choices if x[Memory.PARAMETERS] >= spare), choices[0]]


def _depths(design: Design, memory: Memory, words: int) -> list[int]:
    """Roomiest first. Only a power of two needs no multiplexer behind the blocks."""
    fabric = area.FABRICS[design.family]
    block = fabric.block_shapes[0][0]
    depths = [max(block, 1 << (words - 1).bit_length()), ceil_div(words, block) * block]
    exact = max(LEAST_WORDS, ceil_div(words, area.LUT_RAM_WORDS) * area.LUT_RAM_WORDS)
    shapes = (ram._replace(depth=fabric.lut_words(exact)) for ram in area.rams(design)[memory])
    return [*depths, exact] if fabric.lut_words(exact) and fits_luts(fabric, shapes) else depths


def _shares(whole: Design, steps: int, budget: Budget) -> Iterator[Design]:
    """Ways to cut the memories down to the budget, in which none could be doubled."""
    fabric = area.FABRICS[whole.family]
    block = fabric.block_shapes[0][0]
    memories = Memory.ACTIVATIONS, Memory.WEIGHTS, Memory.PARAMETERS
    price = _pricing(whole, budget)
    options = [
        {block << n for n in range((isa.depth(whole, m) // block).bit_length())} for m in memories
    ]
    # With a backing store the small memories are only windows, and may as well be in LUTs.
    small: list[Depths] = [{}]
    if fabric.lut_ram_bits:
        options[-1].add(2 * LEAST_WORDS)
        small.append(
            {Memory.PROGRAM: LEAST_WORDS, Memory.STEPS: _depths(whole, Memory.STEPS, steps)[-1]}
        )

    # Activations gain the most from staying on chip: tables load ahead of their use anyway.
    found: list[tuple[int, ...]] = []
    for sizes, rest in product(sorted(product(*options), reverse=True), small):
        depths = dict(zip(memories, sizes, strict=True)) | rest
        depths = {memory: isa.depth(whole, memory) for memory in Memory} | depths
        if any(all(map(int.__ge__, other, sizes)) for other in found) or price(depths)[0]:
            continue
        if not budget.refuses(cut := _with_depths(whole, depths)):
            found.append(sizes)
            yield cut


def largest(design: Design, budget: Budget) -> Design:
    """For no model in particular: memories as large as the budget allows, in fixed proportions."""
    block = area.FABRICS[design.family].block_shapes[0][0]
    depths = dict.fromkeys(DEPTH_FIELDS.values(), block) | {"step_words": 2 * block}
    design = design.replace(**depths, backing=budget.backing)
    if refusal := budget.refuses(design):
        raise refusal
    budget = replace(budget, memory_kib=budget.memory_kib or DEFAULT_MEMORY_KIB)
    shares = {Memory.ACTIVATIONS: 25, Memory.WEIGHTS: 55, Memory.PARAMETERS: 10}
    if not budget.backing:
        shares[Memory.PROGRAM] = 2
    while shares:
        rams = area.rams(design)
        memory = min(shares, key=lambda m: sum(r.depth * r.bits for r in rams[m]) / shares[m])
        depth = 2 * rams[memory][0].depth
        doubled = design.model_copy(update={DEPTH_FIELDS[memory]: depth})
        if depth > MAX_WORDS or budget.refuses(doubled):
            del shares[memory]
        else:
            design = doubled.replace()
    return design
