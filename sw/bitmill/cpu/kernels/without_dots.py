"""The int8 convolution on processors that have no dot product of four bytes."""

from collections.abc import Sequence
from itertools import chain, cycle, pairwise
from typing import Any

from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Pointer
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.byte_convolution import ByteConvolution, weight_bytes, window_words
from bitmill.cpu.kernels.convolution import Cost
from bitmill.cpu.kernels.layout import Pixel, Shorts
from bitmill.cpu.kernels.register_tile import Sums, Trip
from bitmill.model import Conv, TensorType


class ShortConvolution(ByteConvolution):
    """Dot products of two 16-bit values, for processors that have none of bytes."""

    reads = Shorts

    @staticmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        cost = Cost(window_words(op, isa, 2) * isa.byte_cycles / 2, 8 * weight_bytes(op))
        return cost if isa.dot_pairs and not isa.dot else None

    def _weights(self, code: Function, at: Pointer) -> list[Value]:
        stored, size = (
            Type(8 * self._weight_bytes, 2 * self.isa.lanes),
            self.step_bytes // self.registers,
        )
        return [code.load(stored, at + k * size).resize(16) for k in range(self.registers)]

    def _add(self, total: Value, inputs: Value, weights: Value) -> Value:
        assert self.isa.dot_pairs
        return self.isa.dot_pairs(total, inputs.view(16), weights)


class WideningConvolution(ByteConvolution):
    """NEON without dot products: bytes are multiplied into 16 bits, and those added in pairs."""

    @staticmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        size = weight_bytes(op)
        cost = Cost(size * window_words(op, isa, 4) * isa.byte_cycles, 8 * size)
        return cost if isa.add_halves and not isa.dot else None

    def _arranged(self, packed: NDArray[Any]) -> NDArray[Any]:
        """Arrange weights so that a register's first half has each filter's first two."""
        halves = packed.reshape(-1, self.isa.lanes, 2, 2).swapaxes(1, 2)
        # Two products fit in 16 bits together, unless both are -128 times -128.
        self._two_fit = not (halves == -128).all(axis=1).any()
        return halves

    def _step(
        self, code: Function, sums: Sums, quads: list[Pointer], at: Pointer, words: int
    ) -> None:
        isa, half = self.isa, 2 * self.isa.lanes
        assert isa.add_halves
        weights = [weight.view(8) for weight in self._weights(code, at)]

        def pairs(pointer: Pointer) -> list[Value]:
            return [isa.pin(code.load(Type(16), pointer + k).splat(half)).view(8) for k in (0, 2)]

        def products(inputs: Value, weight: Value, side: int) -> Value:
            lanes = range(side * half, (side + 1) * half)
            return inputs.shuffle(lanes).resize(16) * weight.shuffle(lanes).resize(16)

        # Each operation is done for all registers before the next, which suits in-order cores.
        loaded = pairwise(chain(map(pairs, quads), [[]]))
        for ((first, second), _), totals in zip(loaded, sums, strict=True):
            parts = [isa.pin(products(first, weight, 0)) for weight in weights]
            if self._two_fit:
                parts = [
                    isa.pin(p + products(second, w, 1)) for p, w in zip(parts, weights, strict=True)
                ]
            else:
                parts += [products(second, weight, 1) for weight in weights]
            for total, part in zip(cycle(totals), parts):
                total.value = isa.pin(isa.add_halves(total.value, part))


def _steps_in_16_bits(op: Conv, x: TensorType) -> int:
    """Return how many sums of two products fit, whatever the weights and activations."""
    weight = op.weights.encoding
    largest = 2 * (x.encoding.count - 1) * max(-weight.low, weight.high)
    return 0 if weight_bytes(op) > 1 else 32767 // largest


class SmallProductConvolution(ByteConvolution):
    """Bytes whose products are so small that their sums cannot saturate 16 bits for some steps."""

    @staticmethod
    def cost(op: Conv, x: TensorType, isa: InstructionSet) -> Cost | None:
        steps = _steps_in_16_bits(op, x)
        if not (isa.multiply_bytes and steps):
            return None
        return Cost((window_words(op, isa, 4) * (1 + 2 / steps) + 2) * isa.byte_cycles / 2, 8)

    def accumulate(self, code: Function, sums: Sums, pixels: Sequence[Pixel], trip: Trip) -> None:
        assert self.isa.dot_pairs
        most = _steps_in_16_bits(self.op, self.tensor.type)
        zero = code.literal(Type(16, 2 * self.isa.lanes), 0)
        for start in code.loop(trip.start, trip.stop, most):
            parts = [self.variables(zero) for _ in sums]
            stop = code.clamp(start + most, high=trip.stop)
            super().accumulate(code, parts, pixels, trip._replace(start=start, stop=stop))
            for totals, own in zip(sums, parts, strict=True):
                for total, part in zip(totals, own, strict=True):
                    total.value = self.isa.dot_pairs(total.value, part.value, zero.like(1))

    def _add(self, total: Value, inputs: Value, weights: Value) -> Value:
        assert self.isa.multiply_bytes
        return total + self.isa.multiply_bytes(inputs, weights.view(8))
