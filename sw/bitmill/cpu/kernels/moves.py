"""Sources that only move elements: selections, and shuffles between depth and space."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Offset
from bitmill.cpu.codegen.offset_table import OffsetTable
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.kernels.epilogue import PerChannel
from bitmill.cpu.kernels.layout import Pixel, Plain
from bitmill.cpu.kernels.sweep import Source
from bitmill.model import FILL, DepthToSpace, Select, SpaceToDepth

_MOST_LOADS = 200
"""Past so many loads in all the variants of a loop, lanes are fetched one by one."""


@dataclass
class _Map:
    """``out[c, y, x]`` is in ``parts[part[c]]``, at a channel and a shift from a pixel.

    The channel is ``channel[c, y % period, x % period]``, with each axis's own period, and the
    pixel is ``(rows[y], columns[x])``. A part, row or column of `FILL` gives ``fill[c]``.
    """

    parts: Sequence[Plain]
    part: NDArray[Any]
    channel: NDArray[Any]
    shift: NDArray[Any]
    """The shift from the output's pixel, in positions of the part's layout."""
    rows: NDArray[Any]
    columns: NDArray[Any]
    fill: NDArray[Any] | None = None


def selection(op: Select, parts: Sequence[Plain], isa: InstructionSet) -> Source:
    firsts = np.cumsum([0, *(part.type.channels for part in parts)])
    channels, rows, columns = (
        np.arange(extent) if indices is None else indices
        for indices, extent in zip(
            (op.channels, op.rows, op.columns), (firsts[-1], *parts[0].type.shape[1:]), strict=True
        )
    )
    part = np.searchsorted(firsts, channels, "right") - 1
    own = (channels - firsts[part]).clip(0)[:, None, None]
    return _source(_Map(parts, part, own, np.zeros_like(part), rows, columns, op.fill), isa)


def depth_to_space(op: DepthToSpace, tensor: Plain, isa: InstructionSet) -> Source:
    channel = np.arange(tensor.type.channels).reshape(-1, *op.block)
    rows, columns = (np.arange(tensor.type.shape[1 + k]).repeat(op.block[k]) for k in (0, 1))
    zeros = np.zeros(len(channel), int)
    return _source(_Map([tensor], zeros, channel, zeros, rows, columns), isa)


def space_to_depth(op: SpaceToDepth, tensor: Plain, isa: InstructionSet) -> Source:
    channel, y, x = np.indices((tensor.type.channels, *op.block)).reshape(3, -1)
    rows, columns = (np.arange(0, tensor.type.shape[1 + k], op.block[k]) for k in (0, 1))
    shift = y * tensor.pitch + x
    return _source(_Map([tensor], 0 * y, channel[:, None, None], shift, rows, columns), isa)


def _source(where: _Map, isa: InstructionSet) -> Source:
    shuffled = _Shuffled(where, isa)
    return shuffled if shuffled.loads <= _MOST_LOADS else _Gathered(where, isa)


class _Moved(Source):
    def __init__(self, where: _Map, isa: InstructionSet) -> None:
        self._map, count = where, len(where.part)
        self.shape = count, len(where.rows), len(where.columns)
        self.lanes = isa.block_for(count)
        self._fill = PerChannel(
            0 * where.part if where.fill is None else where.fill, self.lanes, "i2"
        )
        self._filled = PerChannel(-1 * (where.part == FILL), self.lanes, "i2")

    def _origin(self, code: Function, pixel: Pixel) -> Pixel:
        def place(indices: NDArray[Any], at: Offset) -> Offset:
            steps = np.unique(np.diff(indices)).tolist()
            if len(steps) == 1 and indices.min() >= 0:
                return at * steps[0] + int(indices[0])
            return OffsetTable(code, indices.clip(0))[at]

        return Pixel(
            pixel.sample, place(self._map.rows, pixel.y), place(self._map.columns, pixel.x)
        )

    def _with_fill(self, values: Value, block: Offset, pixel: Pixel) -> Value:
        code = values.code
        masks = [self._filled.load(code, block)] if self._filled.used else []
        for indices, at in (self._map.rows, pixel.y), (self._map.columns, pixel.x):
            if indices.min() == FILL:
                outside = OffsetTable(code, -1 * (indices == FILL))[at]
                masks.append(code.scalar(outside).resize(16).splat(self.lanes))
        for mask in masks:
            values = mask & self._fill.load(code, block) | (mask ^ -1) & values
        return values


class _Piece(NamedTuple):
    """One load of a block, and where its lanes go."""

    like: int
    """The first part that lies as this one does."""
    picks: tuple[int | None, ...]


class _Shuffled(_Moved):
    """Builds each block from whole blocks. Blocks that shuffle alike share a loop."""

    def __init__(self, where: _Map, isa: InstructionSet) -> None:
        super().__init__(where, isa)
        _, self._period, self.tile = where.channel.shape
        forms = [(part.margins, part.block, part.bits) for part in where.parts]
        self._like = [forms.index(form) for form in forms]
        self._variants: dict[tuple[tuple[_Piece, ...], ...], int] = {}
        variant_at, places = [], []
        for first in range(0, self.shape[0], self.lanes):
            for row in range(self._period):
                pixels = [self._pieces(first, row, column) for column in range(self.tile)]
                variant = tuple(tuple(pixel.values()) for pixel in pixels)
                variant_at.append(self._variants.setdefault(variant, len(self._variants)))
                places.append([place for pixel in pixels for place in pixel])
        self.loads = sum(len(pixel) for variant in self._variants for pixel in variant)
        self._variant_at, most = variant_at, max(map(len, places))
        self._places = np.array([own + [(0, 0)] * (most - len(own)) for own in places], int)

    def _pieces(self, first: int, row: int, column: int) -> dict[tuple[int, int], _Piece]:
        """Return a block's loads, by their part and their offset in it."""
        where, picks = self._map, dict[tuple[int, int], list[int | None]]()
        for lane, k in enumerate(range(first, min(first + self.lanes, self.shape[0]))):
            if (number := int(where.part[k])) != FILL:
                part = where.parts[number]
                slab, within = divmod(int(where.channel[k, row, column]), part.block)
                offset = slab * part.slab_bytes + int(where.shift[k]) * part.pixel_bytes
                picks.setdefault((number, offset), [None] * self.lanes)[lane] = within
        return {place: _Piece(self._like[place[0]], tuple(own)) for place, own in picks.items()}

    def blocks(self, code: Function, stripe: Offset, row: Pixel) -> Iterator[Offset]:
        entry = stripe * self._period
        if self._period > 1:
            entry += code.index(code.scalar(row.y) % self._period)
        found = code.scalar(OffsetTable(code, self._variant_at)[entry])
        for variant, number in self._variants.items():
            with (
                code.when(found.compare("eq", number)) if len(self._variants) > 1 else nullcontext()
            ):
                pieces = [piece for pixel in variant for piece in pixel]
                self._variant = variant
                self._offsets = [self._offset(code, entry, k, p.like) for k, p in enumerate(pieces)]
                yield stripe

    def _offset(self, code: Function, entry: Offset, load: int, like: int) -> Offset:
        """Return where a load's block lies, from the start of the part `like`."""
        parts, (numbers, offsets) = self._map.parts, self._places[:, load].T
        number, distance = code.scalar(OffsetTable(code, numbers)[entry]), code.scalar(0)
        for k in np.unique(numbers).tolist():
            if k != like and self._like[k] == like:
                own = code.distance(parts[like].start, parts[k].start)
                distance = number.compare("eq", k).select(own, distance)
        return code.index(distance) + OffsetTable(code, offsets)[entry]

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> Iterator[Value]:
        parts, offsets, lanes = self._map.parts, iter(self._offsets), self.lanes
        # Bytes are shuffled before they are widened, unless some parts are wide already.
        alike = len({part.bits for part in parts}) == 1
        for pixel, pieces in zip(pixels, self._variant, strict=True):
            values = code.literal(Type(parts[0].bits if alike else 16, lanes), 0)
            for k, (like, picks) in enumerate(pieces):
                part = parts[like]
                pointer = part.at(0, self._origin(code, pixel)) + next(offsets)
                loaded = code.load(Type(part.bits, max(8, part.block)), pointer, settled=True)
                moved = (loaded if alike else part.decode(loaded)).shuffle(picks)
                blend = [lane + lanes * (pick is not None) for lane, pick in enumerate(picks)]
                whole = k == 0 and None not in picks
                values = moved if whole else values.shuffle(blend, moved)
            yield self._with_fill(parts[0].decode(values) if alike else values, block, pixel)


class _Gathered(_Moved):
    """Fetches each lane from its own address, for maps with no pattern."""

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> Iterator[Value]:
        (pixel,), where = pixels, self._map
        _, tall, wide = where.channel.shape
        phase = code.index(code.scalar(pixel.y) % tall * wide + code.scalar(pixel.x) % wide)
        values = code.literal(Type(16, self.lanes), 0)
        for number, part in enumerate(where.parts):
            slab, within = np.divmod(where.channel.reshape(self.shape[0], -1), part.block)
            offsets = slab * part.slab_bytes + within * part.bits // 8
            own = where.part == number
            offsets = (offsets + where.shift[:, None] * part.pixel_bytes) * own[:, None]
            pointer = replace(part.at(0, self._origin(code, pixel)), packed=True)
            words = code.gather(
                32, pointer, PerChannel(offsets, self.lanes).load(code, block, phase)
            )
            mask = PerChannel(-1 * own, self.lanes, "i2").load(code, block)
            values |= part.decode(words.resize(part.bits)) & mask
        yield self._with_fill(values, block, pixel)
