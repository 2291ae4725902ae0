"""Convolution by the paired cell: one XOR, one select and one popcount for two words of products.

For activation bits a0, a1 and weight bits w0, w1::

    F = (a0 ^ w1) ? (a0 ^ a1) : ~(w0 ^ w1)
    a0·w0 + a1·w1 = F + a0·a1 - (1 - w0)(1 - w1)

The second term is counted once a pixel, for all filters; the third is a constant.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.types import I32, Type
from bitmill.cpu.kernels import planes
from bitmill.cpu.kernels.convolution import Cost
from bitmill.cpu.kernels.epilogue import blocked
from bitmill.cpu.kernels.layout import Bits, Pixel, exponents
from bitmill.cpu.kernels.pairs import PairedActivations, Pairing
from bitmill.cpu.kernels.register_tile import Pass, RegisterTile, Sums, Trip
from bitmill.cpu.kernels.sweep import Preparation, tile_runs
from bitmill.model import Conv, TensorType, Weights

_STEPS_IN_A_BYTE = 255 // 8
_MAX_BORDER_VARIANTS = 4
_SMALL_IMAGE = 100


class BitConvolution(RegisterTile):
    reads = Bits

    @staticmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        filters, channels, rows, _ = op.weights.shape
        if op.groups > 1 and filters // op.groups % isa.block_for(filters):
            return None  # a block of filters must share its activations
        pairing = Pairing.of(op, x.encoding, isa)
        passes = len(pairing.exponents) * op.weights.encoding.bits
        steps = passes * rows * len(pairing.first_columns) * pairing.pairs
        packing = (1 + x.encoding.bits * -(-channels // isa.block)) / -(
            -filters // op.groups // isa.lanes
        )
        cycles = (steps * (0.9 if pairing.twins else 1) + packing) * isa.bit_cycles
        return Cost(cycles, op.weights.encoding.bits)

    def __init__(self, op: Conv, tensor: Bits, isa: InstructionSet) -> None:
        super().__init__(op, tensor, isa, isa.bit_sums)
        self._pairing = pairing = Pairing.of(op, tensor.type.encoding, isa)
        weight_exponents = exponents(op.weights.encoding)
        # Sums can start from the activations' term if they are never doubled on the way. The
        # term's odd half then picks from twice the constants, which a small image would not repay.
        large = self.shape[1] * self.shape[2] > _SMALL_IMAGE
        self._seeded = large and not any(pairing.exponents + weight_exponents)
        self._halves = self._seeded and op.weights.encoding.step == 2
        set_bytes = self.kinds * 4 * self.lanes if self._halves else 0
        self._pairs = pairs = PairedActivations(op, tensor, isa, set_bytes)
        self.prepares_privately = pairs.terms.private
        self._find_borders()
        taps = pairing.first_columns[:: self._unrolled]
        self._tap_bytes = op.dilation[1] * pairs.pixel_bytes
        pair_offsets = np.arange(pairing.pairs)[:, None] * pairs.slab_bytes
        self.row_steps = (pair_offsets + taps * self._tap_bytes).ravel()
        self.row_bytes = op.dilation[0] * tensor.pitch * pairs.pixel_bytes
        self.step_bytes = self._unrolled * pairing.words * 4 * self.lanes
        self.steps = op.kernel[0] * len(self.row_steps)
        self.unit = tensor.type.encoding.step * (2 if self._halves else 1)
        passes = [
            Pass(own + other, plane * pairing.pairs * pairs.slab_bytes, weight_plane)
            for plane, own in enumerate(pairing.exponents)
            for weight_plane, other in enumerate(weight_exponents)
        ]
        self.passes = sorted(passes, reverse=True)
        self.weights, self.constants = self.pack(op.weights)

    def _find_borders(self) -> None:
        """Unroll a row of taps if registers allow; then each border's tile skips its padding."""
        columns, width = self.op.kernel[1], self.shape[2]
        unrolls = self._pairing.taps == 1 and columns <= self.isa.unrolled_taps
        self._unrolled = columns if unrolls else 1
        self._variants, self._variant_at = {}, np.zeros(width, int)
        for run in tile_runs(width, self.tile):
            patterns = self.taps[1][np.array(run)[:, None] + np.arange(run.step)]
            self._variants[run.step], found = np.unique(patterns, axis=0, return_inverse=True)
            self._variant_at[run] = found.ravel()
        count = sum(map(len, self._variants.values()))
        self._skips_columns = unrolls and width > 1 and count <= _MAX_BORDER_VARIANTS

    def pack(self, weights: Weights) -> tuple[Buffer, NDArray[np.int64]]:
        """Lay the weights out as the cell reads them, with the constants that go with them."""
        words, activation = planes.weight_words(weights), self.tensor.type.encoding
        first, second = self._pairing.split(words)
        neither = planes.per_tap(np.bitwise_count(~(first | second)), weights.encoding)
        neither = self.over_real_taps(neither, self._skips_columns)
        visits = sum(1 << exponent for exponent in self._pairing.exponents)
        constants = self.borders(planes.tap_sums(words, weights), activation.low)
        constants -= activation.step * weights.encoding.step * visits * neither
        if self._halves:
            constants = np.column_stack([constants, constants + activation.step])
        cells = np.stack([second, ~(first ^ second)][: self._pairing.words], axis=-1).swapaxes(3, 4)
        return Buffer.holding(blocked(cells, self.lanes)), constants

    def preparations(self) -> list[Preparation]:
        return [("pairs", self._pairs.write), ("terms", self._pairs.terms.write)]

    def begin(self, code: Function, block: Offset) -> None:
        super().begin(code, block)
        blocks = -(-self.shape[0] // self.op.groups // self.lanes)
        self._group = code.index(code.scalar(block) / blocks) if self.op.groups > 1 else 0

    def activations(self, code: Function, block: Offset, pixel: Pixel) -> Pointer:
        return self._pairs.at(self._group, self.position(pixel))

    def start(self, code: Function, pixel: Pixel) -> Value:
        if not self._seeded:
            return super().start(code, pixel)
        at = self._pairs.terms.at(self._group, self.position(pixel))
        return code.load(I32, at).splat(self.isa.lanes)

    def finish(self, code: Function, total: Value, pixel: Pixel) -> tuple[Value, Offset]:
        terms, at = self._pairs.terms, (self._group, self.position(pixel))
        if self._seeded:
            return total, code.index(code.load(I32, terms.odd_at(*at))) if self._halves else 0
        term = code.load(I32, terms.at(*at)).splat(self.lanes)
        return total * self.op.weights.encoding.step + term, 0

    def accumulate(self, code: Function, sums: Sums, pixels: Sequence[Pixel], trip: Trip) -> None:
        if not self._skips_columns:
            self._count(code, sums, trip, [(0, self._unrolled)] * len(pixels))
            return
        found = code.scalar(OffsetTable(code, self._variant_at)[pixels[0].x])
        variants = self._variants[len(pixels)].tolist()
        for number, spans in enumerate(variants):
            with code.when(found.compare("eq", number)) if len(variants) > 1 else nullcontext():
                self._count(code, sums, trip, spans)

    def _count(self, code: Function, sums: Sums, trip: Trip, spans: Sequence[Any]) -> None:
        if not self.isa.counts_bytes:
            for step in code.loop(trip.start, trip.stop):
                self._step(code, sums, trip, spans, step, 32)
            return
        for start in code.loop(trip.start, trip.stop, _STEPS_IN_A_BYTE):
            counts = [self.variables(code.literal(Type(8, 4 * self.isa.lanes), 0)) for _ in sums]
            for step in code.loop(start, code.clamp(start + _STEPS_IN_A_BYTE, high=trip.stop)):
                self._step(code, counts, trip, spans, step, 8)
            for totals, parts in zip(sums, counts, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    total.value = self.isa.add_bytes(total.value, part.value)

    def _step(
        self, code: Function, sums: Sums, trip: Trip, spans: Sequence[Any], step: Offset, bits: int
    ) -> None:
        self.prefetch(code)
        cells = [
            (window + trip.steps[step] + tap * self._tap_bytes, tap, totals)
            for window, totals, span in zip(trip.windows, sums, spans, strict=True)
            for tap in range(*span)
        ]
        loaded: dict[int, list[Value]] = {}
        # In the order of the activations, so that each is loaded once and soon dropped.
        for pointer, tap, totals in sorted(cells, key=lambda cell: cell[0].offset.constant):
            first, differ = self._pairs.load(code, pointer)
            if tap not in loaded:
                at = trip.weights + step * self.step_bytes + tap * self.step_bytes // self._unrolled
                loaded[tap] = self._load_weights(code, at, self._pairing.words * self.registers)
            words = self._cells(first, differ, loaded[tap])
            words = self._held(word.view(bits).intrinsic("ctpop") for word in words)
            for total, count in zip(totals, words, strict=True):
                total.value = self.isa.pin(total.value + count)

    def _load_weights(self, code: Function, pointer: Pointer, count: int) -> list[Value]:
        offsets = range(0, count * 4 * self.isa.lanes, 4 * self.isa.lanes)
        if self.isa.loads_fours and count % 4 == 0:
            return [w for at in offsets[::4] for w in code.load_four(self.register, pointer + at)]
        return [code.load(self.register, pointer + at) for at in offsets]

    def _cells(self, first: Value, differ: Value, weights: list[Value]) -> list[Value]:
        if self.isa.twin_cell and self._pairing.twins:
            return [self.isa.twin_cell(first, differ, weight) for weight in weights]
        # Each operation is done for all registers before the next, which suits in-order cores.
        masks = self._held(first ^ second for second in weights[: self.registers])
        return self._held(
            self.isa.select(mask, differ, agree)
            for mask, agree in zip(masks, weights[self.registers :], strict=True)
        )

    def _held(self, values: Iterable[Value]) -> list[Value]:
        scratch = self.isa.scratch
        return [value.pinned(scratch[k]) if scratch else value for k, value in enumerate(values)]
