"""The stages that give codes: per-channel thresholds, and TBN's input-dependent Δ."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Value, Variable
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset, round_up
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.epilogue import PerChannel, Stage, blocked, falling_channels
from bitmill.cpu.kernels.even_levels import EvenLevels
from bitmill.cpu.kernels.layout import Pixel, Values, pack
from bitmill.model import TERNARY, WIDE, Encoding, TensorType, Threshold

_UNROLLED_LEVELS = 15
_MANY_LEVELS = 63
_LARGEST_TABLE = 1 << 22


class ThresholdStage(Stage):
    """Gives values, or bit planes straight from the comparisons at which each plane toggles."""

    def __init__(self, op: Threshold, x: TensorType, isa: InstructionSet) -> None:
        low, high, lanes = x.low, x.high, isa.block_for(x.channels)
        # Saturating a sum to 16 bits halves the comparisons, and changes none if the levels fit.
        inside = op.levels[(op.levels > low) & (op.levels <= high)]
        fits = not ((inside <= WIDE.low) | (inside > WIDE.high)).any()
        self._narrow = isa.narrow if fits and x.encoding.bits > 16 else None
        if fits:
            low, high = max(low, WIDE.low), min(high, WIDE.high)
        self._encoding, self._low, self._lanes = op.encoding, low, lanes
        self._dtype = np.int16 if fits else np.int32
        steps = np.where(op.levels > high, 0, op.steps)
        self._codes = np.cumsum(np.column_stack([op.base, steps]), axis=1)
        self._clipped = op.levels.clip(low, high)
        self._levels = PerChannel(self._clipped, lanes, self._dtype)
        self._steps = PerChannel(steps * op.encoding.step, lanes, self._dtype)
        base = op.encoding.low + op.encoding.step * self._codes[:, 0]
        self._base = PerChannel(base, lanes, self._dtype)
        self.few_levels = self._levels.columns <= _UNROLLED_LEVELS
        self.falling = falling_channels(steps)

    def __call__(self, x: Values, block: Offset, pixel: Pixel) -> Values:
        return _Thresholded(self, self._narrow(x.vector) if self._narrow else x.vector, block)

    @cached_property
    def _moves(self) -> NDArray[np.bool_]:
        """The levels that change the code, and that some values reach and others miss."""
        return np.asarray((np.diff(self._codes) != 0) & (self._clipped > self._low))

    @cached_property
    def _even(self) -> tuple[EvenLevels, PerChannel] | None:
        """The line on which many levels lie, with each channel's first value and its step."""
        if self.few_levels or self.falling is None:
            return None
        levels = [
            own[moves] if moves.any() else own[:1]
            for own, moves in zip(self._clipped, self._moves, strict=True)
        ]
        steps = np.where(self.falling, -1, 1) * self._moves.any(axis=1)
        first = self._codes[:, -1] - steps * self._moves.sum(axis=1)
        values = np.column_stack([first, steps]) * self._encoding.step + [self._encoding.low, 0]
        even = EvenLevels.of(levels, self._lanes)
        return (even, PerChannel(values, self._lanes, np.int16)) if even else None

    @cached_property
    def _table(self) -> tuple[PerChannel, int, Buffer] | None:
        """Many levels close together, as a curve on a sum has, become a table of codes."""
        moves = self._moves
        last = np.where(moves, self._clipped, self._low).max(axis=1).astype(np.int64)
        first = np.where(moves, self._clipped, last[:, None] + 1).min(axis=1) - 1
        span, channels = int((last - first).max()) + 1, round_up(len(last), self._lanes)
        if self._levels.columns <= _MANY_LEVELS or span * channels > _LARGEST_TABLE:
            return None
        table = np.zeros(channels * span + 3, np.uint8)
        for k, (codes, levels) in enumerate(zip(self._codes, self._clipped, strict=True)):
            reached = np.searchsorted(levels, first[k] + np.arange(span), side="right")
            table[k * span : (k + 1) * span] = codes[reached]
        return PerChannel(first, self._lanes), span, Buffer.holding(table)

    def values(self, x: Value, block: Offset) -> Value:
        code = x.code
        if self._even:
            levels, values = self._even
            count = levels.count(x, block).resize(16)
            return values.load(code, block, 0) + count * values.load(code, block, 1)
        if self._table:
            first, span, table = self._table
            at = (
                (x.resize(32) - first.load(code, block))
                .intrinsic("smax", 0)
                .intrinsic("smin", span - 1)
            )
            at += code.constant(32, range(0, self._lanes * span, span))
            start = replace(table.at(block * (self._lanes * span)), packed=True)
            return (code.gather(32, start, at) & 255) * self._encoding.step + self._encoding.low
        total = Variable(self._base.load(code, block))
        for k in code.loop(0, self._levels.columns, unroll=_UNROLLED_LEVELS):
            reached = x.compare("ge", self._levels.load(code, block, k))
            value = total.value
            total.value = reached.select(value + self._steps.load(code, block, k), value)
        return total.value

    @cached_property
    def _toggles(self) -> list[tuple[PerChannel, Buffer | None]]:
        """The levels at which each plane toggles, and the channels in which it starts at 1."""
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
        return self._stage.values(self._x, self._block).resize(16)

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
