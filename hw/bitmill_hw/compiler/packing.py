"""Laying integers out as bits, by the layouts that the gateware uses."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
from amaranth import Shape
from amaranth.lib import data
from numpy.typing import ArrayLike, NDArray


def signed_bits(low: int, high: int) -> int:
    """Return the two's-complement width of a range."""
    return 1 + max(high, ~low, 0).bit_length()


def bits_of(values: ArrayLike, width: int) -> NDArray[np.uint8]:
    """Return each value's lowest bits, along a new last axis."""
    size = 1 << max(0, (width - 1).bit_length() - 3)
    octets = np.asarray(values).astype(f"<i{size}", order="C")[..., None].view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=width, bitorder="little")


def columns_to_bits(layout: Any, values: Any) -> NDArray[np.uint8]:
    """Return ``[entry, bit]``, from nested dictionaries and lists whose leaves have a value an
    entry.
    """
    if isinstance(layout, data.Layout):
        parts = [columns_to_bits(field.shape, values[key]) for key, field in layout if field.width]
        return np.concatenate(parts, axis=-1)
    return bits_of(values, Shape.cast(layout).width)


def to_beats(sections: Sequence[NDArray[np.uint8]], bus_bits: int) -> bytes:
    """Return words whose sections are given as ``[word, bit]``.

    Each section is padded to whole beats.
    """
    packed = (np.packbits(bits, axis=1, bitorder="little") for bits in sections)
    return np.hstack(
        [np.pad(x, ((0, 0), (0, -x.shape[1] % (bus_bits // 8)))) for x in packed]
    ).tobytes()


class Encoder:
    """Packs an instruction's fields. Values wrap round, and fields that a design lacks drop out."""

    def __init__(self, layout: Any) -> None:
        self._fields = {
            key: (
                field.offset,
                (1 << field.width) - 1,
                isinstance(field.shape, data.Layout) and Encoder(field.shape),
            )
            for key, field in layout
        }

    def __call__(self, values: Mapping[str, Any] | Sequence[Any]) -> int:
        word = 0
        for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            if key in self._fields:
                offset, mask, inner = self._fields[key]
                number = value.value if isinstance(value, Enum) else value
                word |= ((inner(value) if inner else int(number)) & mask) << offset
        return word
