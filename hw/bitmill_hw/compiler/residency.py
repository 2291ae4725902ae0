"""Where the tables live: on chip for good if they all fit, or else loaded in turn."""

from collections.abc import Container, Sequence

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


def _chunks(step: Pass, streamed: Sequence[Memory]) -> list[Chunk]:
    """A streamed chunk fills half a memory at most, so that the next can load beside it."""
    design = step.design
    tile_words = {
        Memory.WEIGHTS: max(map(step.weight_words, range(step.tiles))),
        Memory.PARAMETERS: design.drain * step.rounds,
    }
    most = step.tiles
    for memory, words in tile_words.items():
        depth = isa.depth(design, memory)
        if memory in streamed and words:
            # What does not fit is fetched again for each band: small chunks let more of it stay.
            most = min(most, max(1, depth // (2 if words * step.tiles <= depth else 4) // words))
    steps = tables.step_table(step)
    return [
        (run, [tables.weight_table(step, run), tables.parameter_table(step, run), steps])
        for run in step.tile_runs(most)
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


class Tenancy:
    """Tracks which streamed tables are on chip as a program goes on."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self._loaded: dict[Memory, dict[Table, range]] = {m: {} for m in residency.streamed}
        self._used: dict[Table, int] = {}
        self._now = 0

    def fetch(self, table: Table, wanted: Container[Table]) -> tuple[range, list[Transfer]]:
        """A table's words, and the LOAD that must come first if it is not there yet.

        The `wanted` tables will be needed again in the next band.
        """
        memory = table.memory
        home = self._residency.homes[memory][table]
        if memory not in self._loaded:
            return home, []
        loaded, loads = self._loaded[memory], []
        if table not in loaded:
            depth = isa.depth(self._residency.design, memory)
            starts = sorted({0, depth - table.words, *(span.stop for span in loaded.values())})
            places = [range(at, at + table.words) for at in starts if at + table.words <= depth]
            evicted = {
                place: [
                    t
                    for t, span in loaded.items()
                    if span.start < place.stop and place.start < span.stop
                ]
                for place in places
            }
            latest = max(loaded, key=self._used.__getitem__, default=None)
            place = min(places, key=lambda place: self._loss(evicted[place], latest, wanted))
            for other in evicted[place]:
                del loaded[other]
            loaded[table], loads = place, [Transfer(Opcode.LOAD, memory, place, home)]
        self._used[table] = self._now = self._now + 1
        return loaded[table], loads

    def _loss(
        self, evicted: list[Table], latest: Table | None, wanted: Container[Table]
    ) -> tuple[int, ...]:
        """Spare the table in use, so that the load can overlap its work. Then evict what is done
        with, oldest first, and then what has just had its turn, and so is needed last."""
        again = [table for table in evicted if table in wanted]
        ages = [self._used[table] for table in again or evicted]
        return latest in evicted, len(again), -min(ages) if again else max(ages, default=0)
