"""Matrix products on bit planes, by the convolution's own popcount kernel."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset, allocate, round_up
from bitmill.cpu.codegen.program import Linker
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels import copies
from bitmill.cpu.kernels.bit_convolution import BitConvolution
from bitmill.cpu.kernels.layout import NO_MARGINS, Bits, Pixel, Plain
from bitmill.cpu.kernels.sweep import Result, Source, write_layer
from bitmill.cpu.runtime import native
from bitmill.errors import BitmillError
from bitmill.model import Conv, Encoding, TensorType, Weights
from bitmill.support.arguments import checked
from bitmill.support.torch_arrays import as_array

Codes = NDArray[np.uint8]

_ROWS = 64
"""A pass takes so many rows. Their planes stay in cache while the other matrix streams by."""
_DEPTH = 1 << 14
"""So many products of 8-bit values fit in a sum."""


@checked
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    a_encoding: Encoding,
    b_encoding: Encoding,
    instruction_set: str | None = None,
) -> NDArray[np.int64]:
    """Return ``a @ b`` exactly, for matrices of the integers of two encodings of up to 8 bits.

    Its time grows with the product of the two bit widths. Each shape is compiled once.
    """
    left, right = _codes("a", a, a_encoding), _codes("b", b, b_encoding)
    if left.shape[1] != len(right):
        raise BitmillError(
            f"matrices of shapes {left.shape} and {right.shape} cannot be multiplied."
        )
    total = np.zeros((len(left), right.shape[1]), np.int64)
    for sums in partial_sums(left, right.T, a_encoding, b_encoding, instruction_set):
        total += sums
    return total


def _codes(name: str, matrix: ArrayLike, encoding: Encoding) -> Codes:
    values = as_array(matrix)
    if not encoding.narrow:
        raise BitmillError(f"matmul takes encodings of up to 8 bits, not {encoding}.")
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise BitmillError(f"'{name}' must be a filled matrix, not {values.dtype} {values.shape}.")
    if encoding.low <= values.min() and values.max() <= encoding.high:
        codes = (values.astype(np.int16) - encoding.low) >> encoding.step - 1
        if np.array_equal(codes * encoding.step + encoding.low, values):
            return codes.astype(np.uint8)
    raise BitmillError(f"'{name}' holds a value that is not in the {encoding} encoding.")


def partial_sums(
    a: Codes,
    b: Codes,
    a_encoding: Encoding,
    b_encoding: Encoding,
    instruction_set: str | None = None,
) -> Iterator[NDArray[np.int32]]:
    """Yield matrices that add up to ``a @ b.T``, for the values that the codes stand for."""
    isa = native.instruction_set(instruction_set)
    rows = min(_ROWS, 1 << (len(a) - 1).bit_length())
    for start in range(0, a.shape[1], _DEPTH):
        left, right = a[:, start : start + _DEPTH], b[:, start : start + _DEPTH]
        yield _product(rows, *right.shape, a_encoding, b_encoding, isa)(left, right)


class _Rows(Source):
    """A matrix of codes, whose rows are filled up to whole blocks."""

    def __init__(self, type_: TensorType, rows: int, lanes: int) -> None:
        self._encoding, self.shape, self.lanes = type_.encoding, type_.shape, lanes
        self.pitch = round_up(type_.channels, lanes)
        self.buffer = Buffer(rows * self.pitch)

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> list[Value]:
        (pixel,) = pixels
        pointer = self.buffer.at(pixel.sample * self.pitch + block * self.lanes)
        codes = code.load(Type(8, self.lanes), pointer).resize(16, signed=False)
        return [codes * self._encoding.step + self._encoding.low]


class _Product:
    """A dense layer whose weights are an argument."""

    def __init__(
        self,
        rows: int,
        columns: int,
        depth: int,
        left: Encoding,
        right: Encoding,
        isa: InstructionSet,
    ) -> None:
        self._rows, self._encoding = rows, right
        x = TensorType.spanning((depth, 1, 1), left)
        op = Conv(weights=self._weights(np.zeros((columns, depth), np.uint8)))
        source, bits = _Rows(x, rows, isa.block_for(depth)), Bits(x, rows, NO_MARGINS, isa)
        self._pitch = source.pitch
        self._convolution = convolution = BitConvolution(op, bits, isa)
        # An argument of no size stays where it is from pass to pass.
        convolution.weights, convolution.constants = Buffer(0), convolution.constants * 0
        sums = Plain(op.result(x), rows, NO_MARGINS, isa, convolution.lanes)
        target, linker = Buffer(4 * rows * columns), Linker(isa)
        write_layer(linker, "planes", source, Result([], [bits], []), None, rows)
        write_layer(linker, "product", convolution, Result([], [sums], []), None, rows)
        with linker.kernel("output") as code:
            copies.write_output(code, sums, target, None, isa.lanes)
        self._executable = native.Executable(
            linker.link([source.buffer, convolution.weights, target])
        )

    def _weights(self, codes: Codes) -> Weights:
        codes = np.ascontiguousarray(codes)
        planes = [
            np.packbits(codes & 1 << bit, axis=1, bitorder="little")
            for bit in range(self._encoding.bits)
        ]
        shape = (len(codes), codes.shape[1], 1, 1)
        return Weights(encoding=self._encoding, shape=shape, planes=np.stack(planes))

    def __call__(self, a: Codes, b: Codes) -> NDArray[np.int32]:
        cells, constants = self._convolution.pack(self._weights(b))
        assert cells.content is not None
        weights = allocate(cells.size)
        weights[:] = cells.content.reshape(-1).view(np.uint8)
        rows = np.zeros((round_up(len(a), self._rows), self._pitch), np.uint8)
        rows[: len(a), : a.shape[1]] = a
        sums = np.empty((len(rows), len(b)), np.int32)
        arrays: list[NDArray[Any]] = [rows, weights, sums]
        self._executable.run(len(rows) // self._rows, *(array.ctypes.data for array in arrays))
        sums += constants[:, 0].astype(np.int32)
        return sums[: len(a)]


_product = lru_cache(maxsize=128)(_Product)
