"""The loop nest of every layer: a source's tiles, then stages, pooling and stores, fused."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value, Variable
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.program import Linker
from bitmill.cpu.codegen.shared_loops import shared_rows
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.epilogue import PerChannel, Stage
from bitmill.cpu.kernels.layout import Layout, Pixel, Values
from bitmill.model import MaxPool

_UNROLLED = 4

Finish = Callable[[Values, Offset, Pixel], None]
Preparation = tuple[str, Callable[[Function], None]]
"""A name, and what writes a kernel."""


class Source(ABC):
    """Where a layer's values come from."""

    shape: tuple[int, int, int]
    lanes: int
    """The channels in a block."""
    tile: int = 1
    """The most pixels that it takes at once."""
    stripe: int = 1
    """The blocks that it computes together."""
    prepares_privately = False
    """Whether each thread runs the preparations for itself, into private buffers."""

    def absorb(self, gain: NDArray[Any], offset: NDArray[Any]) -> bool:
        """Give ``gain * value + offset`` for each channel from now on, if that costs less here."""
        return False

    def preparations(self) -> list[Preparation]:
        """Return the kernels that run before it."""
        return []

    def begin(self, code: Function, stripe: Offset) -> None:  # noqa: B027
        """Write what runs before each stripe."""

    def blocks(self, code: Function, stripe: Offset, row: Pixel) -> Iterator[Offset]:
        """Write what runs before each row, and loop over the stripe's blocks."""
        yield stripe

    @abstractmethod
    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> Iterable[Value]:
        """Compute a vector for each pixel: neighbours in a row, or a pixel of each sample."""


@dataclass
class Result:
    """A layer's stages, where to store its tensor, and the layers that carry on from registers."""

    stages: list[Stage]
    layouts: list[Layout]
    followers: list["Result"]

    def finish(self, x: Values, block: Offset, pixel: Pixel, skip: int = 0) -> None:
        for stage in self.stages[skip:]:
            x = stage(x, block, pixel)
        for layout in self.layouts:
            layout.store(block, pixel, x)
        for follower in self.followers:
            follower.finish(x, block, pixel)

    def clear_margins(self, code: Function) -> None:
        for layout in self.layouts:
            layout.clear_margins(code)
        for follower in self.followers:
            follower.clear_margins(code)


