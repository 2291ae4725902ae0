"""How a tensor lies in the activation memory, and the host's packing to and from that."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.model import TensorType
from bitmill_hw.design import Design, ceil_div


@dataclass(frozen=True, eq=False)
class Tensor:
    """Words run over ``[y][x][channel word][plane]``, and a word's bits over ``[row][lane]``.

    A packed input has whole pixels in its words instead, each as ``[channel][plane]``.
    """

    design: Design
    name: str
    type: TensorType
    halves: int
    """The value of one step of the code, in halves: ``value = low + code * halves / 2``."""
    low: int
    planes: int
    packed: bool = False
    bundle: int = 1
    """The pixels of a row that each position holds. `type` counts them as its channels."""
    strip: int | None = None
    """The image rows that each row of the array holds, if the tensor is split among them."""
    slots: NDArray[np.int64] | None = None
    """Where each channel lies, if not in order. The lanes between hold code 0."""
    viewed: "Tensor | None" = field(default=None, repr=False)
    """The tensor whose words these are, if this is a flattened view."""

    @classmethod
    def coded(cls, design: Design, name: str, type: TensorType, **fields: Any) -> "Tensor":
        """A tensor that holds its encoding's own codes."""
        encoding = type.encoding
        return cls(design, name, type, 2 * encoding.step, encoding.low, encoding.bits, **fields)

    @property
    def storage(self) -> "Tensor":
        return self.viewed.storage if self.viewed else self

    @property
    def height(self) -> int:
        """As stored. On a design that splits images, a whole tensor is in the first row."""
        return self.strip or self.type.shape[1]

    @property
    def width(self) -> int:
        return self.type.shape[2]

    @cached_property
    def places(self) -> NDArray[np.int64]:
        """Each channel's lane, counted across a position's words."""
        return np.arange(self.type.channels) if self.slots is None else self.slots

    @cached_property
    def lanes(self) -> int:
        return int(self.places.max()) + 1

    @property
    def channel_words(self) -> int:
        return ceil_div(self.lanes, self.design.array.word_lanes)

    @property
    def position_words(self) -> int:
        return self.channel_words * self.planes

    @cached_property
    def row_words(self) -> int:
        if self.packed:
            return ceil_div(self.width, 1 << self.design.pixel_shift)
        return self.width * self.position_words

    @property
    def words(self) -> int:
        return self.height * self.row_words

    @property
    def beats(self) -> int:
        return self.words * self.design.beats(self.design.word_bits)

    def flattened(self, name: str) -> "Tensor":
        """The same words as one position, in the channel order of `Flatten`."""
        stride = self.channel_words * self.design.array.word_lanes
        slots = self.places[:, None] + stride * np.arange(self.height * self.width)
        flat = TensorType((self.type.size, 1, 1), self.type.encoding, self.type.low, self.type.high)
        return Tensor.coded(self.design, name, flat, slots=slots.ravel(), viewed=self)

    def pack(self, values: NDArray[Any]) -> bytes:
        """The stream for NCHW values. The last batch is filled up with blank samples."""
        design, rows = self.design, self.design.array.rows
        codes = ((values - self.low) * 2 // self.halves).transpose(0, 2, 3, 1)
        if design.split:
            blank = rows * self.height - codes.shape[1]
            codes = np.pad(codes, ((0, 0), (0, blank), (0, 0), (0, 0)))
        codes = codes.reshape(-1, self.height, self.width, self.type.channels)
        samples = ceil_div(len(codes), rows) * rows
        if self.packed:
            assert design.packer is not None
            planes, width = design.packer.bits, self.row_words << design.pixel_shift
            grid = np.zeros((samples, self.height, width, design.packer.channels), np.uint8)
            grid[: len(codes), :, : self.width, : self.lanes] = codes
            bits = np.unpackbits(grid[..., None], axis=-1, count=planes, bitorder="little")
            words = _widen(bits.reshape(samples, self.words, -1), design.array.word_lanes)
        else:
            lanes = design.array.word_lanes
            grid16 = np.zeros((samples, *codes.shape[1:3], self.channel_words * lanes), np.uint16)
            grid16[: len(codes), :, :, self.places] = codes
            shifts = np.arange(self.planes, dtype=np.uint16)[:, None]
            words = (grid16.reshape(samples, -1, 1, lanes) >> shifts & 1).astype(np.uint8)
        by_row = words.reshape(-1, rows, self.words, design.array.word_lanes).swapaxes(1, 2)
        return beats_of(design, by_row.reshape(-1, rows * design.array.word_lanes))

    def unpack(self, stream: bytes) -> NDArray[np.int32]:
        """The NCHW values of every sample of every batch in a stream."""
        rows, lanes = self.design.array.rows, self.design.array.word_lanes
        word_bytes = self.design.beats(self.design.word_bits) * self.design.bus_bits // 8
        words = np.frombuffer(stream, np.uint8).reshape(-1, word_bytes)
        bits = np.unpackbits(words, axis=1, count=rows * lanes, bitorder="little")
        planes = bits.reshape(
            -1, self.height, self.width, self.channel_words, self.planes, rows, lanes
        )
        codes = np.zeros_like(planes[..., 0, :, :], np.int64)
        for plane in range(self.planes):
            codes |= planes[..., plane, :, :].astype(np.int64) << plane
        grid = codes.transpose(0, 4, 1, 2, 3, 5).reshape(
            -1, self.height, self.width, self.channel_words * lanes
        )
        strips = self.design.strips
        pixels = grid[..., self.places].reshape(
            len(grid) // strips, strips * self.height, self.width * self.bundle, -1
        )[:, : self.type.shape[1]]
        return (self.low + (pixels * self.halves >> 1)).astype(np.int32).transpose(0, 3, 1, 2)


def _widen(bits: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    wide = np.zeros((*bits.shape[:-1], width), np.uint8)
    wide[..., : bits.shape[-1]] = bits
    return wide


def beats_of(design: Design, *parts: NDArray[np.uint8]) -> bytes:
    """Words given as ``[word, bit]``, each of their parts padded to whole little-endian beats."""
    padded = [
        _widen(
            np.packbits(bits, axis=1, bitorder="little"),
            design.beats(bits.shape[1]) * design.bus_bits // 8,
        )
        for bits in parts
    ]
    return np.concatenate(padded, axis=1).tobytes()
