"""Winograd's convolution along rows, in exact integers, for processors with no int8 dot product.

Their products take 16 bits anyway, which leaves room for sums of a few inputs and of a few weights.
Four outputs of a 3-wide filter then cost six multiplications, not twelve. Sums wrap around in 32
bits, and are right again once the transform's scale is divided out. A stride makes its pixels one
wider pixel, so a 7-wide filter at stride 2 has four taps.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value, Variable
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer, require_addressable, round_up
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.shared_loops import shared_loop
from bitmill.cpu.codegen.types import I32, Type
from bitmill.cpu.kernels import toom_cook
from bitmill.cpu.kernels.convolution import Convolution, Cost
from bitmill.cpu.kernels.epilogue import blocked
from bitmill.cpu.kernels.layout import Pixel, Plain
from bitmill.cpu.kernels.sweep import Preparation, tiles
from bitmill.cpu.kernels.windows import origin
from bitmill.model import WIDE, Conv, TensorType

_MOST_OUTPUTS = 4
_WIDEST_STRIDE = 4


def _transform(op: Conv, x: TensorType) -> toom_cook.Transform | None:
    """Choose the transform that multiplies least, of those in which nothing overflows."""
    taps, weight, result = -(-op.kernel[1] // op.stride[1]), op.weights.encoding, op.result(x)
    if op.groups > 1 or op.dilation[1] > 1 or op.stride[1] > _WIDEST_STRIDE or taps == 1:
        return None
    largest = op.weights.terms * (x.encoding.count - 1) * max(-weight.low, weight.high)
    counts = range(2, min(_MOST_OUTPUTS, len(toom_cook.POINTS) + 1 - taps, result.shape[2]) + 1)
    fitting = [
        own
        for own in (toom_cook.transform(taps, count) for count in counts)
        if np.abs(own.inputs).sum(axis=1).max() * 255 <= WIDE.high
        and np.abs(own.weights).sum(axis=1).max() * max(-weight.low, weight.high) <= WIDE.high
        and largest * (own.scale & -own.scale) < 1 << 31
    ]
    width = result.shape[2]
    return min(
        fitting, key=lambda own: -(-width // len(own.outputs)) * len(own.inputs), default=None
    )


def _combined(values: Sequence[Value], factors: NDArray[Any]) -> Value:
    """Sum each value times its factor, with one multiplication for each size of factor."""
    total = values[0].like(0)
    for size in np.unique(np.abs(factors[factors != 0])).tolist():
        part = values[0].like(0)
        for k in np.argsort(-factors).tolist():
            if abs(factors[k]) == size:
                part = part + values[k] if factors[k] > 0 else part - values[k]
        total += part * size
    return total


class WinogradConvolution(Convolution):
    """Winograd's method along a row. A unit is the outputs that share one transform."""

    @staticmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        if isa.dot or not isa.dot_pairs or not (own := _transform(op, x)):
            return None
        filters, channels, rows, columns = op.weights.shape
        (outputs, points), width = own.outputs.shape, op.result(x).shape[2]
        units, steps = -(-width // outputs), rows * -(-op.stride[1] * channels // 2)
        # With few units in a row, fetching their weights takes longer than multiplying.
        products = points * (steps + 3) * max(units, 3.5) * isa.byte_cycles / 2
        spreading = 3 * points * units * op.stride[0] * -(-op.stride[1] * channels // isa.block)
        cycles = (products + spreading / -(-filters // isa.lanes)) / width + 2
        return Cost(cycles, 16 * points * op.stride[1] / columns)

    def __init__(self, op: Conv, tensor: Plain, isa: InstructionSet) -> None:
        super().__init__(op, tensor, isa)
        own = _transform(op, tensor.type)
        assert own
        self._plain, self._transform, self.unit, self.tile = tensor, own, tensor.step, 4
        self._outputs, self._points = own.outputs.shape
        self._units = -(-self.shape[2] // self._outputs)
        self._wide_pixel = op.stride[1] * tensor.block
        self._vector = Type(16, max(8, 1 << (self._wide_pixel - 1).bit_length()))
        tensor.allow_overrun(self._points * self._wide_pixel + self._vector.lanes)
        self._unit_bytes = 2 * self._vector.lanes
        self._row_bytes = self._points * self._units * self._unit_bytes
        self._slab_bytes = tensor.samples * tensor.type.shape[1] * self._row_bytes
        self._inputs = Buffer(tensor.slabs * self._slab_bytes)
        """The transformed inputs, as ``[slab][sample][y][point][unit]``."""
        self._sums = Buffer(self._units * self._points * 4 * self.lanes, private=True)
        """The sums as ``[unit][point]``, and then as ``[unit][output]`` in the same place."""

        # A step is a word of a wide pixel that holds a real channel.
        slab, element = np.indices((tensor.slabs, round_up(self._wide_pixel, 2))).reshape(2, -1, 2)
        phase, channel = element // tensor.block, slab * tensor.block + element % tensor.block
        real = (phase < op.stride[1]) & (channel < tensor.type.channels)
        used = real.any(axis=1)
        self._steps = (slab * self._slab_bytes + 2 * element)[used, 0]
        self._pack(*(array[used] for array in (phase * real, channel * real, real)))

    def _pack(self, phase: NDArray[Any], channel: NDArray[Any], real: NDArray[Any]) -> None:
        """Pack weights as ``[block][point][y][step][filter][2]``, for each step's two halves."""
        op, matrix = self.op, self._transform.weights.astype(np.int16)
        filters, _, rows, columns = op.weights.shape
        shape = (-(-filters // self.lanes), self._points, rows, len(real), self.lanes, 2)
        require_addressable(2 * int(np.prod(shape)))
        packed, tap_sums = np.zeros(shape, np.int16), np.empty((filters, rows, columns), np.int64)
        for block, start in enumerate(range(0, filters, self.lanes)):
            values = op.weights.values(slice(start, start + self.lanes))
            tap_sums[start : start + self.lanes] = values.sum(axis=1)
            (taps,) = np.pad(
                blocked(values, self.lanes), [(0, 0)] * 3 + [(0, op.stride[1]), (0, 0)]
            )
            for tap, factors in enumerate(matrix.T):
                own = taps[channel, :, tap * op.stride[1] + phase] * real[..., None, None]
                packed[block] += factors.reshape(-1, 1, 1, 1, 1) * own.transpose(2, 0, 3, 1)
        self._weights = Buffer.holding(packed)
        self.constants = self.borders(tap_sums, self._plain.zero)

    def _at(self, sample: Offset, y: Offset, point: Offset, unit: Offset) -> Pointer:
        row = (sample * self.tensor.type.shape[1] + y) * self._row_bytes
        return self._inputs.at(row + (point * self._units + unit) * self._unit_bytes)

    def preparations(self) -> list[Preparation]:
        return [("transform", self._spread)]

    def _spread(self, code: Function) -> None:
        """Transform the input. What the last unit reads past a row cancels in the real outputs."""
        tensor, stored = self._plain, self._vector._replace(bits=8)
        for slab in code.loop(0, tensor.slabs):
            for sample in code.loop(0, tensor.samples):
                for y in shared_loop(code, tensor.type.shape[1]):
                    for unit in code.loop(0, self._units):
                        corner = origin(self.op, Pixel(sample, 0, unit * self._outputs))
                        first = tensor.at(slab, corner._replace(y=y))
                        values = [
                            code.load(stored, first + k * self._wide_pixel).resize(
                                16, tensor.signed
                            )
                            for k in range(self._points)
                        ]
                        for point, factors in enumerate(self._transform.inputs):
                            at = self._at(sample, y, point, unit) + slab * self._slab_bytes
                            code.store(_combined(values, factors), at)

    def _sum_at(self, unit: Offset, slot: Offset) -> Pointer:
        return self._sums.at((unit * self._points + slot) * (4 * self.lanes))

    def blocks(self, code: Function, stripe: Offset, row: Pixel) -> Iterator[Offset]:
        for point in code.loop(0, self._points):
            for units in tiles(code, self._units, self.isa.byte_sums // self.registers):
                self._multiply(code, stripe, row, point, units)
        scale = self._transform.scale
        twos = (scale & -scale).bit_length() - 1
        for unit in code.loop(0, self._units):
            for at in range(0, 4 * self.lanes, 4 * self.isa.lanes):
                places = [self._sum_at(unit, point) + at for point in range(self._points)]
                sums = [code.load(self.register, place) for place in places]
                for factors, place in zip(self._transform.outputs, places, strict=False):
                    # Modulo 2^32, an odd number has an inverse.
                    exact = _combined(sums, factors) * pow(scale >> twos, -1, 1 << 32)
                    code.store(exact >> twos, place)
        yield stripe

    def _multiply(
        self, code: Function, block: Offset, row: Pixel, point: Offset, units: list[Offset]
    ) -> None:
        op, isa, per_row, step_bytes = self.op, self.isa, len(self._steps), 4 * self.lanes
        assert isa.dot_pairs
        rows = np.arange(op.kernel[0])[:, None] * op.dilation[0] * self._row_bytes
        offsets = OffsetTable(code, (rows + self._steps).ravel())
        start, stop = (OffsetTable(code, bound * per_row)[row.y] for bound in self.taps[0].T)
        weights = self._weights.at(
            (block * self._points + point) * (len(rows) * per_row * step_bytes)
        )
        windows = [self._at(row.sample, origin(op, row).y, point, unit) for unit in units]
        registers, zero = range(0, step_bytes, 4 * isa.lanes), code.literal(self.register, 0)
        sums = [[Variable(zero) for _ in registers] for _ in units]
        for step in code.loop(start, stop):
            pairs = Type(16, 2 * isa.lanes)
            own = [code.load(pairs, weights + step * step_bytes + at) for at in registers]
            for window, totals in zip(windows, sums, strict=True):
                inputs = code.load(I32, window + offsets[step]).splat(isa.lanes).view(16)
                for total, weight in zip(totals, own, strict=True):
                    total.value = isa.pin(isa.dot_pairs(total.value, inputs, weight))
        for unit, totals in zip(units, sums, strict=True):
            for at, total in zip(registers, totals, strict=True):
                code.store(total.value, self._sum_at(unit, point) + at)

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> Iterator[Value]:
        unit, output = np.divmod(np.arange(self.shape[2]), self._outputs)
        slots = OffsetTable(code, (unit * self._points + output) * 4 * self.lanes)
        sums = (code.load(Type(32, self.lanes), self._sums.at(slots[pixel.x])) for pixel in pixels)
        return self.completed(code, block, pixels, ((total, 0) for total in sums))
