"""What every convolution shares: its borders, and the constants that complete its sums.

A lane is a filter. Margins hold zero bytes, whatever value those stand for; a constant for each
kind of border position puts that right, so rows of taps that lie in the margin need no visit.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Offset
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.epilogue import PerChannel
from bitmill.cpu.kernels.layout import Layout, Pixel, Plain
from bitmill.cpu.kernels.sweep import Source
from bitmill.cpu.kernels.windows import origin, real_taps
from bitmill.model import Conv, TensorType


class Cost(NamedTuple):
    """What a kernel would spend on a layer, roughly."""

    cycles: float
    """The cycles for one register of one pixel's filters."""
    weight_bits: float
    """What one weight takes in memory."""


class Convolution(Source):
    reads: ClassVar[type[Layout]] = Plain
    constants: NDArray[np.int64]
    """The constants that are added last, as ``[filter, kind of position]``."""
    unit: int
    """What 1 in a finished sum is worth."""

    def __init__(self, op: Conv, tensor: Layout, isa: InstructionSet) -> None:
        self.op, self.tensor, self.isa = op, tensor, isa
        self.shape = op.result(tensor.type).shape
        self.lanes = isa.block_for(self.shape[0])
        self.registers = self.lanes // isa.lanes
        self.register = Type(32, isa.lanes)
        self._gain = np.ones(1, np.int64)
        self.taps = [real_taps(op, tensor.type, axis) for axis in (0, 1)]
        self._kinds = [np.unique(taps, axis=0, return_inverse=True) for taps in self.taps]

    @staticmethod
    @abstractmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        """Return None if this kernel cannot compute the layer."""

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

    def borders(self, tap_sums: NDArray[Any], zero: int) -> NDArray[np.int64]:
        """Return the constants, for weights ``[filter, y, x]`` that met activations less `zero`."""
        real, whole = self.over_real_taps(tap_sums), tap_sums.sum(axis=(1, 2), dtype=np.int64)
        return zero * real + self.op.pad_value * (whole[:, None] - real)

    def absorb(self, gain: NDArray[Any], offset: NDArray[Any]) -> bool:
        self._gain = gain.astype(np.int64)
        self.constants = self.constants * self._gain[:, None] + offset[:, None]
        return True

    def completed(
        self,
        code: Function,
        block: Offset,
        pixels: Sequence[Pixel],
        totals: Iterable[tuple[Value, Offset]],
    ) -> Iterator[Value]:
        """Yield each pixel's sum, from a value that is worth `unit` and its constants' offset.

        They come lazily, so that one pixel is stored before the next one needs more registers.
        """
        (_, row_kind), (column_kinds, column_kind) = self._kinds
        constants = PerChannel(self.constants, self.lanes)
        row = OffsetTable(code, row_kind * len(column_kinds) * 4 * self.lanes)[pixels[0].y]
        columns = OffsetTable(code, column_kind * 4 * self.lanes)
        gain: Value | int = self.unit
        if (self._gain != 1).any():
            gain = PerChannel(self._gain * self.unit, self.lanes).load(code, block)
        for pixel, (total, choice) in zip(pixels, totals, strict=True):
            total *= gain
            if constants.used:
                at = constants.at(block) + row + columns[pixel.x] + choice
                total += code.load(total.type, at)
            yield total
