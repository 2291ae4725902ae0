"""Sharing a budget's block RAM out among a design's memories."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from bitmill_hw.fabric import LUT_RAM_WORDS, Area, Fabric, Ram, ram_area
from bitmill_hw.frame import TENSOR_MEMORIES, Memory

_SMALL_SHARE = 0.1
"""Of the blocks: a table that needs no more than this to stay on chip is served before tensors."""
_THRIFT = 0.3
"""How strongly a memory that has few blocks is favoured."""
_TINY_WORDS = 16


class Demand(NamedTuple):
    """A memory's RAMs, whose own depths do not count, and the depths that its models can use."""

    rams: tuple[Ram, ...]
    least: int
    wish: int
    layer: int = 0
    """The depth at which no layer has to load its table again for each band."""


class Allotment(NamedTuple):
    depths: dict[Memory, int]
    in_luts: frozenset[Memory]
    areas: dict[Memory, Area]

    @property
    def area(self) -> Area:
        return sum(self.areas.values(), Area(0))


@cache
def _area(fabric: Fabric, rams: tuple[Ram, ...], depth: int, in_luts: bool) -> Area:
    return sum(
        (ram_area(fabric, ram._replace(depth=depth, in_luts=in_luts)) for ram in rams), Area(0)
    )


def allot(fabric: Fabric, demands: Mapping[Memory, Demand], blocks: float | None) -> Allotment:
    """Share out the RAM.

    Every memory gets its least, even if that is over the budget, and then as much of its wish as
    there is room for. Tensors come before large tables.
    """
    depths = {memory: demand.wish for memory, demand in demands.items()}
    in_luts: set[Memory] = set()

    @cache
    def priced(memory: Memory, depth: int, lut: bool) -> Area:
        return _area(fabric, demands[memory].rams, depth, lut)

    def area(memory: Memory, depth: int = 0, lut: bool = False) -> Area:
        return priced(memory, depth or depths[memory], lut or memory in in_luts)

    def room() -> float:
        return (blocks or 0) - sum(priced(x, y, x in in_luts).blocks for x, y in depths.items())

    def move_to_luts(deepest: int) -> None:
        saved = {
            x: area(x).blocks - area(x, lut=True).blocks
            for x, depth in depths.items()
            if depth <= deepest and fabric.lut_ram_bits
        }
        for memory in sorted(
            filter(saved.get, saved), key=lambda x: area(x, lut=True).luts / saved[x]
        ):
            if room() < 0:
                in_luts.add(memory)

    def grow(memory: Memory, depth: int, most: float) -> bool:
        fits = area(memory, depth).blocks - area(memory).blocks <= most and memory not in in_luts
        depths[memory] = depth if fits else depths[memory]
        return fits

    def spread(memories: list[Memory]) -> None:
        """Deepen the memory that is furthest from its wish and cheapest, again and again."""
        while memories := [x for x in memories if depths[x] < demands[x].wish]:
            memory = min(
                memories, key=lambda x: depths[x] / demands[x].wish * area(x).blocks ** _THRIFT
            )
            step = fabric.block_words * max(1, depths[memory] // (4 * fabric.block_words))
            if not grow(
                memory, min(demands[memory].wish, (depths[memory] // step + 1) * step), room()
            ):
                memories.remove(memory)

    move_to_luts(_TINY_WORDS if blocks is None else 2 * _TINY_WORDS * (1 + fabric.paired))
    if blocks is not None and room() < 0:
        depths |= {x: min(y.least, y.wish) for x, y in demands.items() if x not in in_luts}
        move_to_luts(max(depths.values()))
        for memory in in_luts:
            # The LUTs have these words anyway.
            depths[memory] += -depths[memory] % (LUT_RAM_WORDS * (1 + fabric.paired))
        tables = [memory for memory in demands if memory not in TENSOR_MEMORIES]
        for memory in tables:
            # Room for a second tile lets it load while the first is in use.
            grow(memory, min(demands[memory].wish, 2 * depths[memory]), min(room(), blocks / 5))
        for memory in tables:
            grow(memory, max(depths[memory], demands[memory].layer), min(room(), blocks / 5))
        tables.sort(key=lambda x: area(x, demands[x].wish).blocks - area(x).blocks)
        for memory in tables:
            grow(
                memory,
                demands[memory].wish,
                min(room(), _SMALL_SHARE * blocks),
            )
        spread([memory for memory in demands if memory in TENSOR_MEMORIES])
        for memory in tables:
            grow(memory, demands[memory].wish, room())
        spread(tables)
    for memory, depth in depths.items():
        # One deep bank needs no multiplexer, and often no more blocks than a few shallow ones.
        if area(memory, whole := 1 << (depth - 1).bit_length()).luts < area(memory).luts:
            grow(memory, whole, 0)
    return Allotment(depths, frozenset(in_luts), {memory: area(memory) for memory in depths})
