"""What the popcount and int8 convolutions share: a tile of sums in registers.

Each step broadcasts one word of each pixel's activations against the next weights.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value, Variable, concatenate
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import ALIGNMENT, Buffer, Offset, Pointer
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.kernels.convolution import Convolution
from bitmill.cpu.kernels.layout import Layout, Pixel
from bitmill.model import Conv

_TILES_THAT_HIDE_A_MISS = 32

Sums = list[list[Variable]]
"""The registers that hold sums, by pixel and then by register."""


class Pass(NamedTuple):
    """One trip through the window, for one plane of activations and one of weights."""

    exponent: int
    activation_offset: int
    weight_plane: int


class Trip(NamedTuple):
    """Where one pass reads."""

    windows: list[Pointer]
    weights: Pointer
    steps: OffsetTable
    start: Offset
    stop: Offset


class RegisterTile(Convolution):
    weights: Buffer
    """The weights, as ``[block][plane][step]`` with `step_bytes` in each step."""
    step_bytes: int
    steps: int
    row_steps: NDArray[Any]
    """The activations' offset for each step of the window's first row."""
    row_bytes: int
    """The distance from one row of taps to the next."""
    passes: list[Pass]
    """The passes through the window, in order of descending exponent."""

    def __init__(self, op: Conv, tensor: Layout, isa: InstructionSet, sums: int) -> None:
        super().__init__(op, tensor, isa)
        self.tile = sums // self.registers
        self._ahead: Variable | None = None
        self._pace = 0

    @abstractmethod
    def activations(self, code: Function, block: Offset, pixel: Pixel) -> Pointer:
        """Return where a pixel's window starts."""

    @abstractmethod
    def accumulate(
        self, code: Function, sums: Sums, pixels: Sequence[Pixel], trip: Trip
    ) -> None: ...

    def start(self, code: Function, pixel: Pixel) -> Value:
        """Return what a pixel's sums hold before the first step."""
        return code.literal(self.register, 0)

    def finish(self, code: Function, total: Value, pixel: Pixel) -> tuple[Value, Offset]:
        """Return a value that is worth `unit`, and which of the sets of constants goes with it."""
        return total, 0

    def prefetch(self, code: Function) -> None:
        """Ask for a step's share of the next block's weights."""
        if self._ahead:
            for line in range(0, self._pace, ALIGNMENT):
                code.prefetch(self.weights.at(code.index(self._ahead.value) + line))
            self._ahead.value += self._pace

    def begin(self, code: Function, block: Offset) -> None:
        tiles = self.shape[1] * -(-self.shape[2] // self.tile)
        if self.isa.prefetches and 1 < tiles < _TILES_THAT_HIDE_A_MISS:
            size = self.weights.size // -(-self.shape[0] // self.lanes)
            self._ahead = Variable(code.scalar((block + 1) * size))
            self._pace = -(-self.step_bytes // tiles)

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> Iterator[Value]:
        rows, per_row = self.op.kernel[0], len(self.row_steps)
        steps = OffsetTable(
            code, (np.arange(rows)[:, None] * self.row_bytes + self.row_steps).ravel()
        )
        start, stop = (OffsetTable(code, bound * per_row)[pixels[0].y] for bound in self.taps[0].T)
        exponents, offsets, planes = np.array(self.passes).T
        shifts = -np.diff(exponents, prepend=exponents[0])
        windows = [self.activations(code, block, pixel) for pixel in pixels]
        sums = [self.variables(self.start(code, pixel)) for pixel in pixels]
        for k in code.loop(0, len(self.passes)):
            if shifts.any():
                shift = code.scalar(OffsetTable(code, shifts)[k]).resize(32).splat(self.isa.lanes)
                with code.when(code.scalar(k).compare("gt", 0)):
                    for total in (total for row in sums for total in row):
                        total.value <<= shift
            plane = block * (int(planes.max()) + 1) + OffsetTable(code, planes)[k]
            weights = self.weights.at(plane * (self.steps * self.step_bytes))
            offset = OffsetTable(code, offsets)[k]
            trip = Trip([window + offset for window in windows], weights, steps, start, stop)
            self.accumulate(code, sums, pixels, trip)
        totals = (
            self.finish(code, concatenate([total.value for total in registers]), pixel)
            for pixel, registers in zip(pixels, sums, strict=True)
        )
        return self.completed(code, block, pixels, totals)

    def variables(self, initial: Value) -> list[Variable]:
        return [Variable(initial) for _ in range(self.registers)]
