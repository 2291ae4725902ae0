"""Each integer op as ONNX nodes that compute the same integers, held in floats."""

from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from bitmill.model import (
    FILL,
    WIDE,
    Add,
    Affine,
    Conv,
    DepthToSpace,
    Encoding,
    Flatten,
    Lookup,
    MaxPool,
    Multiply,
    Op,
    Resample,
    Select,
    SpaceToDepth,
    SumPool,
    TensorType,
    Ternarize,
    Threshold,
    unsigned,
)
from bitmill.qonnx.graph_writer import Tensor, Writer, per_channel

_EXACT_SUM = 2**24 - 2**16
"""Sums that float32 holds exactly, less room for the largest single product."""


def write_op(
    writer: Writer, op: Op, x: Tensor, given: TensorType, stored: dict[str, Tensor]
) -> Tensor:
    match op:
        case Conv():
            options = {"dilations": op.dilation, "group": op.groups}
            return _sum(writer, x, given, op, op.weights.values(), op.weights.encoding, options)
        case SumPool():
            ones = np.ones((given.channels, 1, *op.kernel), np.int16)
            return _sum(writer, x, given, op, ones, unsigned(1), {"group": given.channels})
        case Flatten():
            return writer.reshape(x, (given.size, 1, 1))
        case Affine():
            return _affine(writer, x, op)
        case Add():
            return writer.clip(writer.node("Add", x, stored[op.other]), op.low, op.high)
        case Threshold():
            return writer.cast(_threshold(writer, x, given, op), np.float32)
        case Ternarize():
            return _ternarize(writer, x, op)
        case MaxPool():
            return _max_pool(writer, x, op)
        case Select():
            if op.others:
                x = writer.node("Concat", x, *(stored[name] for name in op.others), axis=1)
            return _select(writer, x, given, op)
        case DepthToSpace():
            result = op.result(given).shape
            x = writer.reshape(x, (result[0], *op.block, *given.shape[1:]))
            return writer.reshape(writer.node("Transpose", x, perm=[0, 1, 4, 2, 5, 3]), result)
        case SpaceToDepth():
            result = op.result(given).shape
            x = writer.reshape(x, (given.channels, result[1], op.block[0], result[2], op.block[1]))
            return writer.reshape(writer.node("Transpose", x, perm=[0, 1, 3, 5, 2, 4]), result)
        case Resample():
            return _resample(writer, x, given, op)
        case Multiply():
            y = writer.node("Mul", *(writer.cast(t, np.float64) for t in (x, stored[op.other])))
            y = writer.shift(writer.node("Add", y, op.half), op.shift)
            return writer.cast(writer.clip(y, op.low, op.high), np.float32)
        case Lookup():
            code = writer.node(
                "Div", writer.node("Sub", x, given.encoding.low), given.encoding.step
            )
            table = writer.constant(op.table, np.float32)
            return writer.node("Gather", table, writer.cast(code, np.int64))
        case _:
            assert_never(op)


