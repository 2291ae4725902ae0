"""Passes that only move or measure a tensor: flatten, transpose, TBN's Δ, and the outputs."""

import numpy as np

from bitmill.cpu.codegen.ir import Function, Value, Variable
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer
from bitmill.cpu.codegen.shared_loops import shared_loop
from bitmill.cpu.codegen.types import I32, Type
from bitmill.cpu.kernels.epilogue import PerChannel
from bitmill.cpu.kernels.layout import Pixel, Plain
from bitmill.model import WIDE, Output, Ternarize


def _element(code: Function, tensor: Plain, channel: Offset, pixel: Pixel) -> Pointer:
    block = code.index(code.scalar(channel) / tensor.block) if tensor.slabs > 1 else 0
    return tensor.at(block, pixel) + (block * -tensor.block + channel) * (tensor.bits // 8)


def flatten(code: Function, tensor: Plain, flat: Plain) -> None:
    channels, height, width = tensor.type.shape
    for sample in code.loop(0, tensor.samples):
        for channel in code.loop(0, channels):
            for y in code.loop(0, height):
                for x in code.loop(0, width):
                    source = _element(code, tensor, channel, Pixel(sample, y, x))
                    index = (channel * height + y) * width + x
                    target = _element(code, flat, index, Pixel(sample, 0, 0))
                    code.store(code.load(Type(tensor.bits), source), target)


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


def _transposed(rows: list[Value]) -> list[Value]:
    """Return a square of vectors, turned by zipping its two halves log2(n) times."""
    size = len(rows)
    order = [lane + side for lane in range(size) for side in (0, size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [a.shuffle(order[at : at + size], b) for a, b in pairs for at in (0, size)]
    return rows


def write_output(
    code: Function, tensor: Plain, target: Buffer, edge: Output | None, lanes: int
) -> None:
    """Give the caller a tensor: scaled by `edge`, or else as NCHW int32."""
    channels, height, width = tensor.type.shape
    turns = height * width > 1 and not (edge and edge.channels_last)
    size = min(lanes, tensor.block, 1 << width.bit_length() - 1 if turns else lanes)
    factors = [PerChannel(v, size, np.float32) for v in ((edge.scale, edge.bias) if edge else ())]

    def read(group: Offset, pixel: Pixel) -> Value:
        elements = code.load(Type(tensor.bits, size), _element(code, tensor, group * size, pixel))
        values = tensor.decode(elements).resize(32)
        if not factors:
            return values
        scale, bias = (factor.load(code, group) for factor in factors)
        return values.cast("sitofp", scale.type) * scale + bias

    def write(group: Offset, count: int, sample: Offset, y: Offset) -> None:
        for x in code.tiles(width, size if turns else 1):
            start = target.at(sample * (4 * tensor.type.size))
            if turns:
                rows = _transposed([read(group, Pixel(sample, y, x + k)) for k in range(size)])
                for k in range(count):
                    code.store(rows[k], start + (((group * size + k) * height + y) * width + x) * 4)
            else:
                values = read(group, Pixel(sample, y, x)).shuffle(range(count))
                code.store(values, start + ((y * width + x) * channels + group * size) * 4)

    whole, rest = divmod(channels, size)
    for first, stop, count in (0, whole, size), (whole, whole + bool(rest), rest):
        for sample in code.loop(0, tensor.samples):
            for group in code.loop(first, stop):
                for y in shared_loop(code, height) if height > 1 else [0]:
                    write(group, count, sample, y)
