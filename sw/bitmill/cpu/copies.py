"""Passes that only move or measure a tensor: flatten, transpose, TBN's Δ, and the outputs."""

from collections.abc import Iterator

import numpy as np

from bitmill.cpu.ir import F32, I32, Function, Type, Value, Variable
from bitmill.cpu.layout import Pixel, Plain
from bitmill.cpu.memory import Buffer, Offset, Pointer
from bitmill.cpu.stages import PerChannel
from bitmill.model import WIDE, Output, Ternarize


def _element(code: Function, tensor: Plain, channel: Offset, pixel: Pixel) -> Pointer:
    block = code.index(code.scalar(channel) / tensor.block) if tensor.slabs > 1 else 0
    return tensor.at(block, pixel) + (block * -tensor.block + channel) * (tensor.bits // 8)


def _elements(code: Function, tensor: Plain) -> Iterator[tuple[Offset, Pixel, Value]]:
    """Each channel and pixel in torch's order, with its stored element."""
    channels, height, width = tensor.type.shape
    for sample in code.loop(0, tensor.samples):
        for channel in code.loop(0, channels):
            first = _element(code, tensor, channel, Pixel(sample, 0, 0))
            for y in code.loop(0, height):
                for x in code.loop(0, width):
                    pointer = first + (y * tensor.pitch + x) * tensor.pixel_bytes
                    yield channel, Pixel(sample, y, x), code.load(Type(tensor.bits), pointer)


def flatten(code: Function, tensor: Plain, flat: Plain) -> None:
    _, height, width = tensor.type.shape
    for channel, pixel, element in _elements(code, tensor):
        index = (channel * height + pixel.y) * width + pixel.x
        code.store(element, _element(code, flat, index, Pixel(pixel.sample, 0, 0)))


def transpose(
    code: Function, source: Buffer, target: Buffer, samples: int, rows: int, columns: int
) -> None:
    """Transpose each sample's matrix of floats."""
    for sample in code.loop(0, samples):
        start = sample * rows * columns
        for row in code.loop(0, rows):
            for column in code.loop(0, columns, unroll=4):
                value = code.load(I32, source.at((start + row * columns + column) * 4))
                code.store(value, target.at((start + column * rows + row) * 4))


def measure_delta(code: Function, op: Ternarize, tensor: Plain, deltas: Buffer, lanes: int) -> None:
    """Store each sample's -Δ and Δ as int16. Saturating them changes no comparison."""
    channels, height, width = tensor.type.shape
    real = PerChannel(np.full(channels, -1), lanes)
    run = 1 << 15  # so many magnitudes fit in a lane
    for sample in code.loop(0, tensor.samples):
        total = Variable(code.literal(Type(64), 0))
        for block in code.loop(0, tensor.slabs):
            part = Variable(code.literal(Type(64, lanes), 0))
            for y in code.loop(0, height):
                for start in code.loop(0, width, run):
                    row = Variable(code.literal(Type(32, lanes), 0))
                    for x in code.loop(start, code.clamp(start + run, high=width)):
                        value = tensor.load(code, block, Pixel(sample, y, x), lanes)
                        magnitude = value.intrinsic("smax", value * -1)
                        row.value += magnitude.resize(32, signed=False)
                    part.value += (row.value & real.load(code, block)).resize(64)
            total.value += part.value.reduce("add")
        delta = total.value * op.multiplier >> op.shift
        code.store((delta * -1).intrinsic("smax", WIDE.low).resize(16), deltas.at(sample * 4))
        code.store(delta.intrinsic("smin", WIDE.high).resize(16), deltas.at(sample * 4 + 2))


def write_output(code: Function, tensor: Plain, target: Buffer, edge: Output | None) -> None:
    """Give the caller a tensor: scaled by `edge`, or else as NCHW int32."""
    channels, height, width = tensor.type.shape
    if edge:
        scale, bias = Buffer.holding(edge.scale), Buffer.holding(edge.bias)
    for channel, pixel, element in _elements(code, tensor):
        value = tensor.decode(element).resize(32)
        position = pixel.y * width + pixel.x
        index = channel * (height * width) + position
        if edge:
            value = value.cast("sitofp", F32) * code.load(F32, scale.at(channel * 4))
            value += code.load(F32, bias.at(channel * 4))
            index = position * channels + channel if edge.channels_last else index
        code.store(value, target.at((pixel.sample * tensor.type.size + index) * 4))