def _sum(
    writer: Writer,
    x: Tensor,
    given: TensorType,
    op: Conv | SumPool,
    weights: NDArray[np.int16],
    encoding: Encoding,
    options: dict[str, Any],
) -> Tensor:
    """Return a convolution, in as many parts as float32 needs to sum each exactly."""
    options |= {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.padding}
    largest = max(-given.low, given.high)
    if isinstance(op, Conv) and op.pad_value:
        pads = writer.constant((0, 0, *op.padding[:2], 0, 0, *op.padding[2:]), np.int64)
        x, options["pads"] = writer.node("Pad", x, pads, op.pad_value), (0, 0, 0, 0)
        largest = max(largest, abs(op.pad_value))
    magnitudes = np.abs(weights).reshape(len(weights), -1)
    if magnitudes.sum(axis=1, dtype=np.int64).max() * largest < _EXACT_SUM:
        quantized = writer.quant(writer.constant(weights, np.float32), encoding)
        return writer.node("Conv", x, quantized, **options)
    running = magnitudes.cumsum(axis=1, dtype=np.int64)
    part = (running * largest // _EXACT_SUM).reshape(weights.shape)
    total, *others = (
        writer.cast(writer.node("Conv", x, weights * (part == number), **options), np.float64)
        for number in range(part.max() + 1)
    )
    for other in others:
        total = writer.node("Add", total, other)
    return total


def _affine(writer: Writer, x: Tensor, op: Affine) -> Tensor:
    t = writer.node("Add", writer.cast(x, np.float64), per_channel(op.offset))
    t = writer.shift(t, per_channel(op.pre_shift))
    above = writer.node("Mul", writer.clip(t, 0, WIDE.high), per_channel(op.positive))
    below = writer.node("Mul", writer.clip(t, WIDE.low, 0), per_channel(op.negative))
    y = writer.node("Add", writer.node("Add", above, below), per_channel(op.bias) + op.half)
    return writer.cast(writer.clip(writer.shift(y, op.shift), op.low, op.high), np.float32)


def _threshold(writer: Writer, x: Tensor, given: TensorType, op: Threshold) -> Tensor:
    never = max(-given.low, given.high) + 1
    levels, base = op.levels.astype(np.int64).clip(-never, never), op.base.astype(int)[:, None]
    rising, falling = op.steps > 0, op.steps < 0
    falls = falling.any(axis=1, keepdims=True)
    if (falls & rising).any():
        up, down = (
            writer.count(x, np.where(m, levels, never), unsigned(8)) for m in (rising, falling)
        )
        code = writer.node("Add", writer.node("Sub", up, down), per_channel(base))
        return writer.node("Add", writer.node("Mul", code, op.encoding.step), op.encoding.low)
    # A falling channel rises in -x: it is above a step while -x >= 1 - level.
    if falls.any():
        x = writer.node("Mul", x, per_channel(np.where(falls, -1, 1)))
    rungs = np.arange(op.encoding.count - 1)
    always = np.where(rungs < base - falling.sum(axis=1, keepdims=True), -never, never)
    steps = np.where(op.steps == 0, never, np.where(falls, 1 - levels, levels))
    return writer.count(x, np.sort(np.hstack([always, steps]))[:, : len(rungs)], op.encoding)


def _ternarize(writer: Writer, x: Tensor, op: Ternarize) -> Tensor:
    x = writer.cast(x, np.float64)
    size = writer.node("Abs", x)
    total = writer.node("ReduceSum", size, writer.constant((1, 2, 3), np.int64))
    delta = writer.shift(writer.node("Mul", total, op.multiplier), op.shift)
    beyond = writer.clip(writer.node("Sub", size, delta), 0, 1)
    return writer.cast(writer.node("Mul", beyond, writer.clip(x, -1, 1)), np.float32)


def _max_pool(writer: Writer, x: Tensor, op: MaxPool) -> Tensor:
    options = {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.padding}
    if op.minimum is None:
        return writer.node("MaxPool", x, **options)
    sign = per_channel(np.where(op.minimum, -1, 1))
    return writer.node("Mul", writer.node("MaxPool", writer.node("Mul", x, sign), **options), sign)


def _select(writer: Writer, x: Tensor, given: TensorType, op: Select) -> Tensor:
    factors = list(map(_repeats, (op.rows, op.columns), given.shape[1:]))
    chosen = [op.channels, op.rows, op.columns]
    if all(factors) and max(factors) > 1:
        # FINN and hls4ml know nearest upsampling in this form.
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        x, chosen = writer.node("Resize", x, Tensor(""), (1, 1, *factors), **options), chosen[:1]
    for axis, indices in enumerate(chosen, 1):
        if indices is not None:
            x = writer.gather(x, indices.clip(0), axis)
            filled = (indices == FILL).reshape(-1, *[1] * (3 - axis))
            if filled.any():
                x = writer.node("Mul", x, ~filled)
                x = x if op.fill is None else writer.node("Add", x, filled * per_channel(op.fill))
    return x


def _repeats(indices: NDArray[np.int32] | None, extent: int) -> int:
    """Return how often an axis of a `Select` repeats each element, or 0 if it does
    something else.
    """
    if indices is None:
        return 1
    times = len(indices) // extent
    return times if np.array_equal(indices, np.arange(extent).repeat(times)) else 0


def _resample(writer: Writer, x: Tensor, given: TensorType, op: Resample) -> Tensor:
    matrix = np.zeros((given.shape[1 if op.axis == "y" else 2], len(op.starts)))
    taps = op.starts[:, None] + np.arange(op.weights.shape[1])
    matrix[taps, np.arange(len(op.starts))[:, None]] = op.weights
    x = writer.cast(x, np.float64)
    if op.axis == "y":
        return writer.node("MatMul", writer.constant(matrix.T, np.float64), x)
    return writer.node("MatMul", x, matrix)
