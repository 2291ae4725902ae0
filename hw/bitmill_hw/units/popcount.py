"""The paired cell and its counter tree.

Both are bit-sliced: a signal holds the same bit of many columns. The logic is the same as a cell
apiece, but it is quick to elaborate, and a simulator evaluates all the columns in one operation.
"""

from collections.abc import Sequence
from functools import cache
from itertools import zip_longest

from amaranth import Cat, Const, Instance, Module, Signal, Value

from bitmill_hw.fabric import Family
from bitmill_hw.units.pipeline import delay, wire

Level = tuple[tuple[int, ...], ...]
"""For each bit weight, the input counts of the counters that one level of a tree applies."""


@cache
def counter_tree(bits: int, family: Family) -> tuple[tuple[Level, ...], ...]:
    """Return the levels that add up all but one of `bits` single bits, grouped into pipeline
    stages.
    """
    widest = 6 if family == "xc7" else 3
    heights = [bits - 1] + [0] * max(1, (bits - 1).bit_length())
    levels = []
    while max(heights) > 1:
        level = []
        for weight, height in enumerate(heights):
            sizes = [widest] * (height // widest)
            if height % widest >= 3:
                sizes.append(5 if height % widest == 5 else 3)
            elif height == 2 and max(heights[:weight], default=0) <= 1:
                sizes.append(2)  # a half adder saves nothing, so it waits for the last carry
            level.append(tuple(sizes))
        for weight, counters in enumerate(level):
            for size in counters:
                heights[weight] -= size
                for carry in range(size.bit_length()):
                    heights[weight + carry] += 1
        heights[-1] = 0  # the sum cannot reach this weight
        levels.append(tuple(level))
    # The paired cell's own level of logic shares the first stage. The last levels are narrow.
    stages = [levels[:2], *(levels[start : start + 3] for start in range(2, len(levels), 3))]
    if len(stages) > 2 and len(stages[-1]) == 1:
        stages[-2:] = [stages[-2] + stages[-1]]
    return tuple(map(tuple, stages))


def paired_products(m: Module, activations: Value, weights: Value, columns: int) -> list[Value]:
    """F for each pair of lanes: ``a0·w0 + a1·w1 = F + a0·a1 − (1−w0)(1−w1)``.

    `activations` holds every ``a0``, then every ``a0 ^ a1``. `weights` holds every ``w1``, then
    every ``~(w0 ^ w1)``, each for all the columns.
    """
    pairs = len(activations) // 2
    products = []
    for pair in range(pairs):
        a0, differ = (activations[lane].replicate(columns) for lane in (pair, pairs + pair))
        w1, agree = (weights.word_select(lane, columns) for lane in (pair, pairs + pair))
        select = a0 ^ w1
        products.append(wire(m, select & differ | ~select & agree, name="f"))
    return products


def _counter(m: Module, bits: Sequence[Value]) -> list[Value]:
    """Return the sum of two to six bits, least significant first."""
    if len(bits) == 2:
        a, b = bits
        return [wire(m, a ^ b, name="sum"), wire(m, a & b, name="carry")]
    if len(bits) == 3:
        a, b, c = bits
        return [wire(m, a ^ b ^ c, name="sum"), wire(m, a & b | c & (a | b), name="carry")]
    columns = len(bits[0])
    inputs = zip_longest("abcdef", bits, fillvalue=Const(0, columns))
    outputs = {name: Signal(columns, name=name) for name in ("ones", "twos", "fours")}
    m.submodules += Instance(
        "bitmill_counter",
        ("p", "COLUMNS", columns),
        *(("i", name, bit) for name, bit in inputs),
        *(("o", name, bit) for name, bit in outputs.items()),
    )
    return list(outputs.values())


def popcount(m: Module, bits: Sequence[Value], family: Family) -> list[tuple[Value, Value]]:
    """Return each column's count of `bits`, one cycle later for each stage of the counter tree.

    A count comes as a number and one more bit, for the carry input of the adder that follows:
    31 bits need only full adders, and 32 would need five half adders more.
    """
    spare, *counted = bits
    columns, width = len(spare), max(1, len(counted).bit_length())
    heaps: list[list[Value]] = [counted] + [[] for _ in range(width - 1)]
    for stage in counter_tree(len(bits), family):
        for level in stage:
            results: list[list[Value]] = [[] for _ in range(width + 2)]
            for weight, (heap, sizes) in enumerate(zip(heaps, level, strict=False)):
                for size in sizes:
                    for carry, bit in enumerate(_counter(m, heap[:size])):
                        results[weight + carry].append(bit)
                    del heap[:size]
            heaps = [heap + new for heap, new in zip(heaps, results, strict=False)]
        heaps = [[delay(m, bit, name="partial") for bit in heap] for heap in heaps]
        spare = delay(m, spare, name="spare")
    digits = [heap[0] if heap else Const(0, columns) for heap in heaps]
    return [(Cat(digit[column] for digit in digits), spare[column]) for column in range(columns)]
