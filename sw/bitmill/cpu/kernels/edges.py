"""The input quantizer: from the caller's floats to the layouts that the first layers read."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Function, Value, Variable
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Offset
from bitmill.cpu.codegen.shared_loops import shared_loop
from bitmill.cpu.codegen.types import F32, I32, ROUNDER, ROUNDER_BITS, Type
from bitmill.cpu.kernels.epilogue import PerChannel
from bitmill.cpu.kernels.layout import Bits, Layout, Pixel, Plain, planes_of
from bitmill.cpu.kernels.sweep import Source
from bitmill.model import Input

_MANY_LEVELS = 31
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


def _fit_line(levels: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """Find each channel's slope and intercept, if by `_round` they put every level k at k."""
    count = levels.shape[1]
    with np.errstate(all="ignore"):
        slope = np.float32(count - 1) / (levels[:, -1:] - levels[:, :1])
        intercept = -levels[:, :1] * slope
        errors = levels * slope + intercept - np.arange(count)
    return np.hstack([slope, intercept]) if (np.abs(errors) < 0.45).all() else None


def _round(x: Value, low: int, high: int) -> Value:
    """Return the nearest integer from `low` to `high`, less `low`. NaN counts as `low`."""
    x = x.compare("gt", low).select(x, low)
    x = x.compare("lt", high).select(x, high)
    return (x + ROUNDER).view(32) - (ROUNDER_BITS + low)


class Quantizer:
    """Turns floats into codes, and notes whether any was not finite.

    Its constants are read `lanes` channels at a time: one, if the lanes of a vector are pixels.
    """

    def __init__(self, code: Function, edge: Input, lanes: int, width: int) -> None:
        self._code, self._edge, self._lanes, self._width = code, edge, lanes, width
        self._largest = Variable(code.literal(Type(32, width), 0))
        self._line = None
        if edge.multiplier is not None:
            self._table = PerChannel(edge.multiplier, lanes, np.float32)
            return
        assert edge.levels is not None
        # Levels are compared as integers, because ARMv7's vector unit takes tiny floats for zero.
        bits = edge.levels.view(np.int32)
        self._table = PerChannel(np.where(bits < 0, -(bits & _MAGNITUDE), bits), lanes)
        if self._table.columns > _MANY_LEVELS and (line := _fit_line(edge.levels)) is not None:
            self._line = PerChannel(line, lanes, np.float32)

    def _constant(self, table: PerChannel, block: Offset, column: Offset) -> Value:
        constant = table.load(self._code, block, column)
        return constant.shuffle([0] * self._width) if self._lanes == 1 else constant

    def __call__(self, x: Value, block: Offset) -> Value:
        code, table, bits = self._code, self._table, x.view(32)
        magnitude = bits & _MAGNITUDE
        self._largest.value = self._largest.value.intrinsic("smax", magnitude)
        if self._edge.multiplier is not None:
            encoding = self._edge.encoding
            return _round(x * self._constant(table, block, 0), encoding.low, encoding.high)
        key = bits.compare("lt", 0).select(bits.like(0) - magnitude, bits)
        if self._line:
            # Evenly spaced levels: only the nearest one needs a comparison.
            slope, intercept = (self._constant(self._line, block, k) for k in (0, 1))
            nearest = _round(x * slope + intercept, 0, table.columns - 1)
            lanes = code.constant(32, [lane % self._lanes for lane in range(self._width)])
            level = code.gather(32, table.at(block), (nearest * self._lanes + lanes) * 4)
            return nearest - key.compare("ge", level).resize(32)
        total = Variable(bits.like(0))
        for k in code.loop(0, table.columns, unroll=15):
            total.value -= key.compare("ge", self._constant(table, block, k)).resize(32)
        return total.value

    def report(self, status: Buffer) -> None:
        with self._code.when(self._largest.value.reduce("smax").compare("ge", _INFINITY)):
            self._code.store(self._code.literal(I32, 1), status.at())


