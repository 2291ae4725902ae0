"""Convolution by int8 dot products, four activations a step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer, require_addressable
from bitmill.cpu.codegen.values import I32
from bitmill.cpu.kernels.convolution import Convolution, Cost, Pass, Sums, Trip
from bitmill.cpu.kernels.layout import Pixel, Plain
from bitmill.cpu.kernels.tails import Tails, tail_bytes
from bitmill.model import Conv, Encoding


def weight_slices(op: Conv) -> int:
    """Weights beyond int8 are split into ``2 * high + low``."""
    return 1 if op.weights.encoding.high < 128 else 2


def _cover(offsets: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The fewest 4-byte words that cover some bytes, and each byte's place in those words."""
    starts: list[int] = []
    for offset in np.sort(offsets).tolist():
        if not starts or offset >= starts[-1] + 4:
            starts.append(offset)
    words = np.searchsorted(starts, offsets, side="right") - 1
    return np.array(starts), words * 4 + offsets - np.array(starts)[words]


class ByteConvolution(Convolution):
    @staticmethod
    def cost(op: Conv, x: Encoding, isa: InstructionSet) -> Cost | None:
        _, channels, rows, columns = op.weights.shape
        return Cost(weight_slices(op) * rows * -(-columns * channels // 4) * isa.byte_cycles, 8)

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

        slab, within = np.divmod(np.arange(reach), tensor.block)
        column_offsets = np.arange(columns)[:, None] * op.dilation[1] * tensor.pixel_bytes
        offsets = (column_offsets + slab * tensor.slab_bytes + within).ravel()
        tail = tail_bytes(op, tensor, isa)
        self._tails = Tails(op, tensor, isa, tail) if tail else None
        self.row_steps, places = _cover(offsets[: len(offsets) - tail])
        self.row_bytes = op.dilation[0] * tensor.pitch * tensor.pixel_bytes
        self.step_bytes, self.unit = 4 * self.lanes, tensor.step
        slices = weight_slices(op)
        self.passes = [Pass(slices - 1 - k, 0, k) for k in range(slices)]

        self._row_words = rows * len(self.row_steps)
        self.steps = steps = self._row_words + (self._tails.words if self._tails else 0)
        places = np.column_stack([
            np.arange(rows)[:, None] * 4 * len(self.row_steps) + places,
            4 * self._row_words + np.arange(rows * tail).reshape(rows, tail),
        ])  # fmt: skip
        require_addressable(len(starts) * slices * steps * self.step_bytes)
        inner = (isa.lanes, 4) if isa.dot_by_lane else (4, isa.lanes)
        packed = np.empty((len(starts), slices, steps, self.registers, *inner), np.int8)
        tap_sums = np.empty((filters, rows, columns), np.int64)
        for block, start in enumerate(starts):
            chosen = slice(start, start + self.lanes)
            values = op.weights.values(chosen).transpose(0, 2, 3, 1)
            tap_sums[chosen] = values.sum(axis=3)
            spread = np.zeros((self.lanes, rows, columns, reach), np.int16)
            for lane, first in enumerate(own[chosen] - first_slabs[block] * tensor.block):
                spread[lane, ..., first : first + depth] = values[lane]
            words = np.zeros((self.lanes, 4 * steps), np.int16)
            words[..., places] = spread.reshape(self.lanes, rows, -1)
            quads = words.reshape(self.registers, isa.lanes, steps, 4)
            quads = quads.transpose(2, 0, 1, 3) if isa.dot_by_lane else quads.transpose(2, 0, 3, 1)
            packed[block] = [quads] if slices == 1 else [quads >> 1, quads & 1]
        self.weights = Buffer.holding(packed)
        self.constants = tensor.zero * self.over_real_taps(tap_sums)

    def prepare(self, code: Function) -> None:
        if self._tails:
            self._tails.write(code)

    def activations(self, code: Function, block: Offset, pixel: Pixel) -> Pointer:
        first = code.lookup(self._first_offsets)[block]
        pointer = self.tensor.buffer.at(first + self.position(pixel) * self.tensor.pixel_bytes)
        return replace(pointer, packed=True)

    def accumulate(self, code: Function, sums: Sums, pixels: Sequence[Pixel], trip: Trip) -> None:
        for step in code.loop(trip.start, trip.stop):
            self.prefetch(code)
            quads = [window + trip.steps[step] for window in trip.windows]
            self._step(code, sums, quads, trip.weights + step * self.step_bytes)
        if self._tails:
            for word in code.loop(0, self._tails.words):
                quads = [self._tails.at(pixel, word) for pixel in pixels]
                weights = trip.weights + (word + self._row_words) * self.step_bytes
                self._step(code, sums, quads, weights)

    def _step(self, code: Function, sums: Sums, quads: list[Pointer], at: Pointer) -> None:
        weights = self.load_weights(code, at, self.registers)
        for pointer, registers in zip(quads, sums, strict=True):
            quad = self.isa.spread(code.load(I32, pointer), self.isa.lanes)
            for total, weight in zip(registers, weights, strict=True):
                total.value = self.isa.pin(self.isa.dot(total.value, quad, weight))
