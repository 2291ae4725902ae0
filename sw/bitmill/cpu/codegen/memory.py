"""Buffers, addresses within them, and the plan that lets buffers share one arena."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.errors import BitmillError

ALIGNMENT = 64
MAX_BYTES = (1 << 31) - 1
"""No buffer may be larger, because tables hold offsets as int32."""


@dataclass(frozen=True)
class Index:
    """A sum of registers times constants. Its constant part ends up in the instruction."""

    terms: Mapping[str, int] = field(default_factory=dict)
    constant: int = 0

    def __add__(self, other: Offset) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        terms = dict(self.terms)
        for name, factor in other.terms.items():
            terms[name] = terms.get(name, 0) + factor
        terms = {name: factor for name, factor in terms.items() if factor}
        return Index(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Index:
        terms = {name: own * factor for name, own in self.terms.items() if factor}
        return Index(terms, self.constant * factor)

    def __sub__(self, other: Offset) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    __radd__ = __add__


Offset = Index | int


@dataclass(eq=False)
class Buffer:
    """A block of memory: constants if it has `content`, else the arena's or the caller's."""

    size: int
    content: NDArray[Any] | None = None
    private: bool = False
    """Whether each thread has its own. It then lasts for one kernel and its preludes."""

    def __post_init__(self) -> None:
        require_addressable(self.size)

    @classmethod
    def holding(cls, content: NDArray[Any]) -> Buffer:
        return cls(content.nbytes, np.ascontiguousarray(content))

    def at(self, offset: Offset = 0) -> Pointer:
        return Pointer(self, Index() + offset)


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    offset: Index
    packed: bool = False
    """Whether elements may lie at any byte."""

    def __add__(self, offset: Offset) -> Pointer:
        return Pointer(self.buffer, self.offset + offset, self.packed)

    def alignment(self, element_bits: int) -> int:
        return 1 if self.packed else element_bits // 8


def require_addressable(size: int) -> None:
    if size > MAX_BYTES:
        raise BitmillError(
            f"the model needs {size / 2**30:.1f} GiB of weights or working memory, and the CPU "
            "engine's limit is 2 GiB. Use a smaller input size or less padding."
        )


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate(size: int) -> NDArray[np.uint8]:
    """Return zeroed bytes that start on a cache line."""
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


def address(array: NDArray[Any]) -> int:
    """Return where a contiguous array starts.

    `array.ctypes` would be half of a tiny model's call.
    """
    if array.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return int(array.ctypes.data)


def place(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Choose offsets so that buffers in use together do not overlap. Also return the total size."""
    first = {buffer: step for step, used in reversed(list(enumerate(uses))) for buffer in used}
    last = {buffer: step for step, used in enumerate(uses) for buffer in used}
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(last, key=lambda buffer: -buffer.size):
        size, start = round_up(buffer.size, ALIGNMENT), 0
        for low, high in sorted(
            span
            for other, span in spans.items()
            if first[other] <= last[buffer] and first[buffer] <= last[other]
        ):
            if start + size > low:
                start = max(start, high)
        spans[buffer] = start, start + size
    total = max((high for _, high in spans.values()), default=0)
    require_addressable(total)
    return {buffer: low for buffer, (low, _) in spans.items()}, total
