"""Today's design for an older folder: what ``generate --from`` keeps of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from bitmill.model import Model
from bitmill.support.record import Record
from bitmill_hw import area, isa
from bitmill_hw.budget import Budget, OverBudget
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import FORMAT_VERSION, Design, read_stored
from bitmill_hw.frame import MAX_WORDS, TENSOR_MEMORIES, Array, Memory
from bitmill_hw.naming import DEFAULT_NAME
from bitmill_hw.sizing import size_design
from bitmill_hw.sizing.depths import Demand, allot
from bitmill_hw.version1 import DesignVersion1

_LEAST_WORDS = 256


class OlderDesign:
    """The parameters in a design folder of any version."""

    def __init__(self, folder: str | Path) -> None:
        kinds: dict[int, type[Record]] = {1: DesignVersion1, FORMAT_VERSION: Design}
        self._old: DesignVersion1 | Design = read_stored(folder, kinds)[0]
        self.name = DEFAULT_NAME
        if isinstance(self._old, Design):
            self.name, self._old = self._old.name, self._old.replace(name=DEFAULT_NAME)

    @property
    def budget(self) -> Budget:
        """The budget for a core alone, with the same ports."""
        return Budget(self._old.family, bus_bits=self._old.bus_bits, backing=self._old.backing)

    def size_design(
        self, models: Sequence[Model], array: Array | None, budget: Budget, **goal: Any
    ) -> Design:
        """Call `size_design`, but keep the older array and memory where they fit."""
        old = self._old
        budget = replace(budget, needs_backing=budget.needs_backing or bool(old.backing))
        if not models:
            return self._without_models(array, budget)
        goal["latency"] = goal.get("latency") or (isinstance(old, DesignVersion1) and old.split)
        try:
            design = size_design(models, array or old.array, budget, **goal)
        except OverBudget:
            if array:
                raise
            design = size_design(models, None, budget, **goal)
        with suppress(OverBudget, DoesNotFit):
            deeper = self._deepened(design, budget, lambda memory, _: design.depth(memory))
            # Longer addresses make longer instructions, which the program memory may not hold.
            frames = [[compile_model(x, y).frame_cycles for x in models] for y in (deeper, design)]
            if max(frames[0]) <= (goal.get("cycles") or 1.01 * max(frames[1])):
                return deeper
        return design

    def _without_models(self, array: Array | None, budget: Budget) -> Design:
        """Size a design for unknown models, to which units matter more than the array's size."""
        old = self._old
        if not budget.needs_backing:
            budget = replace(budget, backing=None)
        if isinstance(old, Design):
            ports = {name: getattr(budget, name) for name in ("family", "bus_bits", "backing")}
            if (array or old.array) != old.array or ports != {x: getattr(old, x) for x in ports}:
                return size_design((), array or old.array, budget)
            return _within(budget, old)
        arrays = [array] if array else _shrinking(old.array)
        ladders = zip(*(old.stand_ins(x, budget) for x in arrays), strict=True)
        # Tensors can go in bands, but without a backing store the tables must be whole.
        floors = [_least] if budget.backing else [_whole_tables, _least]
        for ladder in ladders:
            for design, floor in product(ladder, floors):
                try:
                    return self._deepened(design, budget, floor)
                except OverBudget as refusal:
                    reason = refusal.reason
        advice = "Give --for MODEL, to leave out the units that it does not need"
        raise OverBudget(f"with the older units, {reason}. {advice}")

    def _deepened(
        self, design: Design, budget: Budget, floor: Callable[[Memory, int], int]
    ) -> Design:
        """Deepen the memories to hold what the older ones did, as far as the budget allows."""
        old, rams, widths = self._old, isa.machine(design).rams, _word_bits(design)
        if isinstance(old, Design):
            had = _word_bits(old)
            wishes = {x: old.depth(x) * had.get(x, 0) / width for x, width in widths.items()}
        else:
            wishes = old.depths(design, widths)
        demands = {}
        for memory, words in wishes.items():
            least = floor(memory, wish := min(math.ceil(words), MAX_WORDS))
            demands[memory] = Demand(tuple(rams[memory]), least, max(least, wish))
        memories = allot(design.fabric, demands, budget.blocks)
        depths = {memory.key: depth for memory, depth in memories.depths.items()}
        in_luts = tuple(sorted(memory.key for memory in memories.in_luts))
        return _within(budget, design.replace(depths=depths, in_luts=in_luts))


def _least(memory: Memory, wish: int) -> int:
    return _LEAST_WORDS


def _whole_tables(memory: Memory, wish: int) -> int:
    return _LEAST_WORDS if memory in TENSOR_MEMORIES else max(_LEAST_WORDS, wish)


def _word_bits(design: Design) -> dict[Memory, int]:
    """Return the bits in a word of one copy of each memory, across its banks."""
    machine = isa.machine(design)
    tensors = {x: design.lanes * y.slots * y.bits for x, y in machine.storages.items()}
    return tensors | {memory: sum(sections) for memory, sections in machine.tables.items()}


def _within(budget: Budget, design: Design) -> Design:
    if refusal := budget.refusal(design.array, area.estimate(design)):
        raise refusal
    return design


def _shrinking(array: Array) -> Iterator[Array]:
    """Yield an array, and then ever smaller ones.

    Rows go first, as they no longer hold whole images.
    """
    rows, columns, lanes = array.rows, array.columns, array.lanes
    while True:
        yield Array(rows=rows, columns=columns, lanes=lanes)
        if rows > 1:
            rows //= 2
        elif lanes > max(16, 2 * columns):
            lanes = 1 << (lanes - 1).bit_length() - 1
        elif columns > 2:
            columns //= 2
        else:
            return
