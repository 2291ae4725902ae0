"""The sets of integers that tensors hold, and what is proven about each tensor."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from bitmill.support.record import Record, require

Kind = Literal["bipolar", "ternary", "unsigned", "signed", "odd", "wide", "accumulator"]

_BITS: dict[Kind, range] = {
    "bipolar": range(1, 2),
    "ternary": range(2, 3),
    "unsigned": range(1, 9),
    "signed": range(1, 9),
    "odd": range(2, 9),
    "wide": range(16, 17),
    "accumulator": range(32, 33),
}


class Encoding(Record):
    """The values ``low + step * code``, for codes from 0 to ``count - 1``."""

    kind: Kind
    bits: int

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.bits in _BITS[self.kind], f"there is no {self.bits}-bit {self.kind} encoding")
        return self

    @property
    def count(self) -> int:
        return 3 if self.kind == "ternary" else 1 << self.bits

    @property
    def step(self) -> int:
        return 2 if self.kind in ("bipolar", "odd") else 1

    @property
    def low(self) -> int:
        if self.kind == "unsigned":
            return 0
        return 1 - self.count if self.step == 2 else -(self.count // 2)

    @property
    def high(self) -> int:
        return self.low + self.step * (self.count - 1)

    @property
    def narrow(self) -> bool:
        """Whether a convolution can take it."""
        return self.bits <= 8

    def __str__(self) -> str:
        return f"{self.kind}{self.bits}" if len(_BITS[self.kind]) > 1 else self.kind


BIPOLAR = Encoding(kind="bipolar", bits=1)
TERNARY = Encoding(kind="ternary", bits=2)
WIDE = Encoding(kind="wide", bits=16)
ACCUMULATOR = Encoding(kind="accumulator", bits=32)


def unsigned(bits: int) -> Encoding:
    """Return the encoding of 0 to ``2**bits - 1``."""
    return Encoding(kind="unsigned", bits=bits)


def signed(bits: int) -> Encoding:
    """Return the two's-complement encoding of this width."""
    return Encoding(kind="signed", bits=bits)


def odd(bits: int) -> Encoding:
    """Return DoReFa's grid: ±1, ±3, … ±(2**bits - 1). With one bit that is bipolar."""
    return BIPOLAR if bits == 1 else Encoding(kind="odd", bits=bits)


MAX_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class TensorType:
    """One sample's shape, and bounds that hold for every input and any weights."""

    shape: tuple[int, int, int]
    """Channels, height, width."""
    encoding: Encoding
    low: int
    high: int

    def __post_init__(self) -> None:
        require(self.size <= MAX_ELEMENTS, f"a tensor of shape {self.shape} is past the size limit")
        require(
            self.encoding.low <= self.low <= self.high <= self.encoding.high,
            f"the range {self.low} to {self.high} does not fit the {self.encoding} encoding",
        )

    @classmethod
    def spanning(cls, shape: tuple[int, int, int], encoding: Encoding) -> Self:
        """Return a tensor that may hold any value of its encoding."""
        return cls(shape, encoding, encoding.low, encoding.high)

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]
