"""A step on a design: its pieces, its tables and its cycles."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from bitmill_hw import isa
from bitmill_hw.compiler import windows
from bitmill_hw.compiler.collisions import Pace
from bitmill_hw.compiler.finishing import Finish
from bitmill_hw.compiler.kernels import KERNELS, Bits
from bitmill_hw.compiler.packing import columns_to_bits, to_beats
from bitmill_hw.compiler.steps import Held, Run, Step
from bitmill_hw.compiler.tensors import Banked, place
from bitmill_hw.design import Design
from bitmill_hw.frame import Memory
from bitmill_hw.units.affine import LOOKUP_WORDS
from bitmill_hw.units.sequencer import Engine
from bitmill_hw.units.unit import Unit

_WEIGHTS = {
    Memory.CODES: Memory.BIT_WEIGHTS,
    Memory.BYTES: Memory.BYTE_WEIGHTS,
    Memory.VALUES: Memory.VECTOR_WEIGHTS,
}


@dataclass(frozen=True)
class Table:
    """Words of a table memory. Tables with the same `key` have the same contents."""

    memory: Memory
    key: Hashable
    words: int
    contents: Callable[[], bytes] = field(compare=False)


class Piece(NamedTuple):
    """A part of a step's result that one instruction can cover."""

    rows: Run
    sweep: windows.Sweep


class Task:
    def __init__(self, step: Step, design: Design) -> None:
        self.step, self.design = step, design
        self.kernel = KERNELS[step.memory](step, design)
        self.finish = Finish(self.kernel)
        self.tile_slots = self.kernel.tile // design.channels
        self.pieces = [Piece(*x) for x in product(step.rows, windows.sweeps(step, design.rows))]
        apart = step.memory == Memory.BYTES and design.byte_core and design.byte_core.concurrent
        self.engine = Engine.BYTES if apart else Engine.COMPUTE
        self.taps = Memory.BYTE_TAPS if apart else Memory.TAPS
        self.weights = _WEIGHTS[step.memory]
        self._contents: dict[Hashable, bytes] = {}

    def needs(self) -> dict[str, Unit]:
        return {self.kernel.unit: self.kernel.needs(), **self.finish.needs()}

    def products(self, piece: Piece) -> int:
        """Return the steps of the loop nest in one tile."""
        planes = self.kernel.planes
        return self.kernel.terms(piece.rows, piece.sweep.run) * planes[0] * planes[1]

    def slots(self, tiles: range) -> range:
        return range(
            tiles.start * self.tile_slots, min(tiles.stop * self.tile_slots, self.finish.slots)
        )

    @property
    def shares_port(self) -> bool:
        """Whether its core and the finisher both read the value memory."""
        return self.step.other is not None and self.step.memory == Memory.VALUES

    @cached_property
    def work(self) -> tuple[int, int, int]:
        """The cycles of its core, those of the finisher, and those of the two together."""
        tiles, rounds = self.kernel.tiles, self.finish.rounds
        full, last = self.tile_slots * rounds, len(self.slots(range(tiles - 1, tiles))) * rounds
        core = finisher = both = 0
        for piece in self.pieces:
            count, products = (
                piece.rows.count * piece.sweep.count * self.finish.pool,
                self.products(piece),
            )
            core += count * tiles * products
            finisher += count * self.finish.slots * rounds
            products += full * self.shares_port
            both += count * ((tiles - 1) * max(products, full) + max(products, last))
        return core, finisher, both

    @cached_property
    def pace(self) -> Pace:
        """The cycles of its average tile."""
        pixels = sum(piece.rows.count * piece.sweep.count for piece in self.pieces)
        tiles = pixels * self.finish.pool * self.kernel.tiles
        return Pace(round(self.work[2] / tiles), round(self.work[1] / tiles))

    def tile_words(self, piece: Piece) -> dict[Memory, int]:
        """Return the words that each tile has of its own, in each table memory."""
        runs = piece.rows, piece.sweep.run
        words = {
            memory: count * min(self.tile_slots, self.finish.slots)
            for memory, count in self.finish.slot_words().items()
        }
        if count := self.kernel.weight_words(*runs):
            words[self.weights] = count
        if self.kernel.own_taps:
            words[self.taps] = self.kernel.terms(*runs) * self.finish.pool
        return words

    def tables(self, piece: Piece, tiles: range) -> Iterator[Table]:
        """Yield what an instruction for some tiles of a piece reads."""
        kernel, finish, slots, runs = (
            self.kernel,
            self.finish,
            self.slots(tiles),
            (piece.rows, piece.sweep.run),
        )
        builders = {
            Memory.AFFINES: finish.affines,
            Memory.THRESHOLDS: finish.thresholds,
            Memory.BORDERS: finish.borders,
        }
        for memory, count in finish.slot_words().items():
            yield self._part(memory, None, builders[memory], slots, count)
        if count := kernel.weight_words(*runs):
            yield self._part(
                self.weights,
                (runs[0].weights, runs[1].weights),
                partial(kernel.weights, *runs),
                tiles,
                count,
            )
        if finish.looks_up:
            yield self._part(Memory.LOOKUPS, None, finish.lookups, range(1), LOOKUP_WORDS)
        source, sweep = self.step.source, piece.sweep
        geometry = (
            tuple((run.taps, run.pool) for run in runs),
            piece.rows.origin,
            sweep.origin,
            sweep.shift,
        )
        key = (
            self.step.memory,
            source.type.shape[0::2],
            source.span,
            geometry,
            kernel.own_taps and (self, tiles),
        )
        tiles = tiles if kernel.own_taps else range(1)
        words = kernel.terms(*runs) * finish.pool * len(tiles)
        yield Table(
            self.taps,
            key,
            words,
            lambda: to_beats([self._taps(piece, tiles)], self.design.bus_bits),
        )

    def _part(
        self,
        memory: Memory,
        kind: Hashable,
        build: Callable[[], list[Bits]],
        units: range,
        count: int,
    ) -> Table:
        """Return the words of some tiles or slots, out of a table that is built once."""

        def contents() -> bytes:
            if (memory, kind) not in self._contents:
                self._contents[memory, kind] = to_beats(build(), self.design.bus_bits)
            size = count * isa.machine(self.design).word_beats[memory] * self.design.bus_bits // 8
            return self._contents[memory, kind][units.start * size : units.stop * size]

        return Table(memory, (self, kind, units), len(units) * count, contents)

    def _taps(self, piece: Piece, tiles: range) -> Bits:
        design, source, (rows, sweep) = self.design, self.step.source, piece
        nest, layout = (
            isa.machine(design).nests[self.engine],
            Banked(design, Held(source, self.step.memory)),
        )

        @cache
        def locate(x: int) -> tuple[int, int, int]:
            bank, position = place(x + sweep.shift, source.span, design.rows)
            return position * layout.pixel, position % source.span, bank

        entries = []
        for tile in tiles:
            taps = self.kernel.taps(rows, sweep.run, tile)
            for down, across in product(rows.pool, sweep.run.pool):
                for tap in taps:
                    y, x = rows.origin + down + tap.y, sweep.origin + across + tap.x
                    offset, phase, bank = locate(x)
                    entries.append(
                        (y * layout.line + offset + tap.word, y, x, phase, bank, tap.part)
                    )
        fields = dict(
            zip(("offset", "y", "x", "phase", "bank", "part"), np.array(entries).T, strict=True)
        )
        groups = isa.machine(design).storages[self.step.memory].groups
        bits = columns_to_bits(nest.tap, fields).reshape(len(entries) // groups, -1)
        return np.pad(bits, ((0, 0), (0, nest.sections[0] - bits.shape[1])))
