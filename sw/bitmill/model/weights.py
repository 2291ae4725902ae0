"""A convolution's weights, kept bit-packed in memory as they are on disk."""

import math
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import PositiveInt, model_validator

from bitmill.model.arrays import BitPlanes
from bitmill.model.encoding import TERNARY, Encoding
from bitmill.support.record import Record, require


class Weights(Record):
    encoding: Encoding
    shape: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    """Filters, input channels per group, height, width."""
    planes: BitPlanes
    """``[bit of the code, filter, byte]``. A filter's bits run over (y, x, channel), LSB first."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.encoding.narrow, "weights have at most 8 bits")
        expected = (self.encoding.bits, self.shape[0], -(-self.terms // 8))
        require(self.planes.shape == expected, "the packed weights do not match their shape")
        used = (self.terms - 1) % 8 + 1
        require(int(self.planes[:, :, -1].max()) >> used == 0, "a filter's spare bits are not 0")
        if self.encoding == TERNARY:
            require(not (self.planes[0] & self.planes[1]).any(), "a ternary weight has code 3")
        return self

    @classmethod
    def pack(cls, values: ArrayLike, encoding: Encoding) -> Self:
        """Pack integers laid out as torch lays out a convolution's weight."""
        values = np.asarray(values)
        require(
            values.min() >= encoding.low and values.max() <= encoding.high,
            f"a weight is outside the {encoding} encoding",
        )
        codes = (values.astype(np.int16) - encoding.low) // encoding.step
        require(
            np.array_equal(codes * encoding.step + encoding.low, values),
            f"a weight is between the values of the {encoding} encoding",
        )
        rows = codes.astype(np.uint8).transpose(0, 2, 3, 1).reshape(len(values), -1)
        planes = [
            np.packbits(rows >> bit & 1, axis=1, bitorder="little") for bit in range(encoding.bits)
        ]
        return cls(encoding=encoding, shape=values.shape, planes=np.stack(planes))

    @property
    def terms(self) -> int:
        """The products in one output's sum."""
        return math.prod(self.shape[1:])

    def codes(self, filters: slice = slice(None)) -> NDArray[np.uint8]:
        """Return the codes of some filters, as ``[filter, y, x, channel]``."""
        _, channels, height, width = self.shape
        planes = self.planes[:, filters]
        rows = np.zeros((planes.shape[1], self.terms), np.uint8)
        for bit, plane in enumerate(planes):
            rows |= np.unpackbits(plane, axis=1, count=self.terms, bitorder="little") << bit
        return rows.reshape(-1, height, width, channels)

    def values(self, filters: slice = slice(None)) -> NDArray[np.int16]:
        """Return the integers of some filters, as ``[filter, channel, y, x]``."""
        codes = self.codes(filters).transpose(0, 3, 1, 2).astype(np.int16)
        return codes * np.int16(self.encoding.step) + np.int16(self.encoding.low)
