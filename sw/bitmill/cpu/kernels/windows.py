"""Sources that keep channels apart: a stored tensor, a product, a sum pool, a resampling."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value, Variable
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Offset
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.epilogue import clip
from bitmill.cpu.kernels.layout import Pixel, Plain
from bitmill.cpu.kernels.sweep import Source
from bitmill.model import WIDE, Conv, Multiply, Resample, SumPool, TensorType


def dilation(op: Conv | SumPool) -> tuple[int, int]:
    return op.dilation if isinstance(op, Conv) else (1, 1)


def real_taps(op: Conv | SumPool, x: TensorType, axis: int) -> NDArray[np.int64]:
    """Return the start and stop of the taps inside the image, by output row or column."""
    origins = np.arange(op.result(x).shape[1 + axis]) * op.stride[axis] - op.padding[axis]
    bounds = np.column_stack([-origins, x.shape[1 + axis] - origins])
    return (-(-bounds // dilation(op)[axis])).clip(0, op.kernel[axis])


def origin(op: Conv | SumPool, pixel: Pixel) -> Pixel:
    """Return the input pixel under an output pixel's first tap."""
    y, x = pixel.y * op.stride[0] - op.padding[0], pixel.x * op.stride[1] - op.padding[1]
    return Pixel(pixel.sample, y, x)


class Stored(Source):
    def __init__(self, tensor: Plain, lanes: int) -> None:
        self._tensor, self.shape, self.lanes = tensor, tensor.type.shape, lanes

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> list[Value]:
        return [self._tensor.load(code, block, pixel, self.lanes) for pixel in pixels]


class Product(Source):
    def __init__(self, op: Multiply, tensor: Plain, other: Plain, isa: InstructionSet) -> None:
        self._op, self._tensor, self._other, self._narrow = op, tensor, other, isa.narrow
        self.shape, self.lanes = tensor.type.shape, isa.block_for(tensor.type.channels)

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> list[Value]:
        (pixel,), op = pixels, self._op
        there = pixel if self._other.type.shape == self.shape else Pixel(pixel.sample, 0, 0)
        x = self._tensor.load(code, block, pixel, self.lanes).resize(32)
        other = self._other.load(code, block, there, self.lanes).resize(32)
        product = self._narrow(x * other + op.half >> op.shift)
        return [clip(product, op.low, op.high, (WIDE.low, WIDE.high))]


class Resampled(Source):
    def __init__(self, op: Resample, tensor: Plain, lanes: int) -> None:
        self._op, self._tensor, self.lanes = op, tensor, lanes
        self.shape = op.result(tensor.type).shape

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> list[Value]:
        (pixel,), op, taps = pixels, self._op, self._op.weights.shape[1]
        at = getattr(pixel, op.axis)
        start, weights = OffsetTable(code, op.starts)[at], OffsetTable(code, op.weights.ravel())
        total = Variable(code.literal(Type(32, self.lanes), 0))
        for k in code.loop(0, taps, unroll=4):
            tap = self._tensor.load(code, block, pixel._replace(**{op.axis: start + k}), self.lanes)
            weight = code.scalar(weights[at * taps + k]).resize(32)
            total.value += tap.resize(32) * weight.splat(self.lanes)
        return [total.value]


class WindowSum(Source):
    def __init__(self, op: SumPool, tensor: Plain, lanes: int) -> None:
        self._op, self._tensor, self.lanes = op, tensor, lanes
        self.shape = op.result(tensor.type).shape

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> list[Value]:
        return [self._sum(code, block, pixel) for pixel in pixels]

    def _sum(self, code: Function, block: Offset, pixel: Pixel) -> Value:
        op, corner = self._op, origin(self._op, pixel)
        rows, columns = (
            [OffsetTable(code, bounds)[at] for bounds in real_taps(op, self._tensor.type, axis).T]
            for axis, at in enumerate(pixel[1:])
        )
        total = Variable(code.literal(Type(32, self.lanes), 0))
        for row in code.loop(rows[0], rows[1], unroll=3):
            for column in code.loop(columns[0], columns[1], unroll=8):
                at = Pixel(pixel.sample, corner.y + row, corner.x + column)
                total.value += self._tensor.load(code, block, at, self.lanes).resize(32)
        return total.value
