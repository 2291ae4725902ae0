"""Convolution with one filter a channel. A lane is a channel, and no lanes are mixed."""

from collections.abc import Iterator, Sequence

import numpy as np

from bitmill.cpu.codegen.ir import Function, Value, Variable, concatenate
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.convolution import Convolution, Cost
from bitmill.cpu.kernels.epilogue import blocked
from bitmill.cpu.kernels.layout import Pixel, Plain
from bitmill.cpu.kernels.windows import origin
from bitmill.model import Conv, TensorType

_UNROLLED_PAIRS = 13


class Depthwise(Convolution):
    """Takes taps in pairs, which x86 multiplies and adds in one instruction."""

    @staticmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        if op.weights.shape[:2] != (op.groups, 1) or op.groups == 1:
            return None
        return Cost(0.4 * op.weights.terms, 16)

    def __init__(self, op: Conv, tensor: Plain, isa: InstructionSet) -> None:
        super().__init__(op, tensor, isa)
        self._plain, self.unit = tensor, tensor.step
        self.tile = max(1, isa.byte_sums * 2 // 3 // self.registers)
        values = op.weights.values()[:, 0]
        self.constants = self.borders(values, tensor.zero)

        # A pair lies in one column where it can: the next pixel of the tile then needs it too.
        rows, columns = op.kernel
        taps = np.arange(rows * columns).reshape(rows, columns)
        stacked = taps[: rows // 2 * 2].reshape(-1, 2, columns).swapaxes(1, 2)
        order = np.concatenate([stacked.ravel(), taps[rows // 2 * 2 :].ravel()])
        weights = values.reshape(len(values), -1)[:, order]
        if len(order) % 2:
            order, weights = np.append(order, order[-1]), np.pad(weights, ((0, 0), (0, 1)))
        y, x = np.divmod(order.reshape(-1, 2), columns)
        self._odd = rows * columns % 2
        self._offsets = (
            y * op.dilation[0] * tensor.pitch + x * op.dilation[1]
        ) * tensor.pixel_bytes

        # x86 interleaves two registers within each 16 bytes, which leaves channels in this order.
        self._order = np.arange(self.lanes)
        if isa.dot_pairs and self.registers == 2:
            self._order = self._order.reshape(-1, 2, 4).swapaxes(0, 1).ravel()
        pairs = blocked(weights.reshape(len(weights), -1, 2), self.lanes)[..., self._order]
        self._weights = Buffer.holding(pairs.swapaxes(2, 3) if isa.dot_pairs else pairs)

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> Iterator[Value]:
        tensor, count, isa = self._plain, len(self._offsets), self.isa
        windows = [tensor.at(block, origin(self.op, pixel)) for pixel in pixels]
        zero = code.literal(self.register, 0)
        sums = [[Variable(zero) for _ in range(self.registers)] for _ in pixels]
        for pair in code.loop(0, count, unroll=_UNROLLED_PAIRS):
            at = self._weights.at((block * count + pair) * (4 * self.lanes))
            weights = code.load(Type(16, 2 * self.lanes), at)
            offsets = [OffsetTable(code, column)[pair] for column in self._offsets.T]
            for window, totals in zip(windows, sums, strict=True):
                first, second = (
                    code.load(Type(tensor.bits, self.lanes), window + offset, settled=True).resize(
                        16, tensor.signed
                    )
                    for offset in offsets
                )
                taps = [first] if self._odd and pair == count - 1 else [first, second]
                for k, total in enumerate(totals):
                    total.value = isa.pin(self._add(total.value, taps, weights, k))
        back = np.argsort(self._order).tolist()
        results = (concatenate([total.value for total in totals]).shuffle(back) for totals in sums)
        return self.completed(code, block, pixels, ((total, 0) for total in results))

    def _add(self, total: Value, taps: list[Value], weights: Value, k: int) -> Value:
        """Add one or two taps' products to a pixel's `k`th register."""
        size = self.isa.lanes
        channels = self._order[k * size :][:size].tolist()
        if self.isa.dot_pairs:
            inputs = taps[0].shuffle(
                [c + side for c in channels for side in (0, self.lanes)], taps[-1]
            )
            own = weights.shuffle(range(2 * k * size, 2 * (k + 1) * size))
            return self.isa.dot_pairs(total, inputs, own)
        for side, tap in zip((0, self.lanes), taps, strict=False):
            own = weights.shuffle([c + side for c in channels])
            total += tap.shuffle(channels).resize(32) * own.resize(32)
        return total
