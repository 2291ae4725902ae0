"""The loop nest of every layer: a source's tiles, then stages, pooling and stores, fused."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bitmill.cpu.ir import Function, Type, Value, Variable
from bitmill.cpu.layout import Layout, Pixel, Values
from bitmill.cpu.memory import Buffer, Offset, Pointer
from bitmill.cpu.stages import PerChannel, Stage
from bitmill.model import MaxPool

Finish = Callable[[Values, Offset, Pixel], None]


class Source(ABC):
    """Where a layer's values come from."""

    shape: tuple[int, int, int]
    lanes: int
    """The channels in a block."""
    tile: int = 1
    """The most pixels that it takes at once."""

    def prepare(self, code: Function) -> None:  # noqa: B027
        """Write what has to run once, before the first tile."""

    @abstractmethod
    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> list[Value]:
        """One vector for each pixel. They are neighbours in a row, or a pixel of each sample."""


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


def tile_size(extent: int, largest: int) -> int:
    """The size that covers `extent` soonest, if a tile costs its pixels and a little more."""
    sizes = range(1, min(extent, largest) + 1)
    return min(sizes, key=lambda size: -(-extent // size) * (size + 0.6))


def sweep(
    code: Function, source: Source, result: Result, pool: MaxPool | None, samples: int
) -> None:
    """Write a whole layer. Blocks are outermost, so that a block's weights stay in cache."""
    channels, height, width = source.shape
    result.clear_margins(code)
    source.prepare(code)
    pooling = _Pooling(code, source, result, pool) if pool else None
    for block in code.loop(0, -(-channels // source.lanes)):
        if height == width == 1 and not pooling:
            size = tile_size(samples, source.tile)
            for first in code.tiles(samples, size):
                pixels = [Pixel(first + k, 0, 0) for k in range(size)]
                _finish_tile(code, source, block, pixels, result.finish)
            continue
        for sample in code.loop(0, samples):
            if pooling:
                pooling.image(block, sample)
            else:
                for y in code.loop(0, height):
                    _row(code, source, block, sample, y, result.finish)


def _finish_tile(
    code: Function, source: Source, block: Offset, pixels: Sequence[Pixel], finish: Finish
) -> None:
    for pixel, vector in zip(pixels, source.produce(code, block, pixels), strict=True):
        finish(Values(vector), block, pixel)


def _row(
    code: Function, source: Source, block: Offset, sample: Offset, y: Offset, finish: Finish
) -> None:
    size = tile_size(source.shape[2], source.tile)
    for x in code.tiles(source.shape[2], size):
        _finish_tile(code, source, block, [Pixel(sample, y, x + k) for k in range(size)], finish)


class _Pooling:
    """A max pool over a ring of rows. Monotone stages wait until after it, where there is less."""

    def __init__(self, code: Function, source: Source, result: Result, pool: MaxPool) -> None:
        self._code, self._source, self._result, self._pool = code, source, result, pool
        channels, _, width = source.shape
        smallest = np.zeros(channels, bool) if pool.minimum is None else pool.minimum
        self._early = len(result.stages)
        while self._early and (falling := result.stages[self._early - 1].falling) is not None:
            smallest = smallest ^ falling
            self._early -= 1
        # Inverting every bit reverses the order, so a minimum is a maximum between two inversions.
        self._inversion = PerChannel(-smallest.astype(int), source.lanes)
        self._rows = 1 << (pool.kernel[0] - 1).bit_length()
        self._pitch = pool.padding[1] + width + pool.padding[3]
        self._type = Type(32, source.lanes)
        self._bits = 32
        self._ring = Buffer(self._rows * self._pitch * source.lanes * 4)
        for row in code.loop(0, self._rows):
            for start, stop in (-pool.padding[1], 0), (width, width + pool.padding[3]):
                for x in code.loop(start, stop):
                    code.store(code.literal(self._type, -(2**31)), self._at(row, x))

    def _at(self, y: Offset, x: Offset) -> Pointer:
        row = self._code.index(self._code.scalar(y) & self._rows - 1)
        position = row * self._pitch + x + self._pool.padding[1]
        return self._ring.at(position * (self._source.lanes * 4))

    def _invert(self, x: Value, block: Offset) -> Value:
        return x ^ self._inversion.load(self._code, block) if self._inversion.used else x

    def _keep(self, x: Values, block: Offset, pixel: Pixel) -> None:
        for stage in self._result.stages[: self._early]:
            x = stage(x, block, pixel)
        self._bits = x.vector.type.bits
        self._code.store(self._invert(x.vector.resize(32), block), self._at(pixel.y, pixel.x))

    def image(self, block: Offset, sample: Offset) -> None:
        code, pool, height = self._code, self._pool, self._source.shape[1]
        rows = (pool.padding[0] + height + pool.padding[2] - pool.kernel[0]) // pool.stride[0] + 1
        done = Variable(code.scalar(0))
        for pooled_y in code.loop(0, rows):
            top = pooled_y * pool.stride[0] - pool.padding[0]
            stop = code.clamp(top + pool.kernel[0], high=height)
            for y in code.loop(code.clamp(top, low=code.index(done.value)), stop):
                _row(code, self._source, block, sample, y, self._keep)
            done.value = code.scalar(stop)
            for x, largest in self._maxima(top):
                values = Values(self._invert(largest, block).resize(self._bits))
                self._result.finish(values, block, Pixel(sample, pooled_y, x), self._early)

    def _maxima(self, top: Offset) -> Iterator[tuple[Offset, Value]]:
        code, (rows, columns), stride = self._code, self._pool.kernel, self._pool.stride[1]
        last = self._source.shape[1] - 1
        # A row of padding is read as the nearest real row, which the window holds anyway.
        ys = [code.clamp(top + k, 0, last) for k in range(rows)] if rows <= 4 else []

        def column(x: Offset, largest: Variable) -> None:
            for k in code.loop(0, rows, unroll=4):
                y = ys[k] if isinstance(k, int) else code.clamp(top + k, 0, last)
                value = code.load(self._type, self._at(y, x - self._pool.padding[1]))
                largest.value = largest.value.intrinsic("smax", value)

        lowest = code.literal(self._type, -(2**31))
        # Where neighbouring windows share one column, its maximum is carried over.
        shared = columns == stride + 1
        carried = Variable(lowest)
        if shared:
            column(0, carried)
        for x in code.loop(0, (self._pitch - columns) // stride + 1):
            largest = Variable(carried.value)
            for k in code.loop(int(shared), columns - shared, unroll=4):
                column(x * stride + k, largest)
            if shared:
                carried.value = lowest
                column(x * stride + stride, carried)
                largest.value = largest.value.intrinsic("smax", carried.value)
            yield x, largest.value
