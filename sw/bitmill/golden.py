"""The golden model, which defines what "right" means: NumPy on plain integers.

It shares no code with the kernels or the compiler that it judges.
"""

from collections.abc import Mapping, Sequence
from typing import Any, assert_never

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bitmill import engine
from bitmill.model import (
    FILL,
    INPUT,
    Add,
    Affine,
    Conv,
    DepthToSpace,
    Flatten,
    Layer,
    Lookup,
    MaxPool,
    Multiply,
    Resample,
    Select,
    SpaceToDepth,
    SumPool,
    TensorType,
    Ternarize,
    Threshold,
)

Integers = NDArray[np.int64]

_ELEMENTS_AT_ONCE = 1 << 23


class Engine(engine.Engine):
    """Runs a model by the definition of each op."""

    def compute(self, values: NDArray[np.int32], names: Sequence[str]) -> engine.Tensors:
        parts = []
        samples = self._samples_at_once()
        for start in range(0, len(values), samples):
            stored: engine.Tensors = {INPUT: values[start : start + samples]}
            for layer in self.model.layers:
                stored[layer.name] = run_layer(layer, stored, self.model.types)
            parts.append({name: stored[name] for name in names})
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def _samples_at_once(self) -> int:
        types = self.model.types
        largest = max(x.size for layer in self.model.layers for x in layer.stage_types(types))
        return max(1, _ELEMENTS_AT_ONCE // (8 * largest))


def run_layer(
    layer: Layer, stored: Mapping[str, NDArray[Any]], types: Mapping[str, TensorType] | None = None
) -> NDArray[np.int32]:
    """Return one layer's integers, from the NCHW tensors that it reads.

    Only a `Lookup` needs their `types`, as its table is indexed by code.
    """
    x = stored[layer.source].astype(np.int64)
    for stage, op in enumerate(layer.ops):
        match op:
            case Conv():
                x = _convolve(op, x)
            case SumPool():
                x = _windows(x, op.kernel, op.stride, op.padding, 0).sum(axis=(4, 5))
            case Flatten():
                x = x.reshape(len(x), -1, 1, 1)
            case Select():
                x = _select(op, np.concatenate([x, *(stored[name] for name in op.others)], axis=1))
            case DepthToSpace():
                samples, _, height, width = x.shape
                x = x.reshape(samples, -1, *op.block, height, width).transpose(0, 1, 4, 2, 5, 3)
                x = x.reshape(samples, -1, height * op.block[0], width * op.block[1])
            case SpaceToDepth():
                (samples, channels, height, width), (tall, wide) = x.shape, op.block
                x = x.reshape(samples, channels, height // tall, tall, width // wide, wide)
                x = x.transpose(0, 1, 3, 5, 2, 4).reshape(
                    samples, -1, height // tall, width // wide
                )
            case Resample():
                x = _resample(op, x)
            case Multiply():
                x = ((x * stored[op.other] + op.half) >> op.shift).clip(op.low, op.high)
            case Affine():
                x = _affine(op, x)
            case Add():
                x = (x + stored[op.other]).clip(op.low, op.high)
            case Threshold():
                x = _threshold(op, x)
            case Ternarize():
                x = _ternarize(op, x)
            case MaxPool():
                x = _max_pool(op, x)
            case Lookup():
                encoding = layer.stage_types(types or {})[stage].encoding
                x = op.table.astype(np.int64)[(x - encoding.low) // encoding.step]
            case _:
                assert_never(op)
    return x.astype(np.int32)


def _per_channel(vector: NDArray[Any]) -> Integers:
    return vector.astype(np.int64)[:, None, None]


def _windows(
    x: NDArray[Any], span: Sequence[int], stride: Sequence[int], padding: Sequence[int], fill: int
) -> NDArray[Any]:
    """Return a view ``[sample, channel, y, x, window y, window x]``."""
    top, left, bottom, right = padding
    padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)), constant_values=fill)
    return sliding_window_view(padded, tuple(span), axis=(2, 3))[:, :, :: stride[0], :: stride[1]]


def _convolve(conv: Conv, x: Integers) -> Integers:
    # float64 is exact below 2^53, and far faster than int64.
    windows = _windows(x.astype(np.float64), conv.span, conv.stride, conv.padding, conv.pad_value)
    taps = windows[..., :: conv.dilation[0], :: conv.dilation[1]]
    weights = conv.weights.values().astype(np.float64)
    samples, _, height, width = taps.shape[:4]
    patches = taps.transpose(1, 4, 5, 0, 2, 3).reshape(conv.groups, conv.weights.terms, -1)
    sums = weights.reshape(conv.groups, -1, conv.weights.terms) @ patches
    return sums.reshape(-1, samples, height, width).swapaxes(0, 1).astype(np.int64)


def _select(op: Select, x: Integers) -> Integers:
    fill = 0 if op.fill is None else _per_channel(op.fill)
    for axis, indices in enumerate((op.channels, op.rows, op.columns), 1):
        if indices is not None:
            constant = np.expand_dims(indices == FILL, tuple(range(1, 4 - axis)))
            x = np.where(constant, fill, x.take(indices, axis))
    return x


def _resample(op: Resample, x: Integers) -> Integers:
    axis = 2 if op.axis == "y" else 3
    taps = np.moveaxis(x, axis, -1)[..., op.starts[:, None] + np.arange(op.weights.shape[1])]
    return np.asarray(np.moveaxis((taps * op.weights).sum(axis=-1), -1, axis))


def _affine(op: Affine, x: Integers) -> Integers:
    t = ((x + _per_channel(op.offset)) >> _per_channel(op.pre_shift)).clip(-32768, 32767)
    slope = np.where(t < 0, _per_channel(op.negative), _per_channel(op.positive))
    return ((t * slope + _per_channel(op.bias) + op.half) >> op.shift).clip(op.low, op.high)


def _threshold(op: Threshold, x: Integers) -> Integers:
    code = np.zeros_like(x) + _per_channel(op.base)
    for level, step in zip(op.levels.T, op.steps.T, strict=True):
        code += _per_channel(step) * (x >= _per_channel(level))
    return op.encoding.low + op.encoding.step * code


def _ternarize(op: Ternarize, x: Integers) -> Integers:
    delta = (np.abs(x).sum(axis=(1, 2, 3), keepdims=True) * op.multiplier) >> op.shift
    return (x > delta).astype(np.int64) - (x < -delta)


def _max_pool(op: MaxPool, x: Integers) -> Integers:
    sign = 1 if op.minimum is None else _per_channel(np.where(op.minimum, -1, 1))
    windows = _windows(sign * x, op.kernel, op.stride, op.padding, np.iinfo(np.int64).min)
    return sign * windows.max(axis=(4, 5))
