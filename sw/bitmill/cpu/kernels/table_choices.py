"""The table kernel's tables, and the pass that finds which one each four activations choose."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value, Variable
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import ALIGNMENT, Buffer, Offset, Pointer
from bitmill.cpu.codegen.shared_loops import shared_loop
from bitmill.cpu.kernels.layout import Bits, exponents
from bitmill.cpu.kernels.planes import Terms
from bitmill.model import Conv, Encoding


@cache
def tables(encoding: Encoding) -> NDArray[np.uint8]:
    """Return products as ``[second nibble of activations, first nibble, weights' nibble]``."""
    nibbles = np.arange(16)
    ones, products = np.bitwise_count(nibbles), np.bitwise_count(nibbles[:, None] & nibbles)
    if encoding.bits == 1:
        entries = (ones[:, None] + 1) // 2 + ones // 2 - products
        return np.asarray((entries[:, None] << 4) + entries)
    return np.asarray((products[:, None] << exponents(encoding)[1]) + products)


class TableChoices:
    """Tables' offsets as uint16 ``[digit][position][nibble]``. A digit is two planes."""

    def __init__(self, op: Conv, tensor: Bits, isa: InstructionSet) -> None:
        self._op, self._tensor = op, tensor
        self.terms = Terms(op, tensor, isa, [range(op.kernel[1])])
        self.nibbles = -(-tensor.type.channels // 4)
        self.digits = -(-len(tensor.exponents) // 2)
        self.pixel_bytes = 2 * self.nibbles
        size = self.digits * self.terms.positions * self.pixel_bytes
        self._buffer = Buffer(size, private=self.terms.private)
        tensor.allow_overrun(4 * op.stride[1] + ALIGNMENT)

    def at(self, digit: Offset, position: Offset) -> Pointer:
        return self._buffer.at((digit * self.terms.positions + position) * self.pixel_bytes)

    def write(self, code: Function) -> None:
        whole, rest = divmod(self._tensor.type.channels, 32)
        for position in shared_loop(code, self.terms.positions, self.terms.type.lanes):
            term = Variable(code.literal(self.terms.type, 0))
            for start, stop, channels in (0, whole, 32), (whole, self._tensor.slabs, rest):
                for word in code.loop(start, stop):
                    term.value += self._word(code, word, position, channels)
            code.store(term.value, self.terms.map_at(0, 0, position))

    def _word(self, code: Function, word: Offset, position: Offset, channels: int) -> Value:
        """Store one word's choices at some positions. Returns its share of their terms."""
        tensor, weight = self._tensor, self._op.weights.encoding

        def load(plane: int, position: Offset) -> Value:
            at = (word + plane * tensor.plane_slabs) * tensor.slab_bytes + position * 4
            return code.load(self.terms.type, tensor.start + at) & (1 << channels) - 1

        planes = [load(plane, position) for plane in range(len(tensor.exponents))]
        term = planes[0].like(0)
        for plane, exponent in zip(planes, tensor.exponents, strict=True):
            term += plane.intrinsic("ctpop") * (weight.low << exponent)
        if len(planes) == 1:
            (bits,) = planes
            pairs = bits ^ bits >> 2
            odd = ((pairs ^ pairs >> 1) & 0x11111111).intrinsic("ctpop")
            term += (bits.intrinsic("ctpop") + odd >> 1) * (weight.step * (weight.count - 1))
            planes.append(load(0, position + self._op.stride[1]))
        planes.append(term.like(0))
        for digit in range(self.digits):
            first, second = planes[2 * digit : 2 * digit + 2]
            even = (first & 0x0F0F0F0F | second << 4 & 0xF0F0F0F0).view(8)
            odd = (first >> 4 & 0x0F0F0F0F | second & 0xF0F0F0F0).view(8)
            size = even.type.lanes
            order = [k + side for k in range(size) for side in (0, size)]
            offsets = even.shuffle(order, odd).resize(16, signed=False) << 4
            for lane in range(first.type.lanes):
                own = offsets.shuffle(range(8 * lane, 8 * lane + -(-channels // 4)))
                code.store(own, self.at(digit, position + lane) + word * 16)
        return term
