"""Convolutions and dense layers: integer weights, and the scale and bias of their sums."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.fold import plain
from bitmill.fold.claims import WeightError
from bitmill.fold.demands import Demand
from bitmill.fold.float_steps import Column, Floats, column
from bitmill.fold.graph import Average, Convolution, Node, Pick
from bitmill.fold.refusals import require_exact
from bitmill.fold.rounding import Rounder
from bitmill.fold.staircase import narrowest
from bitmill.fold.store import Store, can_hold, whole_affine
from bitmill.fold.value import Value
from bitmill.model import WIDE, Conv, Encoding, Layer, Select, SumPool, Weights
from bitmill.model.ops import Padding

_NO_ZERO = (
    "it pads with 0, which is not on the grid of its input's quantizer. Put the quantizer directly "
    "before it, with a whole zero point"
)


def convolve(rounder: Rounder, value: Value, node: Node) -> Value:
    """Return the bare sum of a convolution."""
    op, store = node.op, rounder.store
    assert isinstance(op, Convolution)
    form = value.straight if can_hold(value, narrow=True) else None
    if form and reads_directly(op, *form, _held_encoding(value)):
        value = store.hold(value, narrow=True)
    elif form and not rounder.calibrated:
        require_exact(
            reads_directly(op, form[0], column(0), WIDE),
            "its input has a different scale in each channel, from a quantizer or from normalizing "
            "pixels, and integer weights cannot absorb those. Use one scale for the tensor",
        )
        value, padding = remove_zero_point(store, value, op.padding, node.name)
        op = replace(op, padding=padding)
    else:
        value = rounder.narrow(value, Demand.of(op))
    assert value.straight is not None
    if op.encoding is None:
        encoding = plain.ENCODING
        integers, unit, constant, error = _round_weights(op, value, node.inputs[0].examples)
    else:
        scale, bias = (_by_filter(op, numbers) for numbers in value.straight)
        absorbed = _absorb(op, scale)
        assert absorbed is not None
        integers, encoding, unit = absorbed
        constant, error = op.scale * _dot(op.weights, bias), None
    padding, fill = op.padding, _zero_point(*value.straight) if any(op.padding) else 0
    assert fill is not None
    bounds = _sum_bounds(integers, min(value.bounds[0], fill), max(value.bounds[1], fill))
    unpadded = None if any(padding) else _before_padding(value, node.inputs[0])
    value, padding, fill = unpadded or (value, padding, fill)
    conv = Conv(
        weights=Weights.pack(integers, encoding),
        stride=op.stride,
        padding=padding,
        dilation=op.dilation,
        groups=op.groups,
        pad_value=fill,
    )
    store.claims.reads(conv, None if unpadded else value, error)
    return store.append(value, node.name, bounds, gather=conv).meaning(node, unit, constant)


def _held_encoding(value: Value) -> Encoding:
    """Return the encoding that `hold` gives a narrow value."""
    bounds = value.clipped().bounds
    same = value.type.encoding.narrow and bounds == value.bounds
    return value.type.encoding if same else narrowest(*bounds) or WIDE


def _before_padding(value: Value, node: Node) -> tuple[Value, Padding, int] | None:
    """If the value's layer only pads with one integer, return its source, the margins and that
    integer.
    """
    select = value.layer.gather
    if not (isinstance(node.op, Pick) and isinstance(select, Select) and len(value.layer.ops) == 1):
        return None
    margins, fill = node.op.margins(node), np.zeros(1) if select.fill is None else select.fill
    if margins is None or np.ptp(fill):
        return None
    layer = Layer(name=value.layer.name, source=value.layer.source)
    source = replace(value, layer=layer, type=replace(value.type, shape=node.inputs[0].shape))
    return source, margins, int(fill[0])


def through_average(node: Node) -> Node:
    """Return a convolution that does the work of an average pool before it, where one can.

    Repeating each weight over a window is exact, even if the window's sum has more than 8 bits.
    """
    op, (before,) = node.op, node.inputs
    assert isinstance(op, Convolution)
    if not isinstance(before.op, Average) or any(op.padding) or op.dilation != (1, 1):
        return node
    window = before.op.window
    if any(window.padding) or (window.stride != window.kernel and before.shape[1:] != (1, 1)):
        return node
    height, width = window.kernel
    repeated = replace(
        op,
        weights=op.weights.repeat(height, axis=2).repeat(width, axis=3),
        scale=op.scale / (height * width),
        stride=(op.stride[0] * window.stride[0], op.stride[1] * window.stride[1]),
    )
    return replace(node, op=repeated, inputs=before.inputs)


def reads_directly(op: Convolution, scale: Column, bias: Column, encoding: Encoding) -> bool:
    """Return whether a convolution can take the integers behind ``integer * scale + bias``."""
    zero = _zero_point(scale, bias) if any(op.padding) else 0
    if zero != 0 and zero not in range(encoding.low, encoding.high + 1, encoding.step):
        return False
    return op.encoding is None or _absorb(op, _by_filter(op, scale)) is not None


def _zero_point(scale: Column, bias: Column) -> int | None:
    """Return the integer that stands for the value 0 in every channel, if there is one."""
    scale, bias = np.broadcast_arrays(scale, bias)
    at = np.abs(scale).argmax()
    zero = round(-bias.flat[at] / (scale.flat[at] or np.inf))
    return None if has_bias(scale * (1 + abs(zero) / 10), bias + zero * scale) else zero


def has_bias(scale: Column, bias: Column) -> bool:
    return bool((np.abs(bias) > 1e-5 * np.abs(scale)).any())


def remove_zero_point(
    store: Store, value: Value, padding: Padding, name: str
) -> tuple[Value, Padding]:
    """Return integers whose padding means the value 0, and the padding that is still to
    be added.
    """
    assert value.straight is not None
    scale, bias = value.straight
    halves = -2 * bias / np.where(scale == 0, np.nan, scale)
    require_exact(np.abs(halves - np.rint(halves)).max() < 1e-4, _NO_ZERO)
    factor = 2 if (np.rint(halves) % 2).any() else 1
    value, zero = store.hold(value), np.rint(halves * factor / 2)
    low, high = value.bounds
    span = int(factor * low - zero.max()), int(factor * high - zero.min())
    narrow = narrowest(*span)
    op = whole_affine(value, column(factor), -zero, narrow or WIDE, *span)
    centred = store.append(value, f"{name}.centre", affine=op)
    if narrow:
        return centred.meaning(value.node, scale / factor), padding
    # Centred values need a ninth bit, so they are padded as wide ones and then moved back.
    encoding = narrowest(min(low, zero.min()), max(high, zero.max()))
    require_exact(encoding and factor == 1, _NO_ZERO)
    assert encoding is not None
    pad = SumPool(kernel=(1, 1), stride=(1, 1), padding=padding)
    back = whole_affine(value, column(1), zero, encoding, encoding.low, encoding.high)
    padded = store.append(centred, f"{name}.pad", gather=pad).extended(affine=back)
    return padded.meaning(value.node, scale, bias), (0, 0, 0, 0)


def _by_filter(op: Convolution, numbers: Column) -> NDArray[np.float64]:
    """Return per-channel numbers as ``[filter, channel of the filter's group]``."""
    filters, channels = op.weights.shape[:2]
    grouped = np.broadcast_to(numbers, (op.groups * channels, 1)).reshape(op.groups, channels)
    if op.groups == 1:
        return grouped
    return grouped.repeat(filters // op.groups, axis=0)


def _dot(weights: NDArray[Any], numbers: NDArray[np.float64]) -> Column:
    """Return each filter's response to an input that is constant in each channel."""
    if not numbers.any():
        return column(0)
    return column((weights.sum(axis=(2, 3), dtype=np.float64) * numbers).sum(axis=1))


def _absorb(
    op: Convolution, scale: NDArray[np.float64]
) -> tuple[NDArray[Any], Encoding, Column] | None:
    """Quantized weights times the input's scales, as integers, their encoding and their unit."""
    assert op.encoding is not None
    unit = np.where(scale == 0, np.inf, np.abs(scale)).min(axis=1, keepdims=True)
    ratio, unit = scale / unit, np.where(np.isinf(unit), 0, unit)
    whole = np.rint(ratio)
    if np.abs(ratio - whole).max() > 1e-7:
        return None
    if (whole == 1).all():
        return op.weights, op.encoding, op.scale * unit
    integers = op.weights * whole[:, :, None, None]
    mirrored = (np.abs(whole) == 1).all() and op.encoding.low == -op.encoding.high
    encoding = op.encoding if mirrored else narrowest(integers.min(), integers.max())
    return None if encoding is None else (integers, encoding, op.scale * unit)


def _round_weights(
    op: Convolution, x: Value, examples: Floats | None
) -> tuple[NDArray[Any], Column, Column, WeightError]:
    """Float weights on x's integers, at 8 bits: integers, their unit, the sum's bias, the error."""
    assert x.straight is not None
    scale, bias = x.straight
    divisor = np.where(scale == 0, np.inf, scale)
    weights = op.weights * _by_filter(op, scale)[:, :, None, None].astype(np.float32)
    if examples is not None and plain.wants_examples(op):
        examples = ((examples - bias[:, None]) / divisor[:, None]).astype(np.float32)
    else:
        examples = None
    integers, unit = plain.round_weights(replace(op, weights=weights), examples)
    # The mean of the error that rounding adds to each sum is taken out again.
    mean = (x.observed.mean - bias) / divisor
    weights /= np.where(unit, unit, np.inf).astype(np.float32)[:, :, None, None]
    errors = np.subtract(integers, weights, out=weights)
    drift = unit * _dot(errors, _by_filter(op, mean))
    constant = _dot(op.weights, _by_filter(op, bias)) - drift
    return integers, unit, constant, WeightError.of(errors, mean)


def _sum_bounds(weights: NDArray[Any], low: int, high: int) -> tuple[int, int]:
    low, high = min(low, 0), max(high, 0)
    total = weights.sum(axis=(1, 2, 3), dtype=np.float64)
    positive = weights.clip(0).sum(axis=(1, 2, 3), dtype=np.float64)
    negative = total - positive
    least, most = positive * low + negative * high, positive * high + negative * low
    return int(least.min()), int(most.max())
