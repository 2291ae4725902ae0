"""A pass: one trip through the array and the output units. Every layer is one or more."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitmill.model import Affine, Conv, MaxPool, Ternarize, Threshold
from bitmill.model.ops import Padding, Pair
from bitmill_hw.compiler.arithmetic import ONE_HOT, Arithmetic, Grid
from bitmill_hw.compiler.tensors import Tensor
from bitmill_hw.design import Design, ceil_div
from bitmill_hw.isa import Finish


@dataclass(frozen=True)
class Window:
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)


@dataclass(frozen=True, eq=False)
class Pass:
    """Sums over a window, a `finish`, and a max pool.

    Without a `conv`, each channel is summed on its own, through one-hot weights. That is how the
    array also serves average pools, shortcut adds, and steps on a stored tensor.
    """

    layer: str
    source: Tensor
    target: Tensor
    finish: Finish
    window: Window = Window()
    conv: Conv | None = None
    addend: Tensor | None = None
    """Summed with the source, as a second tap."""
    threshold: Threshold | None = None
    affine: Affine | None = None
    ternarize: Ternarize | None = None
    pool: MaxPool | None = None

    @property
    def design(self) -> Design:
        return self.source.design

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.source, self.addend) if self.addend else (self.source,)

    @property
    def writes(self) -> bool:
        return self.finish != Finish.MEASURE

    @property
    def joins_strips(self) -> bool:
        """Whether this is the copy that puts a split tensor together in the array's first row."""
        return self.source.strip is not None and self.target.strip is None

    @property
    def row_wise(self) -> bool:
        """Whether each row of the target needs only the same row of what is read."""
        same_height = self.source.height == self.target.height
        return same_height and self.source_rows(range(2, 4)) == range(2, 4)

    @property
    def pooling(self) -> Window:
        pool = self.pool
        return Window(pool.kernel, pool.stride, pool.padding) if pool else Window()

    @cached_property
    def arithmetic(self) -> Arithmetic:
        weights = Grid.of(self.conv.weights.encoding) if self.conv else ONE_HOT
        if self.conv and self.conv.groups > 1:
            weights = weights.with_zero
        activations = Grid.of(self.source.type.encoding)
        return Arithmetic(activations, weights, any(self.window.padding), self._idle_planes())

    def _idle_planes(self) -> int:
        """Low planes that no threshold looks at. A sign needs only the top one of sixteen."""
        if self.threshold is None or self.conv or self.addend or self.window != Window():
            return 0
        encoding, op = self.source.type.encoding, self.threshold
        codes = -((encoding.low - op.levels[op.steps != 0].astype(np.int64)) // encoding.step)
        looked_at = int(np.bitwise_or.reduce(codes, initial=1 << encoding.bits - 1))
        return (looked_at & -looked_at).bit_length() - 1

    @cached_property
    def tiles(self) -> int:
        return ceil_div(self.target.lanes, self.design.array.columns)

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel) * len(self.reads)

    def source_words(self, tile: int) -> range:
        """The channel words that a tile reads at each tap."""
        array = self.design.array
        if self.conv is None:
            return range(tile // array.slices, tile // array.slices + 1)
        if self.conv.groups == 1:
            return range(self.source.channel_words)
        filters, channels = self.conv.weights.shape[:2]
        first, last = tile * array.columns, min((tile + 1) * array.columns, filters) - 1
        first, last = (index * self.conv.groups // filters for index in (first, last))
        return range(
            first * channels // array.word_lanes, ceil_div((last + 1) * channels, array.word_lanes)
        )

    def tile_runs(self, most: int) -> Iterator[range]:
        """Runs that one nest can walk: part of a word or whole words, with one source range."""
        slices, start = self.design.array.slices, 0
        while start < self.tiles:
            stop, words = min(start + most, self.tiles), self.source_words(start)
            if self.conv and self.conv.groups > 1:
                stop = next((t for t in range(start, stop) if self.source_words(t) != words), stop)
            word_end = (start // slices + 1) * slices
            if stop > word_end:
                stop = word_end if start % slices else stop - stop % slices
            yield range(start, stop)
            start = stop

    def terms(self, tile: int) -> int:
        """The words that a tile multiplies for each pair of planes."""
        if self.source.packed:
            assert self.design.packer is not None
            return ceil_div(self.taps, self.design.packer.taps)
        return self.taps * len(self.source_words(tile))

    def weight_words(self, tile: int) -> int:
        """Of the tile's own: one-hot weights are shared by all passes."""
        return self.terms(tile) * self.arithmetic.weights.bits if self.conv else 0

    @property
    def rounds(self) -> int:
        if self.threshold is None:
            return 1
        return ceil_div(self.threshold.levels.shape[1], self.design.comparators)

    @property
    def planes(self) -> int:
        """That each tile writes."""
        return self.target.planes if self.writes else 1

    @property
    def pieces(self) -> int:
        """A bare sum with more planes than the writer holds is computed once for each piece."""
        return ceil_div(self.planes, self.design.code_bits)

    @property
    def accumulator_bits(self) -> int:
        words = max(self.terms(tile) for tile in range(self.tiles))
        return self.arithmetic.accumulator_bits(words * self.design.array.lanes // 2)

    def source_rows(self, rows: range) -> range:
        """The rows that some rows of the target depend on. They may reach into the padding."""
        if self.joins_strips:
            return range(first := rows.start % self.source.height, first + len(rows))
        for window in self.pooling, self.window:
            first = rows.start * window.stride[0] - window.padding[0]
            span = (window.kernel[0] - 1) * window.dilation[0] + 1
            rows = range(first, first + (len(rows) - 1) * window.stride[0] + span)
        return rows

    @property
    def extent(self) -> int:
        """One more than the largest coordinate or loop count."""
        reach = [
            size + max(self.window.padding) + max(self.pooling.padding)
            for size in self.source.type.shape[1:]
        ]
        return 1 + max(
            *reach, *self.target.type.shape[1:], *self.window.kernel, *self.pooling.kernel
        )


def weight_words(passes: Sequence[Pass]) -> int:
    return sum(step.weight_words(tile) for step in passes for tile in range(step.tiles))


def reload_weights(passes: Sequence[Pass]) -> bool:
    """Whether their weights cannot all be on chip, so that every band would load them again."""
    return weight_words(passes) > passes[0].design.weight_words
