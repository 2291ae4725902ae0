"""The per-channel steps that follow a sum, applied while it is still in registers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from bitmill.cpu.ir import Function, Type, Value, Variable
from bitmill.cpu.isa import InstructionSet
from bitmill.cpu.layout import Pixel, Plain, Values, pack
from bitmill.cpu.memory import Buffer, Offset, Pointer, round_up
from bitmill.model import TERNARY, WIDE, Add, Affine, Encoding, TensorType, Threshold

_UNROLLED_LEVELS = 15

Absorb = Callable[[NDArray[Any], NDArray[Any]], bool]


def blocked(table: NDArray[Any], lanes: int) -> NDArray[Any]:
    """``[channel, ...]`` as ``[block, ..., lane]``, filled up with zeros."""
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


def lane_bits(type_: TensorType) -> int:
    """The lanes in which a tensor's values travel between stages."""
    return max(16, type_.encoding.bits)


def clip(x: Value, low: int, high: int, known: tuple[int, int]) -> Value:
    """Clip values that lie within `known`."""
    x = x.intrinsic("smax", low) if known[0] < low else x
    return x.intrinsic("smin", high) if known[1] > high else x


class Stage(ABC):
    falling: NDArray[np.bool_] | None = None
    """Which channels never rise, if all the others never fall."""

    @abstractmethod
    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values: ...


def _falling(slopes: NDArray[Any]) -> NDArray[np.bool_] | None:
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
        self._offset, self._pre_shift, self._positive, self._negative, self._bias = (
            PerChannel(vector, lanes)
            for vector in (offset, op.pre_shift, op.positive, op.negative, bias)
        )
        self.falling = _falling(np.column_stack([op.positive, op.negative]))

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
        t = clip(t, 0 if self._rectifies else WIDE.low, WIDE.high, self._range)
        slope = self._positive.load(code, block)
        if self._bends and not self._rectifies:
            slope = t.compare("lt", 0).select(self._negative.load(code, block), slope)
        return t * slope + self._bias.load(code, block)


class AddStage(Stage):
    def __init__(self, op: Add, other: Plain) -> None:
        self._op, self._other = op, other

    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values:
        vector = x.vector
        other = self._other.load(vector.code, block, pixel, vector.type.lanes)
        total = vector.intrinsic("sadd.sat", other)
        return Values(clip(total, self._op.low, self._op.high, (WIDE.low, WIDE.high)))


class ThresholdStage(Stage):
    """Gives values, or bit planes straight from the comparisons at which each plane toggles."""

    def __init__(self, op: Threshold, low: int, high: int, bits: int, lanes: int) -> None:
        self._encoding, self._low, self._lanes = op.encoding, low, lanes
        self._dtype = np.dtype(f"i{bits // 8}")
        steps = np.where(op.levels > high, 0, op.steps)
        self._codes = np.cumsum(np.column_stack([op.base, steps]), axis=1)
        self._clipped = op.levels.clip(low, high)
        self._levels = PerChannel(self._clipped, lanes, self._dtype)
        self._steps = PerChannel(steps * op.encoding.step, lanes, self._dtype)
        base = op.encoding.low + op.encoding.step * self._codes[:, 0]
        self._base = PerChannel(base, lanes, self._dtype)
        self.few_levels = self._levels.columns <= _UNROLLED_LEVELS
        self.falling = _falling(steps)

    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values:
        return _Thresholded(self, x.vector, block)

    def climb(self, x: Value, block: Offset) -> Value:
        code = x.code
        total = Variable(self._base.load(code, block))
        for k in code.loop(0, self._levels.columns, unroll=_UNROLLED_LEVELS):
            reached = x.compare("ge", self._levels.load(code, block, k))
            value = total.value
            total.value = reached.select(value + self._steps.load(code, block, k), value)
        return total.value

    @cached_property
    def _toggles(self) -> list[tuple[PerChannel, Buffer | None]]:
        """For each plane, the levels at which it toggles, and the channels that start at 1."""
        ternary = self._encoding == TERNARY
        toggles = []
        for plane in range(self._encoding.bits):
            bits = self._codes > plane if ternary else self._codes >> plane & 1 == 1
            changes = bits[:, 1:] != bits[:, :-1]
            order = np.argsort(~changes, axis=1)[:, : max(1, changes.sum(axis=1).max())]
            real = np.take_along_axis(changes, order, axis=1)
            # A spare column holds a level that every value reaches, and the start undoes it.
            levels = np.where(real, np.take_along_axis(self._clipped, order, axis=1), self._low)
            start = bits[:, 0] ^ ((~real).sum(axis=1) % 2 == 1)
            packed = Buffer.holding(np.packbits(blocked(start, self._lanes), bitorder="little"))
            table = PerChannel(levels, self._lanes, self._dtype)
            toggles.append((table, packed if start.any() else None))
        return toggles

    def toggle(self, x: Value, block: Offset, isa: InstructionSet) -> list[Value]:
        code, planes = x.code, []
        for levels, start in self._toggles:
            mask = x.compare("ge", levels.load(code, block))
            for k in range(1, levels.columns):
                mask ^= x.compare("ge", levels.load(code, block, k))
            bits = pack(mask, isa)
            if start:
                bits ^= code.load(bits.type, start.at(block * (self._lanes // 8)))
            planes.append(bits)
        return planes


class _Thresholded(Values):
    def __init__(self, stage: ThresholdStage, x: Value, block: Offset) -> None:
        self._stage, self._x, self._block = stage, x, block

    @cached_property
    def vector(self) -> Value:
        return self._stage.climb(self._x, self._block).resize(16)

    def planes(self, encoding: Encoding, isa: InstructionSet) -> list[Value]:
        if self._stage.few_levels:
            return self._stage.toggle(self._x, self._block, isa)
        return super().planes(encoding, isa)


class TernarizeStage(Stage):
    """Compares with each sample's Δ, which `copies.measure_delta` has left in a buffer."""

    def __init__(self, deltas: Buffer) -> None:
        self._deltas = deltas

    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values:
        vector = x.vector
        floor, ceiling = (
            vector.code.load(Type(16), self._deltas.at(pixel.sample * 4 + side), settled=True)
            for side in (0, 2)
        )
        lanes = vector.type.lanes
        return _Ternarized(
            vector.compare("ge", floor.splat(lanes)), vector.compare("gt", ceiling.splat(lanes))
        )


class _Ternarized(Values):
    def __init__(self, *masks: Value) -> None:
        self._masks = masks

    @property
    def vector(self) -> Value:
        first, second = (mask.resize(16, signed=False) for mask in self._masks)
        return first + second - 1

    def planes(self, encoding: Encoding, isa: InstructionSet) -> list[Value]:
        return [pack(mask, isa) for mask in self._masks]
