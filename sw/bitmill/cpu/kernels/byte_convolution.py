"""Convolution by integer multiplications, on one 32-bit word of activations a step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer, require_addressable
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.types import I32
from bitmill.cpu.kernels.convolution import Cost
from bitmill.cpu.kernels.layout import Pixel, Plain
from bitmill.cpu.kernels.register_tile import Pass, RegisterTile, Sums, Trip
from bitmill.cpu.kernels.sweep import Preparation
from bitmill.cpu.kernels.tails import Tails, tail_bytes
from bitmill.model import Conv, TensorType


def weight_bytes(op: Conv) -> int:
    return 1 if op.weights.encoding.high < 128 else 2


def window_words(op: Conv, isa: InstructionSet, per_word: int) -> int:
    """Return the steps of a window. A block of filters reads the channels of all its groups."""
    filters, channels, rows, columns = op.weights.shape
    groups = min(op.groups, -(-isa.block_for(filters) * op.groups // filters))
    return rows * -(-columns * channels * groups // per_word)


def _cover(offsets: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Find the fewest 4-byte words that cover some bytes, and each byte's place in those words."""
    starts: list[int] = []
    for offset in np.sort(offsets).tolist():
        if not starts or offset >= starts[-1] + 4:
            starts.append(offset)
    words = np.searchsorted(starts, offsets, side="right") - 1
    return np.array(starts), words * 4 + offsets - np.array(starts)[words]


