"""Where the tables live: on chip for good if they all fit, or else loaded in turn."""

from collections.abc import Iterator, Sequence

from bitmill_hw import isa
from bitmill_hw.compiler import limits, tables
from bitmill_hw.compiler.instructions import Transfer
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.compiler.tables import Table
from bitmill_hw.design import Design, ceil_div
from bitmill_hw.isa import Memory, Opcode

TABLE_MEMORIES = (Memory.WEIGHTS, Memory.PARAMETERS, Memory.STEPS)

Chunk = tuple[range, list[Table]]
"""The tiles that one instruction covers, and the tables that it needs."""


def tile_runs(step: Pass, most: int) -> Iterator[range]:
    """Runs that one loop nest can walk: part of a word or whole words, with one source range."""
    slices, start = step.design.array.slices, 0
    while start < step.tiles:
        stop, words = min(start + most, step.tiles), step.source_words(start)
        if step.conv and step.conv.groups > 1:
            stop = next((t for t in range(start, stop) if step.source_words(t) != words), stop)
        word_end = (start // slices + 1) * slices
        if stop > word_end:
            stop = word_end if start % slices else stop - stop % slices
        yield range(start, stop)
        start = stop


def _chunks(step: Pass, streamed: Sequence[Memory]) -> list[Chunk]:
    """A streamed chunk fills half a memory at most, so that the next can load beside it."""
    design = step.design
    tile_words = {
        Memory.WEIGHTS: max(map(step.weight_words, range(step.tiles))),
        Memory.PARAMETERS: design.drain * step.rounds,
    }
    most = min(
        (
            max(1, isa.depth(design, memory) // 2 // words)
            for memory, words in tile_words.items()
            if memory in streamed and words
        ),
        default=step.tiles,
    )
    steps = tables.step_table(step)
    return [
        (run, [tables.weight_table(step, run), tables.parameter_table(step, run), steps])
        for run in tile_runs(step, most)
    ]


class Residency:
    """Gives every table a home.

    Attributes
    ----------
    chunks : dict
        For each pass, its instructions' tiles and tables.
    homes : dict
        For each memory, its tables' addresses: in words there, or in beats of the backing store
        if it is among `streamed`.
    backing_end : int
        The first beat after the streamed tables.
    """

    def __init__(self, design: Design, passes: Sequence[Pass]) -> None:
        self.design = design
        self.streamed: list[Memory] = []
        self._lay_out(passes)
        overfull = [m for m in TABLE_MEMORIES if self.words(m) > isa.depth(design, m)]
        if overfull and design.backing:
            self.streamed = overfull
            self._lay_out(passes)
        for step, chunks in self.chunks.items():
            for table in (table for _, needed in chunks for table in needed):
                memory, resident = table.memory, table.memory not in self.streamed
                words = self.homes[memory][table].stop if resident else table.words
                if words > isa.depth(design, memory):
                    note = ", with the layers before it" if words > table.words else ""
                    raise limits.short_of(design, memory, step.layer, words, note)

    def words(self, memory: Memory) -> int:
        return sum(table.words for table in self.homes[memory])

    def _lay_out(self, passes: Sequence[Pass]) -> None:
        design = self.design
        self.chunks = {step: _chunks(step, self.streamed) for step in passes}
        every = dict.fromkeys(
            table for chunks in self.chunks.values() for _, needed in chunks for table in needed
        )
        self.homes: dict[Memory, dict[Table, range]] = {}
        self.backing_end = 0
        for memory in TABLE_MEMORIES:
            streamed = memory in self.streamed
            address, scale = (
                (self.backing_end, isa.word_beats(design, memory)) if streamed else (0, 1)
            )
            self.homes[memory] = {}
            for table in (table for table in every if table.memory == memory):
                self.homes[memory][table] = range(address, address + table.words * scale)
                address += table.words * scale
            if streamed:
                self.backing_end = whole_words(design, address)


def whole_words(design: Design, beats: int) -> int:
    """Round up to what can pass through the activation memory."""
    word = isa.word_beats(design, Memory.ACTIVATIONS)
    return ceil_div(beats, word) * word


class Rings:
    """Tracks which streamed tables are on chip as a program goes on."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self._loaded: dict[Memory, dict[Table, range]] = {m: {} for m in residency.streamed}
        self._next = dict.fromkeys(residency.streamed, 0)

    def fetch(self, table: Table) -> tuple[range, list[Transfer]]:
        """A table's words, and the LOAD that must come first if it is not there yet."""
        memory = table.memory
        home = self._residency.homes[memory][table]
        if memory not in self._loaded:
            return home, []
        if table in self._loaded[memory]:
            return self._loaded[memory][table], []
        depth, start = isa.depth(self._residency.design, memory), self._next[memory]
        start = start if start + table.words <= depth else 0
        words = range(start, start + table.words)
        self._next[memory] = words.stop
        self._loaded[memory] = {
            other: span
            for other, span in self._loaded[memory].items()
            if span.stop <= words.start or words.stop <= span.start
        } | {table: words}
        return words, [Transfer(Opcode.LOAD, memory, words, home)]
