"""The nodes that quantize a tensor which depends on the input."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bitmill.fold import View
from bitmill.fold.graph import Node
from bitmill.fold.staircase import evaluate
from bitmill.fold.steps import Clip, Linear, Quantizer, Step, column
from bitmill.model import MaxPool
from bitmill.qonnx import quantizers
from bitmill.qonnx.context import Context, Handlers, Site
from bitmill.qonnx.file import attributes
from bitmill.record import require


def _quantize(context: Context, node: NodeProto, x: View, step: Step, **where: Any) -> View:
    """Add a quantizer, unless it would change nothing. `where` holds fields of its `Site`."""
    before = _before_pools(x.node).op
    if isinstance(step, Quantizer):
        _require_two_values(before, step, x.node.shape[0])
        if _repeats(before, step, x.node.shape[0]):
            return x
    y = context.builder.step(x, step)
    context.sites[y.node] = Site(y, node.input[0], **{"output": node.output[0]} | where)
    return y


def _before_pools(node: Node) -> Node:
    while isinstance(node.op, MaxPool):
        node = node.inputs[0]
    return node


def _require_two_values(before: object, step: Quantizer, channels: int) -> None:
    if isinstance(before, Clip):
        ends = step.extremes(channels, *np.clip([before.low, before.high], -1e30, 1e30))
        require(
            np.ptp(ends, axis=1).any(),
            "it gives one value whatever the input, as a sign after a ReLU does. Brevitas exports "
            "a 1-bit QuantReLU that way, so the file is not the network that was trained. Give the "
            "network itself to bitmill.convert, or train with 2 bits or a bipolar QuantIdentity",
        )


def _repeats(before: object, step: Quantizer, channels: int) -> bool:
    """Whether a quantizer keeps each value of the one before it, as after ONNX Runtime's pools."""
    if not isinstance(before, Quantizer) or before.encoding is None:
        return False
    integers = before.encoding.low + before.encoding.step * np.arange(before.encoding.count)
    values = np.tile(integers, (channels, 1)) * before.scale + before.bias
    again = evaluate([step], values) * step.scale + step.bias
    return np.allclose(again, values, rtol=0, atol=1e-9 * np.abs(values).max())


def _quant(context: Context, node: NodeProto, x: View, *parameters: NDArray[Any]) -> View:
    x, columns = context.columns(x, *parameters)
    step = quantizers.quantizer(node.op_type, attributes(node), *columns)
    return _quantize(context, node, x, step)


def _multithreshold(context: Context, node: NodeProto, x: View, levels: NDArray[Any]) -> View:
    options, rank = attributes(node), x.index.ndim
    layout = options.get("data_layout") or {2: "NWC"}.get(rank, "NC")
    after = rank - (layout.index("C") if "C" in layout else 1)
    x, (rows,) = context.columns(x, np.arange(len(levels)).reshape(-1, *[1] * after))
    scale, bias = options.get("out_scale", 1.0), options.get("out_bias", 0.0)
    step = quantizers.multithreshold(levels[rows.ravel().astype(int)], scale, bias)
    return _quantize(context, node, x, step)


def _along_axis(
    parameter: NDArray[Any], options: dict[str, Any], shape: tuple[int, ...]
) -> NDArray[np.float32]:
    """A scale or zero point of a QuantizeLinear or DequantizeLinear, made to broadcast."""
    numbers = parameter.astype(np.float32)
    if numbers.size == 1:
        return numbers.reshape(())
    axis = options.get("axis", 1) % len(shape)
    if block := options.get("block_size"):
        return numbers.take(np.arange(shape[axis]) // block, axis=axis)
    return numbers.reshape(-1, *[1] * (len(shape) - 1 - axis))


def _parameters(context: Context, node: NodeProto, scale: Any, zero: Any) -> list[NDArray[Any]]:
    shape, zero = context.tensors[node.output[0]].shape, np.zeros(()) if zero is None else zero
    return [_along_axis(numbers, attributes(node), shape) for numbers in (scale, zero)]


def _clipped(context: Context, name: str, low: float, high: float) -> tuple[str, float, float]:
    """A tensor and its range or, if only a Clip reads it, that node's result and range."""
    readers = context.readers[name]
    if [reader.op_type for reader in readers] != ["Clip"] or name in context.file.outputs:
        return name, low, high
    bounds = clip_bounds(readers[0], *(context.tensors.get(n) for n in readers[0].input[1:]))
    return readers[0].output[0], max(low, bounds[0]), min(high, bounds[1])


def clip_bounds(node: NodeProto, low: Any = None, high: Any = None) -> tuple[float, float]:
    """Before opset 11 they were attributes."""
    options = attributes(node)
    return (
        options.get("min", -np.inf) if low is None else low.item(),
        options.get("max", np.inf) if high is None else high.item(),
    )


def _quantize_linear(
    context: Context, node: NodeProto, x: View, scale: Any, zero: Any = None
) -> View:
    dtype = context.tensors[node.output[0]].dtype
    require("int" in dtype.name, f"it quantizes to {dtype.name}. Quantize to integers")
    limits = ml_dtypes.iinfo(dtype)
    # A Clip of the integers is how QCDQ states fewer bits, or a narrow range.
    output, low, high = _clipped(context, node.output[0], limits.min, limits.max)
    scale, zero = _parameters(context, node, scale, zero)
    x, (unit, origin) = context.columns(x, scale, zero)
    step = quantizers.linear(unit, origin, int(low), int(high))
    y = _quantize(context, node, x, step, output=output, scale=scale, zero=zero)
    to_codes = Linear(lambda x: np.rint(x / unit + origin).astype(np.float32), 1 / unit, origin)
    codes = context.builder.step(y, to_codes)
    context.codes[codes.node] = Site(y, node.input[0], output, scale, zero)
    return codes


def _dequantize_linear(
    context: Context, node: NodeProto, x: View, scale: Any, zero: Any = None
) -> View:
    scale, zero = _parameters(context, node, scale, zero)
    site = context.codes.get(x.node)
    alike = site and np.array_equal(site.scale, scale) and np.array_equal(site.zero, zero)
    if site and alike and (scale.size == 1 or site.output == node.input[0]):
        return View(site.view.node, x.index)
    x, columns = context.columns(x, scale, zero)
    unit, origin = (numbers.astype(np.float32) for numbers in columns)
    step = Linear(lambda x: (x - origin) * unit, column(unit), -column(origin) * unit)
    return context.builder.step(x, step)


HANDLERS: Handlers = {
    **dict.fromkeys(("Quant", "IntQuant", "BipolarQuant", "Trunc"), _quant),
    "MultiThreshold": _multithreshold,
    "QuantizeLinear": _quantize_linear,
    "DequantizeLinear": _dequantize_linear,
}
