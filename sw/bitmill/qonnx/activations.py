"""The nodes that quantize a tensor which depends on the input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bitmill.fold import View
from bitmill.fold.float_steps import Clip, Linear, Quantizer, Step, column
from bitmill.fold.graph import Move, Node, Pick
from bitmill.fold.staircase import evaluate
from bitmill.model import MaxPool, Rounding
from bitmill.qonnx import quantizers
from bitmill.qonnx.context import Context, Handlers, Site
from bitmill.qonnx.file import attributes
from bitmill.support.record import require

_PAIR = ("QuantizeLinear", "DequantizeLinear")


def _quantize(context: Context, node: NodeProto, x: View, step: Step, **where: Any) -> View:
    """Add a quantizer, unless it would change nothing. `where` holds fields of its `Site`."""
    if isinstance(step, Quantizer):
        _require_two_values(_before_pools(x.node).op, step, x.node.shape[0])
        if not x.ended and _is_on_grid(x.node, step):
            return x
    elif context.rounds:
        # It has more than 8 bits. The fold may take such fine steps for their line.
        return context.builder.formula(step.apply, x)
    y = context.builder.step(x, step)
    context.sites[y.node] = Site(y, node.input[0], **{"output": node.output[0]} | where)
    return y


def _closing(context: Context, x: View, name: str, step: Step, grid: Sequence[Any]) -> View | None:
    """Leave to the host a last quantizer that follows a softmax, or has more than 8 bits.

    `name` is its result, and `grid` its scale, its zero point, and its least and greatest integer.
    """
    scale, zero, low, high = grid
    if not ((x.ended or not isinstance(step, Quantizer)) and _only_output(context, name)):
        return None
    if scale.size > 1 or zero.size > 1 or zero.item() % 1:
        return None
    rule = Rounding(step=scale.item(), low=low - zero.item(), high=high - zero.item())
    return replace(x, rounding=rule) if x.rounding in (None, rule) else None


def _only_output(context: Context, name: str) -> bool:
    """Return whether nothing but moves, and ONNX Runtime's quantizers between them,
    read a tensor.
    """
    return all(
        reader.op_type in ("Reshape", "Flatten", "Transpose", "Identity", *_PAIR)
        and _only_output(context, reader.output[0])
        for reader in context.readers[name]
    )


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


def _is_on_grid(node: Node, step: Quantizer) -> bool:
    """Return whether a quantizer keeps each value of a node, as those after ONNX Runtime's pools
    do.
    """
    op, uniform = node.op, step.scale.size == step.bias.size == 1
    moves = isinstance(op, Move) and uniform and not (isinstance(op, Pick) and op.fills)
    if moves or isinstance(op, MaxPool):
        return all(_is_on_grid(x, step) for x in node.inputs)
    if not isinstance(op, Quantizer) or op.encoding is None:
        return False
    integers = op.encoding.low + op.encoding.step * np.arange(op.encoding.count)
    values = np.tile(integers, (node.shape[0], 1)) * op.scale + op.bias
    again = evaluate([step], values) * step.scale + step.bias
    return np.allclose(again, values, rtol=0, atol=1e-9 * np.abs(values).max())


def _quant(context: Context, node: NodeProto, x: View, *parameters: NDArray[Any]) -> View:
    (x, columns), options = context.columns(x, *parameters), attributes(node)
    step = quantizers.quantizer(node.op_type, options, *columns)
    nearest = options.get("rounding_mode", "ROUND").upper() in ("ROUND", "HALF_EVEN")
    if node.op_type in ("Quant", "IntQuant") and nearest and (bits := int(columns[2][0, 0])) > 1:
        grid = *columns[:2], *quantizers.limits(options, bits, narrow=True)
        if y := _closing(context, x, node.output[0], step, grid):
            return y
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
    """Return a scale or zero point of a QuantizeLinear or DequantizeLinear, made to broadcast."""
    numbers = parameter.astype(np.float32)
    if numbers.size == 1:
        return numbers.reshape(())
    axis = options.get("axis", 1) % len(shape)
    if block := options.get("block_size"):
        return numbers.take(np.arange(shape[axis]) // block, axis=axis)
    return numbers.reshape(-1, *[1] * (len(shape) - 1 - axis))


def _parameters(
    context: Context, node: NodeProto, scale: Any, zero: Any = None
) -> list[NDArray[Any]]:
    shape, zero = context.tensors[node.output[0]].shape, np.zeros(()) if zero is None else zero
    return [_along_axis(numbers, attributes(node), shape) for numbers in (scale, zero)]


def _only_reader(context: Context, name: str, op_type: str) -> NodeProto | None:
    readers = context.readers[name]
    alone = [reader.op_type for reader in readers] == [op_type]
    return readers[0] if alone and name not in context.file.outputs else None


def clip_bounds(node: NodeProto, low: Any = None, high: Any = None) -> tuple[float, float]:
    """Return a Clip's bounds, which were attributes before opset 11."""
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
    output, low, high = node.output[0], ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    # A Clip of the integers is how QCDQ states fewer bits, or a narrow range.
    if clip := _only_reader(context, output, "Clip"):
        bounds = clip_bounds(clip, *map(context.tensors.get, clip.input[1:]))
        output, low, high = clip.output[0], int(max(low, bounds[0])), int(min(high, bounds[1]))
        context.absorbed.add(clip.name)
    scale, zero = _parameters(context, node, scale, zero)
    x, (unit, origin) = context.columns(x, scale, zero)
    step = quantizers.linear(unit, origin, low, high)
    if back := _only_reader(context, output, "DequantizeLinear"):
        theirs = _parameters(context, back, *map(context.tensors.get, back.input[1:]))
        alike = all(map(np.array_equal, theirs, (scale, zero)))
        if alike and (y := _closing(context, x, output, step, (unit, origin, low, high))):
            context.absorbed.add(back.name)
            return y
    y = _quantize(context, node, x, step, output=output, scale=scale, zero=zero)
    to_codes = Linear(lambda x: np.rint(x / unit + origin).astype(np.float32), 1 / unit, origin)
    codes = context.builder.step(y, to_codes)
    context.codes[codes.node] = Site(y, node.input[0], output, scale, zero)
    return codes


def _dequantize_linear(
    context: Context, node: NodeProto, x: View, scale: Any, zero: Any = None
) -> View:
    if node.name in context.absorbed:
        return x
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
