"""Where a tensor's elements lie: in a tensor memory, and on a stream or in the backing store."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill_hw.compiler.steps import Held, Passage, Tensor
from bitmill_hw.design import Design
from bitmill_hw.fabric import ceil_div
from bitmill_hw.frame import Memory
from bitmill_hw.units.transfer import Flush, Format


def place(x: int, span: int, rows: int) -> tuple[int, int]:
    """Return a pixel's bank, and its position among those that the bank has of its line."""
    block, rest = divmod(x, span * rows)
    return rest // span, block * span + rest % span


def positions(width: int, span: int, rows: int) -> int:
    """Return how many positions the first bank has of a line, which is the most."""
    blocks, rest = divmod(width, span * rows)
    return blocks * span + min(rest, span)


class Banked:
    """A tensor in a memory's banks, as ``[y][position][word of channels]``."""

    def __init__(self, design: Design, held: Held) -> None:
        tensor, bit_core = held.tensor, design.bit_core
        wide = bit_core is not None and held.memory == Memory.CODES
        self.slots_a_word = (
            bit_core.group_lanes(design) // design.channels if bit_core and wide else 1
        )
        self.slots = ceil_div(tensor.type.channels, design.channels) * tensor.halves
        self.pixel = ceil_div(self.slots, self.slots_a_word)
        """In words, as is `line`."""
        self.line = self.pixel * positions(tensor.width, tensor.span, design.rows)


def _power_of_two(bits: int) -> int:
    return 1 << (bits - 1).bit_length()


def stream_bits(tensor: Tensor, outward: bool) -> int:
    """Return the bits of an element on a stream. Inputs go as codes, and results as integers."""
    return 16 * tensor.halves if outward else _power_of_two(tensor.type.encoding.bits)


def stream_formats(design: Design, held: Held, outward: bool) -> list[Format]:
    """Return the formats that can carry a tensor on a stream, fastest first.

    No chunk may span two pixels.
    """
    bits, channels = stream_bits(held.tensor, outward), held.tensor.type.channels
    most = 1 if bits > 16 else min(design.channels, design.bus_bits // bits)
    counts = [
        count for count in (64, 32, 16, 8, 4, 2, 1) if count <= most and channels % count == 0
    ]
    counts = [3] * (channels == 3 and most > 3 and not outward) + counts
    return [Format(held.memory.key, bits, count) for count in counts]


def private_formats(design: Design, held: Held) -> list[Format]:
    """Return the formats that can carry a tensor to the backing store, or to a check, densest
    first.
    """
    tensor, kind = held.tensor, held.tensor.type
    narrow = (
        held.memory != Memory.VALUES or tensor.coded or (kind.encoding.narrow and kind.low >= 0)
    )
    least = _power_of_two(kind.encoding.bits) if narrow else 16 * tensor.halves
    return [
        Format(held.memory.key, bits, count)
        for bits in (1, 2, 4, 8, 16, 32)
        for count in (64, 32, 16, 8, 4, 2, 1)
        if least <= bits <= 16 * tensor.halves
        and count <= (1 if bits > 16 else min(design.channels, design.bus_bits // bits))
    ]


def passage_formats(design: Design, passage: Passage) -> list[Format]:
    if passage.private:
        return private_formats(design, passage.held)
    return stream_formats(design, passage.held, passage.outward)


@dataclass(frozen=True)
class Packed:
    """A tensor in raster order: y, x, channel. Each pixel has whole chunks."""

    held: Held
    format: Format
    flush: Flush
    bus_bits: int

    @property
    def chunks(self) -> int:
        """The chunks of a pixel. A 32-bit element is two."""
        count = ceil_div(self.held.tensor.type.channels, self.format.count)
        return count * (2 if self.format.bits > 16 else 1)

    @cached_property
    def total_chunks(self) -> int:
        return self.chunks * self.held.tensor.width * self.held.tensor.height

    @property
    def _pixel_bits(self) -> int:
        return self.chunks * self.format.count * min(16, self.format.bits)

    def _groups(self, lines: int) -> tuple[int, int]:
        """Return how many stretches of some lines start on a beat, and the pixels of each."""
        width = self.held.tensor.width
        return {
            Flush.NEVER: (1, lines * width),
            Flush.LINE: (lines, width),
            Flush.PIXEL: (lines * width, 1),
        }[self.flush]

    def beats(self, lines: int) -> int:
        groups, pixels = self._groups(lines)
        return groups * ceil_div(pixels * self._pixel_bits, self.bus_bits)

    @cached_property
    def alignment(self) -> int:
        """The fewest lines that end with a beat."""
        if self.flush != Flush.NEVER:
            return 1
        return self.bus_bits // math.gcd(self.bus_bits, self._pixel_bits * self.held.tensor.width)

    @property
    def size(self) -> int:
        """The size of the whole tensor, in bytes."""
        return self.beats(self.held.tensor.height) * self.bus_bits // 8

    @property
    def _coded(self) -> bool:
        return self.held.memory != Memory.VALUES or self.held.tensor.coded

    def pack(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Return a row of bytes for each of some tensors, given as ``[tensor, channel, y, x]``."""
        encoding, bits = self.held.tensor.type.encoding, self.format.bits
        elements = np.moveaxis(values, 1, 3)
        if self._coded:
            elements = elements.astype(np.int16) - encoding.low >> encoding.step - 1
        if spare := -elements.shape[3] % self.format.count:
            elements = np.pad(elements, ((0, 0),) * 3 + ((0, spare),))
        groups = len(values) * self._groups(self.held.tensor.height)[0]
        elements = elements.astype(f"<u{max(1, bits // 8)}", order="C").reshape(groups, -1)
        if bits < 8:
            digits = np.unpackbits(elements[..., None], axis=2, count=bits, bitorder="little")
            elements = np.packbits(digits.reshape(groups, -1), axis=1, bitorder="little")
        packed = np.zeros((groups, len(values) * self.size // groups), np.uint8)
        packed[:, : elements.nbytes // groups] = elements.view(np.uint8)
        return packed.reshape(len(values), -1)

    def unpack(self, data: NDArray[np.uint8], lines: int) -> NDArray[np.int32]:
        """Return ``[tensor, channel, y, x]``, from a row of bytes for some lines of each tensor."""
        kind, bits = self.held.tensor.type, self.format.bits
        groups, pixels = self._groups(lines)
        elements: NDArray[Any] = np.ascontiguousarray(data).reshape(len(data) * groups, -1)
        if bits < 8:
            digits = np.unpackbits(elements, axis=1, bitorder="little").reshape(
                len(elements), -1, bits
            )
            elements = np.packbits(digits, axis=2, bitorder="little")[..., 0]
        elif bits > 8:
            elements = elements.view(f"<i{bits // 8}")
        elements = elements[:, : pixels * self._pixel_bits // bits]
        values = elements.reshape(len(data), lines, kind.shape[2], -1)[..., : kind.channels].astype(
            np.int32
        )
        if self._coded:
            values = kind.encoding.low + kind.encoding.step * values
        return np.moveaxis(values, 3, 1)