def tile_runs(extent: int, largest: int) -> list[range]:
    """Cover `extent` with the fewest tiles: a run of one size, and a run of the next smaller."""
    count = -(-extent // largest)
    size, larger = divmod(extent, count)
    middle = larger * (size + 1)
    return [run for run in (range(0, middle, size + 1), range(middle, extent, size)) if run]


def tiles(code: Function, extent: int, largest: int) -> Iterator[list[Offset]]:
    for run in tile_runs(extent, largest):
        for first in code.loop(run.start, run.stop, run.step):
            yield [first + k for k in range(run.step)]


def write_layer(
    linker: Linker, name: str, source: Source, result: Result, pool: MaxPool | None, samples: int
) -> None:
    """Write a layer's kernels."""
    for step, write in source.preparations():
        with linker.kernel(f"{name} ({step})", source.prepares_privately) as code:
            write(code)
    with linker.kernel(name) as code:
        sweep(code, source, result, pool, samples)


def sweep(
    code: Function, source: Source, result: Result, pool: MaxPool | None, samples: int
) -> None:
    """Write a layer's loops. Stripes are outermost, so that their weights stay in cache."""
    channels, height, width = source.shape
    result.clear_margins(code)
    pooling = _Pooling(code, source, result, pool) if pool else None
    stripes = -(-channels // (source.stripe * source.lanes))
    for stripe, start, stop in shared_rows(code, stripes, pooling.rows if pooling else height):
        source.begin(code, stripe)
        if height == width == 1 and source.tile > 1 and not pooling:
            for tile in tiles(code, samples, source.tile):
                pixels = [Pixel(sample, 0, 0) for sample in tile]
                _finish_tile(code, source, stripe, pixels, result.finish)
            continue
        for sample in code.loop(0, samples):
            if pooling:
                pooling.image(stripe, sample, start, stop)
                continue
            for y in code.loop(start, stop):
                for block in source.blocks(code, stripe, Pixel(sample, y, 0)):
                    for pixels in _row(code, source, sample, y):
                        _finish_tile(code, source, block, pixels, result.finish)


def _finish_tile(
    code: Function, source: Source, block: Offset, pixels: Sequence[Pixel], finish: Finish
) -> None:
    for pixel, vector in zip(pixels, source.produce(code, block, pixels), strict=True):
        finish(Values(vector), block, pixel)


def _row(code: Function, source: Source, sample: Offset, y: Offset) -> Iterator[list[Pixel]]:
    for tile in tiles(code, source.shape[2], source.tile):
        yield [Pixel(sample, y, x) for x in tile]


class _Pooling:
    """A max pool over a ring of rows. Monotone stages wait until after it, where there is less."""

    def __init__(self, code: Function, source: Source, result: Result, pool: MaxPool) -> None:
        self._code, self._source, self._result, self._pool = code, source, result, pool
        channels, height, width = source.shape
        self.rows = (sum(pool.padding[::2]) + height - pool.kernel[0]) // pool.stride[0] + 1
        smallest = np.zeros(channels, bool) if pool.minimum is None else pool.minimum
        self._early = len(result.stages)
        while self._early and (falling := result.stages[self._early - 1].falling) is not None:
            smallest = smallest ^ falling
            self._early -= 1
        # Inverting every bit reverses the order, so a minimum is a maximum between two inversions.
        self._inversion = PerChannel(-smallest.astype(int), source.lanes)
        self._pitch = pool.padding[1] + width + pool.padding[3]
        self._lowest = code.literal(Type(32, source.lanes), -(2**31))
        self._bits = 32
        slots = pool.kernel[0] * source.stripe
        self._ring = Buffer((slots * self._pitch + pool.stride[1]) * source.lanes * 4, private=True)
        for row in code.loop(0, slots):
            for start, stop in (-pool.padding[1], 0), (width, width + pool.padding[3]):
                for x in code.loop(start, stop):
                    code.store(self._lowest, self._at(row, x))

    def _at(self, slot: Offset, x: Offset) -> Pointer:
        position = slot * self._pitch + x + self._pool.padding[1]
        return self._ring.at(position * (self._source.lanes * 4))

    def _slot(self, y: Offset) -> Offset:
        """Locate a row in the ring. Padding reads the nearest real row, which the window holds."""
        y = self._code.clamp(y, 0, self._source.shape[1] - 1)
        return self._code.index(self._code.scalar(y) % self._pool.kernel[0])

    def _invert(self, x: Value, block: Offset) -> Value:
        return x ^ self._inversion.load(self._code, block) if self._inversion.used else x

    def _keep(self, slot: Offset, x: Values, block: Offset, pixel: Pixel) -> None:
        for stage in self._result.stages[: self._early]:
            x = stage(x, block, pixel)
        self._bits = x.vector.type.bits
        self._code.store(self._invert(x.vector.resize(32), block), self._at(slot, pixel.x))

    def image(self, stripe: Offset, sample: Offset, start: Offset, end: Offset) -> None:
        """Compute the pooled rows from `start` to `end`."""
        code, pool, source = self._code, self._pool, self._source
        _, height, width = source.shape
        # How many windows are whole once the row has reached each column.
        reached = np.append(np.arange(1, width) + pool.padding[1], self._pitch)
        whole = OffsetTable(code, ((reached - pool.kernel[1]) // pool.stride[1] + 1).clip(0))
        done = Variable(code.scalar(0))
        for pooled_y in code.loop(start, end):
            top = pooled_y * pool.stride[0] - pool.padding[0]
            stop = code.clamp(top + pool.kernel[0], high=height)
            slots = [self._slot(top + k) for k in range(min(pool.kernel[0], _UNROLLED))]
            for y in code.loop(code.clamp(top, code.index(done.value), stop - 1), stop):
                for block in source.blocks(code, stripe, Pixel(sample, y, 0)):
                    ring = (block - stripe * source.stripe) * pool.kernel[0]
                    keep, pooled = (
                        partial(self._keep, ring + self._slot(y)),
                        Variable(code.scalar(0)),
                    )
                    for pixels in _row(code, source, sample, y):
                        _finish_tile(code, source, block, pixels, keep)
                        # Pooling between the last row's tiles runs beside their multiplications.
                        with code.when(code.scalar(y + 1).compare("eq", code.scalar(stop))):
                            first, last = code.index(pooled.value), whole[pixels[-1].x]
                            for x, largest in self._maxima(ring, top, slots, first, last):
                                self._finish(largest, block, Pixel(sample, pooled_y, x))
                            pooled.value = code.scalar(last)
            done.value = code.scalar(stop)

    def _finish(self, largest: Value, block: Offset, pixel: Pixel) -> None:
        values = Values(self._invert(largest, block).resize(self._bits))
        self._result.finish(values, block, pixel, self._early)

    def _maxima(
        self, ring: Offset, top: Offset, slots: list[Offset], first: Offset, end: Offset
    ) -> Iterator[tuple[Offset, Value]]:
        code, (rows, columns), stride = self._code, self._pool.kernel, self._pool.stride[1]

        def column(x: Offset, largest: Variable) -> None:
            for k in code.loop(0, rows, unroll=_UNROLLED):
                slot = ring + (slots[k] if isinstance(k, int) else self._slot(top + k))
                value = code.load(self._lowest.type, self._at(slot, x - self._pool.padding[1]))
                largest.value = largest.value.intrinsic("smax", value)

        # Where neighbouring windows share one column, its maximum is carried over.
        shared = columns == stride + 1
        carried = Variable(self._lowest)
        if shared:
            column(first * stride, carried)
        for x in code.loop(first, end):
            largest = Variable(carried.value)
            for k in code.loop(int(shared), columns - shared, unroll=_UNROLLED):
                column(x * stride + k, largest)
            if shared:
                carried.value = self._lowest
                column(x * stride + stride, carried)
                largest.value = largest.value.intrinsic("smax", carried.value)
            yield x, largest.value