class ByteConvolution(RegisterTile):
    """Dot products of four bytes. Weights beyond int8 take two passes, as ``2 * high + low``."""

    @staticmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        size = weight_bytes(op)
        return (
            Cost(size * window_words(op, isa, 4) * isa.byte_cycles, 8 * size) if isa.dot else None
        )

    def __init__(self, op: Conv, tensor: Plain, isa: InstructionSet) -> None:
        super().__init__(op, tensor, isa, isa.byte_sums)
        filters, depth, rows, columns = op.weights.shape
        # A block of filters reads a run of channels that holds all its groups, with zero weights
        # for the groups of others.
        own = np.arange(filters) // (filters // op.groups) * depth
        starts = np.arange(0, filters, self.lanes)
        ends = own[np.minimum(starts + self.lanes, filters) - 1] + depth
        reach = int((ends - own[starts] // tensor.block * tensor.block).max())
        last = -(-(tensor.type.channels - reach) // tensor.block)
        first_slabs = np.minimum(own[starts] // tensor.block, last)
        self._first_offsets = first_slabs * tensor.slab_bytes
        if op.groups > 1:
            tensor.allow_overrun(tensor.slab_bytes + 4)  # a run may end past the last block

        size = tensor.bits // 8
        slab, within = np.divmod(np.arange(reach), tensor.block)
        column_offsets = np.arange(columns)[:, None] * op.dilation[1] * tensor.pixel_bytes
        offsets = (column_offsets + slab * tensor.slab_bytes + within * size).ravel()
        tail = tail_bytes(op, tensor, isa)
        self._tails = Tails(op, tensor, isa, tail) if tail else None
        self.row_steps, places = _cover(offsets[: len(offsets) - tail])
        self.row_bytes = op.dilation[0] * tensor.pitch * tensor.pixel_bytes
        slices, self._weight_bytes = (weight_bytes(op), 1) if size == 1 else (1, weight_bytes(op))
        self.step_bytes, self.unit = 4 // size * self._weight_bytes * self.lanes, tensor.step
        self.passes = [Pass(slices - 1 - k, 0, k) for k in range(slices)]

        self._row_words = rows * len(self.row_steps)
        self.steps = steps = self._row_words + (self._tails.words if self._tails else 0)
        places = np.column_stack([
            np.arange(rows)[:, None] * 4 * len(self.row_steps) + places,
            4 * self._row_words + np.arange(rows * tail).reshape(rows, tail),
        ]) // size  # fmt: skip
        require_addressable(len(starts) * slices * steps * self.step_bytes)
        shape = (len(starts), slices, steps, self.lanes, 4 // size)
        packed = np.empty(shape, f"i{self._weight_bytes}")
        tap_sums = np.empty((filters, rows, columns), np.int64)
        for block, start in enumerate(starts):
            chosen = slice(start, start + self.lanes)
            values = op.weights.values(chosen).transpose(0, 2, 3, 1)
            tap_sums[chosen] = values.sum(axis=3)
            spread = np.zeros((self.lanes, rows, columns, reach), np.int16)
            for lane, first in enumerate(own[chosen] - first_slabs[block] * tensor.block):
                spread[lane, ..., first : first + depth] = values[lane]
            words = np.zeros((self.lanes, 4 // size * steps), np.int16)
            words[..., places] = spread.reshape(self.lanes, rows, -1)
            quads = words.reshape(self.lanes, steps, -1).swapaxes(0, 1)
            packed[block] = [quads] if slices == 1 else [quads >> 1, quads & 1]
        self.weights = Buffer.holding(self._arranged(packed))
        self.constants = self.borders(tap_sums, tensor.zero)

    def _arranged(self, packed: NDArray[Any]) -> NDArray[Any]:
        """Return weights ``[..., filter, element of the word]`` as a step reads them."""
        return packed

    def preparations(self) -> list[Preparation]:
        return [("tails", self._tails.write)] if self._tails else []

    def activations(self, code: Function, block: Offset, pixel: Pixel) -> Pointer:
        first = OffsetTable(code, self._first_offsets)[block]
        pointer = self.tensor.start + (first + self.position(pixel) * self.tensor.pixel_bytes)
        return replace(pointer, packed=True)

    def accumulate(self, code: Function, sums: Sums, pixels: Sequence[Pixel], trip: Trip) -> None:
        words = self._words_together()
        for step in code.loop(trip.start, trip.stop, words):
            self.prefetch(code)
            for k in range(0, words, 4):
                quads = [window + trip.steps[step] + 4 * k for window in trip.windows]
                weights = trip.weights + (step + k) * self.step_bytes
                self._step(code, sums, quads, weights, min(4, words - k))
        if self._tails:
            for word in code.loop(0, self._tails.words):
                quads = [self._tails.at(pixel, word) for pixel in pixels]
                weights = trip.weights + (word + self._row_words) * self.step_bytes
                self._step(code, sums, quads, weights, 1)

    def _words_together(self) -> int:
        """Count the steps that always read neighbouring words, if one load can serve them."""
        steps = self.row_steps
        for count in (4, 5, 6, 3, 2) if self.isa.dot_by_element else ():
            if len(steps) % count == 0 and (np.diff(steps.reshape(-1, count)) == 4).all():
                return count
        return 1

    def _step(
        self, code: Function, sums: Sums, quads: list[Pointer], at: Pointer, words: int
    ) -> None:
        isa = self.isa
        if isa.dot_by_element:
            # Pinning keeps a plain load and an indexed multiply, and the loads ahead of their use.
            loaded = [isa.pin(code.load(self.register, pointer)) for pointer in quads]
        for k in range(words):
            weights = self._weights(code, at + k * self.step_bytes)
            for pixel, registers in enumerate(sums):
                if isa.dot_by_element:
                    quad = loaded[pixel].shuffle([k] * isa.lanes)
                else:
                    quad = code.load(I32, quads[pixel]).splat(isa.lanes)
                for total, weight in zip(registers, weights, strict=True):
                    total.value = isa.pin(self._add(total.value, quad.view(8), weight))

    def _weights(self, code: Function, at: Pointer) -> list[Value]:
        size = self.step_bytes // self.registers
        return [code.load(self.register, at + k * size) for k in range(self.registers)]

    def _add(self, total: Value, inputs: Value, weights: Value) -> Value:
        assert self.isa.dot
        return self.isa.dot(total, inputs, weights)
