"""Where each table lives: in its memory for good, or in the backing store until it is needed."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product

from bitmill_hw import isa
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.tasks import Piece, Table, Task
from bitmill_hw.design import Design
from bitmill_hw.frame import Memory

_LOAD_CYCLES = 50


def whole_tables(tasks: Collection[Task]) -> dict[Table, Task]:
    """Return every table of some tasks, once, with the first task that reads it."""
    found: dict[Table, Task] = {}
    for task in tasks:
        for piece in task.pieces:
            for table in task.tables(piece, range(task.kernel.tiles)):
                found.setdefault(table, task)
    return found


def total_words(tables: Collection[Table]) -> Counter[Memory]:
    words: Counter[Memory] = Counter()
    for table in tables:
        words[table.memory] += table.words
    return words


class Allocation:
    """A memory holds all of its tables if it can. Otherwise they take turns in it, a chunk of
    tiles at a time, apart from those of the `pinned` tasks."""

    def __init__(
        self, design: Design, tasks: Sequence[Task], pinned: Collection[Task],
        halved: Collection[Memory],
    ) -> None:  # fmt: skip
        self._halved = halved
        self.design, self._beats = design, isa.machine(design).word_beats
        whole = whole_tables(tasks)
        self.streamed = {x for x, words in total_words(whole).items() if words > design.depth(x)}
        if self.streamed and not design.backing:
            self._refuse(whole)
        kept = total_words(whole_tables(pinned))
        self.room = {memory: design.depth(memory) - kept[memory] for memory in self.streamed}
        """The words in which tables take turns."""
        self._chunks = {
            task: [range(task.kernel.tiles)] if task in pinned else self._cut(task)
            for task in tasks
        }
        self.resident: dict[Table, int] = {}
        self.backed: dict[Table, int] = {}
        """The addresses of tables, in their memories and in the backing store."""
        self.used: Counter[Memory] = Counter()
        self._words: dict[Task, Counter[Memory]] = {}
        self._loads: dict[Task, Counter[Memory]] = {}
        for task in (*pinned, *tasks):
            tables = dict.fromkeys(self._tables(task))
            for table in tables:
                if table in self.resident or table in self.backed:
                    continue
                stays = task in pinned or table.memory not in self.streamed
                where = table.memory if stays else Memory.BACKING
                (self.resident if stays else self.backed)[table] = self.used[where]
                self.used[where] += table.words * (1 if stays else self._beats[table.memory])
            moving = [table for table in tables if table in self.backed]
            self._words[task] = total_words(moving)
            self._loads[task] = Counter(table.memory for table in moving)
        for memory, words in self.used.items():
            if words > design.depth(memory):
                raise limits.short_of(
                    design, memory, tasks[-1].step.layer, words, ", with the layers before it"
                )

    def _tables(self, task: Task) -> Iterator[Table]:
        parts = product(task.pieces, self._chunks[task])
        return (table for part in parts for table, _ in self.reads(task, *part))

    def _uncut(self, task: Task) -> dict[Memory, int]:
        """Return the finisher's tables that fit whole, and so serve every chunk, with a slot's
        words.
        """
        words = task.finish.slot_words().items()
        return {x: y for x, y in words if y * task.finish.slots <= self.room.get(x, math.inf)}

    def reads(self, task: Task, piece: Piece, tiles: range) -> Iterator[tuple[Table, int]]:
        """Yield the tables of some tiles, each with the word at which those tiles start in it."""
        uncut, whole = self._uncut(task), task.tables(piece, range(task.kernel.tiles))
        for ours, all_tiles in zip(task.tables(piece, tiles), whole, strict=True):
            if ours.memory in uncut:
                yield all_tiles, task.slots(tiles).start * uncut[ours.memory]
            else:
                yield ours, 0

    def _refuse(self, whole: dict[Table, Task]) -> None:
        words: Counter[Memory] = Counter()
        for table, task in whole.items():
            words[table.memory] += table.words
            if words[table.memory] > self.design.depth(table.memory):
                note = ", with the layers before it" * (words[table.memory] > table.words)
                raise limits.short_of(
                    self.design, table.memory, task.step.layer, words[table.memory], note
                )

    def _cut(self, task: Task) -> list[range]:
        """Return chunks that fit. A halved memory holds two: one loads while one is in use."""
        tiles = size = task.kernel.tiles
        for piece in task.pieces if self.streamed else ():
            for table in task.tables(piece, range(1)):
                if table.words > self.room.get(table.memory, table.words):
                    taken = self.design.depth(table.memory) - self.room[table.memory]
                    raise limits.short_of(
                        self.design, table.memory, task.step.layer, table.words + taken
                    )
            for memory, words in task.tile_words(piece).items():
                if memory in self.room and memory not in self._uncut(task):
                    room = self.room[memory] // (2 if memory in self._halved else 1)
                    size = min(size, max(1, room // words))
        size = -(-tiles // -(-tiles // size))
        return [range(start, min(start + size, tiles)) for start in range(0, tiles, size)]

    def busiest(self) -> Memory:
        """Return the memory that spends longest on tables which do not fit in it whole."""

        def beats(memory: Memory) -> int:
            words = (x[memory] for x in self._words.values() if x[memory] > self.room[memory])
            return sum(words) * self._beats[memory]

        return max((memory for memory in Memory if memory in self.streamed), key=beats)

    def chunks(self, task: Task) -> list[range]:
        return self._chunks[task]

    def streamed_words(self, tasks: Iterable[Task]) -> dict[Memory, int]:
        words: dict[Memory, int] = {}
        for task in tasks:
            for memory, count in self._words[task].items():
                words[memory] = words.get(memory, 0) + count
        return words

    def traffic(self, tasks: Sequence[Task], bands: int) -> tuple[int, int]:
        """Estimate the cycles that loading takes, for tasks that share some bands, and those of
        them that fall in the first band.

        What fits twice over can load before that.
        """
        total = first = 0
        for memory, words in self.streamed_words(tasks).items():
            room, beats = self.room[memory], self._beats[memory]
            starts = _LOAD_CYCLES * sum(self._loads[task][memory] for task in tasks)
            total += (words * beats + starts) * (bands if words > room else 1)
            first += max(0, min(words, 2 * words - room)) * beats
        return total, first


class Turns:
    """Follows a program, and gives each streamed table the place that has been taken longest."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._present: dict[Memory, dict[Table, int]] = {
            memory: {} for memory in allocation.streamed
        }
        self._next = {memory: allocation.used[memory] for memory in allocation.streamed}

    def keep_together(self, tasks: Iterable[Task]) -> None:
        """Tables that serve many bands must not push one another out as the memory wraps round."""
        allocation = self._allocation
        for memory, words in allocation.streamed_words(tasks).items():
            wraps = self._next[memory] + words > allocation.design.depth(memory)
            if wraps and allocation.room[memory] / 2 < words <= allocation.room[memory]:
                self._next[memory] = allocation.used[memory]

    def place(self, table: Table) -> tuple[int, bool]:
        """Return a table's address, and whether it must be loaded there first."""
        allocation, memory = self._allocation, table.memory
        if table in allocation.resident:
            return allocation.resident[table], False
        present = self._present[memory]
        if table in present:
            return present[table], False
        start = self._next[memory]
        if start + table.words > allocation.design.depth(memory):
            start = allocation.used[memory]
        stop = self._next[memory] = start + table.words
        kept = {x: at for x, at in present.items() if at >= stop or at + x.words <= start}
        self._present[memory] = kept | {table: start}
        return start, True