class Features(Source):
    """An input of one pixel, whose channels lie side by side."""

    def __init__(self, code: Function, edge: Input, floats: Buffer, lanes: int) -> None:
        self._edge, self._floats, self.shape, self.lanes = edge, floats, edge.shape, lanes
        self.quantizer = Quantizer(code, edge, lanes, lanes)

    def produce(self, code: Function, block: Offset, pixels: Sequence[Pixel]) -> list[Value]:
        (pixel,), lanes, encoding = pixels, self.lanes, self._edge.encoding
        whole, rest = divmod(self.shape[0], lanes)
        pointer = self._floats.at((pixel.sample * self.shape[0] + block * lanes) * 4)
        x = Variable(code.literal(F32._replace(lanes=lanes), 0))
        # The caller's array ends where it ends, so the last block is read at its own length.
        for count, relation in (lanes * bool(whole), "lt"), (rest, "eq"):
            if count:
                with code.when(code.scalar(block).compare(relation, whole)):
                    part = code.load(F32._replace(lanes=count), pointer)
                    x.value = part.shuffle([min(k, count - 1) for k in range(lanes)])
        return [(self.quantizer(x.value, block) * encoding.step + encoding.low).resize(16)]


def quantize_image(
    code: Function, edge: Input, floats: Buffer, layout: Layout, status: Buffer, isa: InstructionSet
) -> None:
    """Quantize NCHW floats into one layout, with a row's pixels across the lanes."""
    channels, height, width = edge.shape
    size = min(isa.lanes, 1 << width.bit_length() - 1)
    quantizer = Quantizer(code, edge, 1, size)
    layout.clear_margins(code)

    def codes(channel: Offset, pixel: Pixel) -> Value:
        row = (pixel.sample * channels + channel) * height + pixel.y
        x = code.load(F32._replace(lanes=size), floats.at((row * width + pixel.x) * 4))
        return quantizer(x, channel)

    def store_words(layout: Bits, word: Offset, pixel: Pixel) -> None:
        planes = [Variable(code.literal(Type(32, size), 0)) for _ in layout.exponents]
        for channel in code.loop(word * 32, code.clamp(word * 32 + 32, high=channels)):
            bit = code.literal(I32, 1) << (code.scalar(channel).resize(32) & 31)
            masks = planes_of(codes(channel, pixel), edge.encoding)
            for plane, mask in zip(planes, masks, strict=True):
                plane.value |= mask.select(bit.splat(size), 0)
        for number, plane in enumerate(planes):
            code.store(plane.value, layout.at(word + number * layout.plane_slabs, pixel))

    def store_elements(layout: Plain, quad: Offset, pixel: Pixel) -> None:
        bits, encoding = layout.bits, edge.encoding
        packed = code.literal(Type(4 * bits, size), 0)
        for k in range(min(4, channels)):
            own = codes(code.clamp(quad * 4 + k, high=channels - 1), pixel)
            element = layout.encode(own * encoding.step + encoding.low) & (1 << bits) - 1
            packed |= element.resize(4 * bits, signed=False) << bits * k
        if layout.block <= 4:
            order = [4 * lane + k for lane in range(size) for k in range(layout.block)]
            code.store(packed.view(bits).shuffle(order), layout.at(0, pixel))
            return
        first = code.scalar(quad) * 4
        pointer = layout.at(code.index(first / layout.block), pixel)
        pointer += code.index(first & layout.block - 1) * (bits // 8)
        for lane in range(size):
            code.store(packed.lane(lane), pointer + lane * layout.pixel_bytes)

    for sample in code.loop(0, layout.samples):
        for part in code.loop(0, -(-channels // (32 if isinstance(layout, Bits) else 4))):
            for y in shared_loop(code, height):
                for x in code.tiles(width, size):
                    if isinstance(layout, Bits):
                        store_words(layout, part, Pixel(sample, y, x))
                    else:
                        assert isinstance(layout, Plain)
                        store_elements(layout, part, Pixel(sample, y, x))
    quantizer.report(status)
