"""The scalar and vector types of LLVM IR."""

from functools import cache
from typing import NamedTuple


class Type(NamedTuple):
    bits: int
    lanes: int = 0
    """The number of a vector's lanes, or 0 for a scalar."""
    real: bool = False

    @cache  # noqa: B019
    def __str__(self) -> str:
        element = {32: "float", 64: "double"}[self.bits] if self.real else f"i{self.bits}"
        return f"<{self.lanes} x {element}>" if self.lanes else element

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell it."""
        return f"v{self.lanes}" * bool(self.lanes) + f"{'f' if self.real else 'i'}{self.bits}"


I32 = Type(32)
F32 = Type(32, real=True)
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
"""Adding it rounds a small float32 to an integer, ties to even, and leaves that in the low bits."""
