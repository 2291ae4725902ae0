"""What the kernels on bit planes share: the weights' words, and each window's activation term."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Variable
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import ALIGNMENT, Buffer, Offset, Pointer, round_up
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.shared_loops import shared_loop
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.layout import Bits, Pixel, exponents
from bitmill.cpu.kernels.windows import origin
from bitmill.model import TERNARY, Conv, Encoding, Weights

_FEW_WORDS = 8192


def weight_words(weights: Weights) -> NDArray[np.uint32]:
    """Return bit planes as ``[filter, plane, y, x, word of 32 channels]``."""
    filters, channels, rows, columns = weights.shape
    planes = weights.planes
    if weights.encoding == TERNARY:
        planes = np.stack([planes[0] | planes[1], planes[1]])
    shape = (len(planes), filters, rows, columns, -1)
    if channels % 8:
        bits = np.unpackbits(planes, axis=2, count=weights.terms, bitorder="little")
        planes = np.packbits(bits.reshape(shape), axis=4, bitorder="little")
    planes = planes.reshape(shape)
    words = np.zeros((*shape[:4], -(-channels // 32)), np.uint32)
    words.view(np.uint8)[..., : planes.shape[4]] = planes
    return words.swapaxes(0, 1)


def per_tap(counts: NDArray[Any], encoding: Encoding) -> Any:
    """Sum ``[filter, plane, y, x, part]`` over its parts and its planes, each at its worth."""
    return np.einsum("fpyxw,p->fyx", counts, 1 << np.array(exponents(encoding)))


def tap_sums(words: NDArray[np.uint32], weights: Weights) -> Any:
    """Return the sum of the weights' values, as ``[filter, y, x]``."""
    encoding = weights.encoding
    codes = per_tap(np.bitwise_count(words), encoding)
    return encoding.step * codes + encoding.low * weights.shape[1]


class Terms:
    """The part of every filter's sum that depends on the activations alone.

    It is a window's sum over some maps, which hold an int32 for each position of the tensor.
    Positions run across the lanes here, so it costs a small fraction of the convolution.
    """

    def __init__(
        self, op: Conv, tensor: Bits, isa: InstructionSet, columns: list[Any], odd: int = 0
    ) -> None:
        """Plan the terms, with each map summed over its own `columns` of the window.

        Unless `odd` is 0, terms are halved, and it is stored beside those that were odd.
        """
        self._op, self._tensor, self._columns, self._odd = op, tensor, columns, odd
        positions = tensor.samples * tensor.area
        self.type = Type(32, min(isa.lanes, 1 << (positions - 1).bit_length()))
        self.positions = round_up(positions, self.type.lanes)
        self._bytes = 4 * self.positions + ALIGNMENT
        self.private = positions * tensor.slabs * len(tensor.exponents) <= _FEW_WORDS
        """Whether a thread prepares the tensor sooner than it could fetch another's results."""
        self._maps, self._sums, self._odds = (
            Buffer(op.groups * count * self._bytes, private=self.private)
            for count in (len(columns), 1, 1)
        )

    def map_at(self, group: Offset, number: int, position: Offset) -> Pointer:
        return self._maps.at((group * len(self._columns) + number) * self._bytes + position * 4)

    def at(self, group: Offset, position: Offset) -> Pointer:
        return self._sums.at(group * self._bytes + position * 4)

    def odd_at(self, group: Offset, position: Offset) -> Pointer:
        return self._odds.at(group * self._bytes + position * 4)

    def write(self, code: Function) -> None:
        op, tensor, lanes = self._op, self._tensor, self.type.lanes
        rows = np.arange(op.kernel[0])[:, None] * op.dilation[0] * tensor.pitch
        offsets = np.concatenate([
            4 * (rows + np.asarray(columns) * op.dilation[1]).ravel() + k * self._bytes
            for k, columns in enumerate(self._columns)
        ])  # fmt: skip
        _, height, width = op.result(tensor.type).shape
        last = tensor.position(origin(op, Pixel(tensor.samples - 1, height - 1, width - 1)))
        assert isinstance(last, int)
        table = OffsetTable(code, offsets)
        for group in code.loop(0, op.groups):
            for position in shared_loop(code, last + 1, lanes):
                total = Variable(code.literal(self.type, 0))
                for k in code.loop(0, len(offsets), unroll=16):
                    total.value += code.load(self.type, self.map_at(group, 0, position) + table[k])
                if self._odd:
                    code.store((total.value & 1) * self._odd, self.odd_at(group, position))
                    total.value >>= 1
                code.store(total.value, self.at(group, position))
