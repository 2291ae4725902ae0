"""The per-channel steps that follow a sum, applied while it is still in registers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer, round_up
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.layout import Pixel, Plain, Values, code_of
from bitmill.model import WIDE, Add, Affine, Lookup, TensorType

Absorb = Callable[[NDArray[Any], NDArray[Any]], bool]


def blocked(table: NDArray[Any], lanes: int) -> NDArray[Any]:
    """Rearrange ``[channel, ...]`` as ``[block, ..., lane]``, filled up with zeros."""
    padded = np.zeros((round_up(len(table), lanes), *table.shape[1:]), table.dtype)
    padded[: len(table)] = table
    return np.moveaxis(padded.reshape(-1, lanes, *table.shape[1:]), 1, -1)


class PerChannel:
    """Constants ``[channel]`` or ``[channel, column]``, read a block at a time."""

    def __init__(self, table: ArrayLike, lanes: int, dtype: DTypeLike = np.int32) -> None:
        array = np.asarray(table).astype(dtype)
        self.used = bool(array.any())
        self.buffer = Buffer.holding(blocked(array, lanes))
        self.columns = array.size // len(array)
        self._type = Type(8 * array.itemsize, lanes, array.dtype.kind == "f")

    def at(self, block: Offset, column: Offset = 0) -> Pointer:
        size = self._type.lanes * self._type.bits // 8
        return self.buffer.at((block * self.columns + column) * size)

    def load(self, code: Function, block: Offset, column: Offset = 0) -> Value:
        return code.load(self._type, self.at(block, column))


def clip(x: Value, low: int, high: int, known: tuple[int, int]) -> Value:
    """Clip values that lie within `known`."""
    x = x.intrinsic("smax", low) if known[0] < low else x
    return x.intrinsic("smin", high) if known[1] > high else x


class Stage(ABC):
    falling: NDArray[np.bool_] | None = None
    """Which channels never rise, if all the others never fall."""

    @abstractmethod
    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values: ...


def falling_channels(slopes: NDArray[Any]) -> NDArray[np.bool_] | None:
    rises, falls = (slopes > 0).any(axis=1), (slopes < 0).any(axis=1)
    return None if (rises & falls).any() else np.asarray(falls)


class AffineStage(Stage):
    """Leaves out each step that the proven ranges make idle, or that its source can `absorb`."""

    def __init__(
        self, op: Affine, x: TensorType, isa: InstructionSet, absorb: Absorb | None
    ) -> None:
        self._op, self._narrow, lanes = op, isa.narrow, isa.block_for(x.channels)
        offset, bias = op.offset.astype(np.int64), op.bias.astype(np.int64) + op.half
        ends = (np.array([[x.low], [x.high]]) + offset) >> op.pre_shift
        self._range = int(ends.min()), int(ends.max())
        self._bends = not np.array_equal(op.positive, op.negative)
        self._rectifies = self._bends and not op.negative.any()
        clips = self._range[0] < WIDE.low or self._range[1] > WIDE.high
        self._absorbed = False
        if not (clips or self._bends or op.pre_shift.any()):
            offset, bias = offset * 0, bias + offset * op.positive
            self._absorbed = bool(absorb and absorb(op.positive, bias))
        elif absorb and absorb(np.ones_like(offset), offset):
            offset = offset * 0
        self._offset, self._pre_shift, self._bias = (
            PerChannel(vector, lanes) for vector in (offset, op.pre_shift, bias)
        )
        # NEON multiplies 16 bits into 32 twice as fast as it multiplies 32.
        self._short = isa.add_halves is not None
        self._positive, self._negative = (
            PerChannel(slopes, lanes, np.int16 if self._short else np.int32)
            for slopes in (op.positive, op.negative)
        )
        self.falling = falling_channels(np.column_stack([op.positive, op.negative]))

    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values:
        op, y = self._op, x.vector.resize(32)
        y = self._narrow((y if self._absorbed else self._line(y, block)) >> op.shift)
        return Values(clip(y, op.low, op.high, (WIDE.low, WIDE.high)))

    def _line(self, t: Value, block: Offset) -> Value:
        code = t.code
        if self._offset.used:
            t += self._offset.load(code, block)
        if self._pre_shift.used:
            t >>= self._pre_shift.load(code, block)
        if self._short:
            t = clip(
                self._narrow(t),
                0 if self._rectifies else WIDE.low,
                WIDE.high,
                (WIDE.low, WIDE.high),
            )
        else:
            t = clip(t, 0 if self._rectifies else WIDE.low, WIDE.high, self._range)
        slope = self._positive.load(code, block)
        if self._bends and not self._rectifies:
            slope = t.compare("lt", 0).select(self._negative.load(code, block), slope)
        return t.resize(32) * slope.resize(32) + self._bias.load(code, block)


class LookupStage(Stage):
    """Looks up a narrow result's code, or each byte of a wide result."""

    def __init__(self, op: Lookup, x: TensorType, isa: InstructionSet) -> None:
        self._given, self._gives, self._translate = x.encoding, op.encoding, isa.translate
        entries = np.resize(op.table.astype(int), 256)
        narrow = op.encoding.narrow
        parts = (
            [(entries - op.encoding.low) // op.encoding.step] if narrow else [entries, entries >> 8]
        )
        self._tables = [Buffer.holding(isa.arrange_table(part.astype(np.uint8))) for part in parts]

    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values:
        codes = code_of(x.vector, self._given).resize(8)
        low, *high = (self._translate(codes, t).resize(16, signed=False) for t in self._tables)
        return Values(low | high[0] << 8 if high else low * self._gives.step + self._gives.low)


class AddStage(Stage):
    def __init__(self, op: Add, other: Plain) -> None:
        self._op, self._other = op, other

    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values:
        vector = x.vector
        other = self._other.load(vector.code, block, pixel, vector.type.lanes)
        total = vector.intrinsic("sadd.sat", other)
        return Values(clip(total, self._op.low, self._op.high, (WIDE.low, WIDE.high)))
