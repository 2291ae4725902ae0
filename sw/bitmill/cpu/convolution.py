"""What the popcount and int8 convolutions share: a tile of sums in registers, and its borders.

A lane is a filter. Each step broadcasts one word of each pixel's activations against the next
weights. Margins hold zero bytes, whatever value those stand for; a constant for each kind of border
position puts that right, and rows of taps that lie in the margin are never visited.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.ir import Function, Type, Value, Variable, concatenate
from bitmill.cpu.isa import InstructionSet
from bitmill.cpu.layout import Layout, Pixel
from bitmill.cpu.memory import Buffer, Offset, Pointer
from bitmill.cpu.stages import PerChannel
from bitmill.cpu.sweep import Source
from bitmill.cpu.windows import origin, real_taps
from bitmill.model import Conv

Sums = list[list[Variable]]
"""By pixel, then by register."""


class Pass(NamedTuple):
    """One trip through the window, for one plane of activations and one of weights."""

    exponent: int
    activation_offset: int
    weight_plane: int


class Convolution(Source):
    weights: Buffer
    """``[block][plane][step]``, `step_bytes` each."""
    step_bytes: int
    constants: PerChannel
    """What each filter adds at each kind of position."""
    row_steps: NDArray[Any]
    """The activations' offset for each step of the window's first row."""
    row_bytes: int
    """From one row of taps to the next."""
    passes: list[Pass]
    """By descending exponent."""
    scale: int

    def __init__(self, op: Conv, tensor: Layout, isa: InstructionSet, sums: int) -> None:
        self.op, self.tensor, self.isa = op, tensor, isa
        self.shape = op.result(tensor.type).shape
        self.lanes = isa.block_for(self.shape[0])
        self.registers = self.lanes // isa.lanes
        self.register = Type(32, isa.lanes)
        self.tile = sums // self.registers
        self.taps = [real_taps(op, tensor.type, axis) for axis in (0, 1)]
        self._kinds = [np.unique(taps, axis=0, return_inverse=True) for taps in self.taps]

    def over_real_taps(self, per_tap: NDArray[Any], columns: bool = True) -> NDArray[Any]:
        """Sum ``[filter, y, x]`` for each kind of position, over the rows and columns inside."""
        table = per_tap.astype(np.int64)
        for axis, (kinds, _) in enumerate(self._kinds):
            if axis and not columns:
                kinds = np.tile([0, table.shape[2]], (len(kinds), 1))
            running = np.insert(table.cumsum(axis + 1), 0, 0, axis + 1)
            table = running.take(kinds[:, 1], axis + 1) - running.take(kinds[:, 0], axis + 1)
        return table.reshape(len(table), -1)

    def position(self, pixel: Pixel) -> Offset:
        return self.tensor.position(origin(self.op, pixel))

    @abstractmethod
    def activations(self, code: Function, block: Offset, pixel: Pixel) -> Pointer:
        """Where a pixel's window starts."""

    @abstractmethod
    def accumulate(
        self, code: Function, sums: Sums, pixels: Sequence[Pixel], trip: "Trip"
    ) -> None: ...

    def correct(self, code: Function, total: Value, block: Offset, pixel: Pixel) -> Value:
        """Add what depends on the activations alone."""
        return total

    def zeros(self, code: Function, count: int, type_: Type) -> Sums:
        zero = code.literal(type_, 0)
        return [[Variable(zero) for _ in range(self.registers)] for _ in range(count)]

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> list[Value]:
        rows, per_row = self.op.kernel[0], len(self.row_steps)
        steps = code.lookup((np.arange(rows)[:, None] * self.row_bytes + self.row_steps).ravel())
        start, stop = (code.lookup(bound * per_row)[pixels[0].y] for bound in self.taps[0].T)
        exponents, offsets, planes = np.array(self.passes).T
        shifts = -np.diff(exponents, prepend=exponents[0])
        windows = [self.activations(code, block, pixel) for pixel in pixels]
        sums = self.zeros(code, len(pixels), self.register)
        for k in code.loop(0, len(self.passes)):
            if shifts.any():
                shift = code.scalar(code.lookup(shifts)[k]).resize(32).splat(self.isa.lanes)
                for total in (total for row in sums for total in row):
                    total.value <<= shift
            plane = block * (int(planes.max()) + 1) + code.lookup(planes)[k]
            weights = self.weights.at(plane * (rows * per_row * self.step_bytes))
            offset = code.lookup(offsets)[k]
            trip = Trip([window + offset for window in windows], weights, steps, start, stop)
            self.accumulate(code, sums, pixels, trip)

        (_, row_kinds), (column_kinds, column_kind) = self._kinds
        row = code.lookup(row_kinds * len(column_kinds))[pixels[0].y]
        columns = code.lookup(column_kind)
        results = []
        for pixel, registers in zip(pixels, sums, strict=True):
            value = concatenate([register.value for register in registers]) * self.scale
            if self.constants.used:
                value += self.constants.load(code, block, row + columns[pixel.x])
            results.append(self.correct(code, value, block, pixel))
        return results


class Trip(NamedTuple):
    """Where one pass reads."""

    windows: list[Pointer]
    weights: Pointer
    steps: Any
    start: Offset
    stop: Offset
