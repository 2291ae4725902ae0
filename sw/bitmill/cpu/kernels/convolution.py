"""What the popcount and int8 convolutions share: a tile of sums in registers, and its borders.

A lane is a filter. Each step broadcasts one word of each pixel's activations against the next
weights. Margins hold zero bytes, whatever value those stand for; a constant for each kind of border
position puts that right, and rows of taps that lie in the margin are never visited.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Lookup
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import ALIGNMENT, Buffer, Offset, Pointer
from bitmill.cpu.codegen.values import Type, Value, Variable, concatenate
from bitmill.cpu.kernels.layout import Layout, Pixel, Plain
from bitmill.cpu.kernels.stages import PerChannel
from bitmill.cpu.kernels.sweep import Source
from bitmill.cpu.kernels.windows import origin, real_taps
from bitmill.model import Conv, Encoding

_TILES_THAT_HIDE_A_MISS = 32

Sums = list[list[Variable]]
"""By pixel, then by register."""


class Pass(NamedTuple):
    """One trip through the window, for one plane of activations and one of weights."""

    exponent: int
    activation_offset: int
    weight_plane: int


class Trip(NamedTuple):
    """Where one pass reads."""

    windows: list[Pointer]
    weights: Pointer
    steps: Lookup
    start: Offset
    stop: Offset


class Cost(NamedTuple):
    """What a kernel would spend on a layer, roughly."""

    cycles: float
    """For one register of one pixel's filters."""
    weight_bits: float
    """What one weight takes in memory."""


class Convolution(Source):
    reads: ClassVar[type[Layout]] = Plain
    weights: Buffer
    """``[block][plane][step]``, `step_bytes` each."""
    step_bytes: int
    steps: int
    constants: NDArray[np.int64]
    """``[filter, kind of position]``, added last."""
    row_steps: NDArray[Any]
    """The activations' offset for each step of the window's first row."""
    row_bytes: int
    """From one row of taps to the next."""
    passes: list[Pass]
    """By descending exponent."""
    unit: int
    """What 1 in a finished sum is worth."""

    def __init__(self, op: Conv, tensor: Layout, isa: InstructionSet, sums: int) -> None:
        self.op, self.tensor, self.isa = op, tensor, isa
        self.shape = op.result(tensor.type).shape
        self.lanes = isa.block_for(self.shape[0])
        self.registers = self.lanes // isa.lanes
        self.register = Type(32, isa.lanes)
        self.tile = sums // self.registers
        self._gain = np.ones(1, np.int64)
        self._ahead: Variable | None = None
        self._pace = 0
        self.taps = [real_taps(op, tensor.type, axis) for axis in (0, 1)]
        self._kinds = [np.unique(taps, axis=0, return_inverse=True) for taps in self.taps]

    @staticmethod
    @abstractmethod
    def cost(op: Conv, x: Encoding, isa: InstructionSet) -> Cost | None:
        """None if this kernel cannot compute the layer."""

    @property
    def kinds(self) -> int:
        """How many kinds of position there are, by the taps that lie inside the image."""
        return len(self._kinds[0][0]) * len(self._kinds[1][0])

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
        self, code: Function, sums: Sums, pixels: Sequence[Pixel], trip: Trip
    ) -> None: ...

    def start(self, code: Function, pixel: Pixel) -> Value:
        """What a pixel's sums hold before the first step."""
        return code.literal(self.register, 0)

    def finish(self, code: Function, total: Value, pixel: Pixel) -> tuple[Value, Offset]:
        """A value that is worth `unit`, and which of the sets of constants goes with it."""
        return total, 0

    def absorb(self, gain: NDArray[Any], offset: NDArray[Any]) -> bool:
        self._gain = gain.astype(np.int64)
        self.constants = self.constants * self._gain[:, None] + offset[:, None]
        return True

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
        steps = code.lookup((np.arange(rows)[:, None] * self.row_bytes + self.row_steps).ravel())
        start, stop = (code.lookup(bound * per_row)[pixels[0].y] for bound in self.taps[0].T)
        exponents, offsets, planes = np.array(self.passes).T
        shifts = -np.diff(exponents, prepend=exponents[0])
        windows = [self.activations(code, block, pixel) for pixel in pixels]
        sums = [self.variables(self.start(code, pixel)) for pixel in pixels]
        for k in code.loop(0, len(self.passes)):
            if shifts.any():
                shift = code.scalar(code.lookup(shifts)[k]).resize(32).splat(self.isa.lanes)
                with code.when(code.scalar(k).compare("gt", 0)):
                    for total in (total for row in sums for total in row):
                        total.value <<= shift
            plane = block * (int(planes.max()) + 1) + code.lookup(planes)[k]
            weights = self.weights.at(plane * (self.steps * self.step_bytes))
            offset = code.lookup(offsets)[k]
            trip = Trip([window + offset for window in windows], weights, steps, start, stop)
            self.accumulate(code, sums, pixels, trip)
        return self._results(code, block, pixels, sums)

    def load_weights(self, code: Function, pointer: Pointer, count: int) -> list[Value]:
        offsets = range(0, count * 4 * self.isa.lanes, 4 * self.isa.lanes)
        if self.isa.loads_fours and count % 4 == 0:
            return [w for at in offsets[::4] for w in code.load_four(self.register, pointer + at)]
        return [code.load(self.register, pointer + at) for at in offsets]

    def variables(self, initial: Value) -> list[Variable]:
        return [Variable(initial) for _ in range(self.registers)]

    def _results(
        self, code: Function, block: Offset, pixels: Sequence[Pixel], sums: Sums
    ) -> Iterator[Value]:
        """Lazily, so that one pixel is stored before the next one needs more registers."""
        (_, row_kind), (column_kinds, column_kind) = self._kinds
        constants = PerChannel(self.constants, self.lanes)
        row = code.lookup(row_kind * len(column_kinds) * 4 * self.lanes)[pixels[0].y]
        columns = code.lookup(column_kind * 4 * self.lanes)
        gain: Value | int = self.unit
        if (self._gain != 1).any():
            gain = PerChannel(self._gain * self.unit, self.lanes).load(code, block)
        for pixel, registers in zip(pixels, sums, strict=True):
            total = concatenate([register.value for register in registers])
            total, choice = self.finish(code, total, pixel)
            total *= gain
            if constants.used:
                at = constants.at(block) + row + columns[pixel.x] + choice
                total += code.load(total.type, at)
            yield total
