"""The nodes that treat each element alone, and the arithmetic of two tensors."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bitmill.fold import View
from bitmill.fold.float_steps import (
    Clip,
    Column,
    Curve,
    Floats,
    Linear,
    Quantizer,
    Rectifier,
    column,
)
from bitmill.qonnx.activations import clip_bounds
from bitmill.qonnx.context import Context, Handlers
from bitmill.qonnx.file import attributes
from bitmill.support.record import require

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_FORMULAS = (
    "Sign", "Round", "Floor", "Ceil", "Exp", "Log", "Sqrt", "Pow", "Reciprocal", "Atan", "Swish",
    "ThresholdedRelu", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Not", "And",
    "Or", "Where",
)  # fmt: skip
OF_SEVERAL_TENSORS = (*_ARITHMETIC, *_FORMULAS, "Max", "Min", "Sum")

_CURVES: dict[str, float | None] = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Erf", "Softplus", "Softsign", "Elu", "Selu", "Celu")),
    "HardSwish": -1.5,
    "Gelu": -0.7518,
    "Mish": -1.1924,
    "Abs": 0.0,
}
"""Where each has its minimum, if it falls before it rises."""


def _float32(*columns: Column) -> list[Any]:
    return [numbers.astype(np.float32) for numbers in columns]


def _arithmetic(context: Context, node: NodeProto, a: Any, b: Any) -> View:
    builder, kind = context.builder, node.op_type
    if isinstance(a, View) and isinstance(b, View):
        if kind == "Mul":
            return _multiply(context, a, b)
        if kind == "Div":
            return _formula(context, node, a, b)
        return builder.add(a, b if kind != "Sub" else builder.linear(b, scale=-1))
    swapped = isinstance(b, View)
    x, (c,) = context.columns(*((b, a) if swapped else (a, b)))
    if kind == "Div" and swapped:
        return _formula(context, node, a, b)
    if kind == "Div":
        require(c.all(), "it divides by zero")
        (divisor,) = _float32(c)
        return builder.step(x, Linear(lambda x: x / divisor, 1 / c, column(0)))
    if kind == "Mul":
        return builder.step(x, Linear.of(scale=c))
    sign = -1 if kind == "Sub" else 1
    return builder.step(x, Linear.of(sign, c) if swapped else Linear.of(1, sign * c))


def _multiply(context: Context, a: View, b: View) -> View:
    y = context.builder.multiply(a, b)
    if a.node is not b.node and all(isinstance(x.node.op, Quantizer) for x in (a, b)):
        # x times a quantized sigmoid of x is a saw and no curve, so it stays a product.
        y.node.root = y.node
    return y


def _sum(context: Context, node: NodeProto, *operands: Any) -> View:
    first, *others = sorted(operands, key=lambda operand: not isinstance(operand, View))
    return reduce(lambda a, b: _arithmetic(context, node, a, b), others, first)


def _batch_norm(context: Context, node: NodeProto, x: View, *vectors: NDArray[Any]) -> View:
    options = attributes(node)
    require(not options.get("training_mode"), "it is in training mode. Call eval() before export")
    x, columns = context.columns(x, *(v.reshape(-1, *[1] * (x.index.ndim - 1)) for v in vectors))
    weight, bias, mean, variance = _float32(*columns)
    variance = variance + np.float32(options.get("epsilon", 1e-5))
    require((variance > 0).all(), "a variance is not positive")
    # In onnxruntime's order, which decides the last bit.
    scale = 1 / np.sqrt(variance) * weight
    shift = bias - mean * scale
    step = Linear(lambda x: x * scale + shift, column(scale), column(shift))
    return context.builder.step(x, step)


def _negate(context: Context, node: NodeProto, x: View) -> View:
    return context.builder.linear(x, scale=-1)


def _relu(context: Context, node: NodeProto, x: View) -> View:
    return context.builder.step(x, Clip.of(0))


def _clip(context: Context, node: NodeProto, x: View, *bounds: Any) -> View:
    if node.name in context.absorbed:
        return x  # The quantizer before it has these bounds.
    return context.builder.step(x, Clip.of(*clip_bounds(node, *bounds)))


def _rectifier(context: Context, node: NodeProto, x: View, slope: Any = None) -> View:
    slope = np.float32(attributes(node).get("alpha", 0.01)) if slope is None else slope
    x, (slopes,) = context.columns(x, slope)
    return context.builder.step(x, Rectifier.of(slopes))


def _hard_sigmoid(context: Context, node: NodeProto, x: View) -> View:
    options = attributes(node)
    line = context.builder.linear(x, options.get("alpha", 0.2), options.get("beta", 0.5))
    return context.builder.step(line, Clip.of(0, 1))


def _curve(context: Context, node: NodeProto, x: View) -> View:
    return context.builder.step(x, Curve(context.executor.function(node), _CURVES[node.op_type]))


def _formula(context: Context, node: NodeProto, *operands: Any) -> View:
    """The fold finds out whether it is part of a hand-written quantizer, or of a curve."""
    x, *others = (operand for operand in operands if isinstance(operand, View))
    x, columns = context.columns(x, *(c for c in operands if not isinstance(c, View)))
    function, dtypes = (
        context.executor.function(node),
        [context.tensors[n].dtype for n in node.input],
    )

    def apply(*arrays: Floats) -> Floats:
        varying, constants = iter(arrays), iter(columns)
        given = [next(varying if isinstance(y, View) else constants) for y in operands]
        return function(*map(np.asarray, given, dtypes)).astype(np.float32)

    return context.builder.formula(apply, x, *others)


def _bound(context: Context, node: NodeProto, *operands: Any) -> View:
    """Describe a Max or a Min, which with one number is a clip."""
    x, *constants = sorted(operands, key=lambda operand: not isinstance(operand, View))
    if all(isinstance(operand, View) for operand in operands):
        return reduce(partial(context.builder.extreme, largest=node.op_type == "Max"), operands)
    if len(constants) != 1 or constants[0].size != 1:
        return _formula(context, node, *operands)
    bound = constants[0].item()
    step = Clip.of(bound) if node.op_type == "Max" else Clip.of(-np.inf, bound)
    return context.builder.step(x, step)


def _softmax(context: Context, node: NodeProto, x: View) -> View:
    opset, shape = context.file.opset, context.tensors[node.input[0]].shape
    axis = attributes(node).get("axis", -1 if opset >= 13 else 1)
    require(
        opset >= 13 or math.prod(shape[axis:]) == shape[axis],
        "it runs along several axes at once. Flatten them first",
    )
    return context.builder.softmax(
        x, "softmax" if node.op_type == "Softmax" else "log_softmax", axis
    )


def _cast(context: Context, node: NodeProto, x: View) -> View:
    before, after = (context.tensors[name].dtype for name in (node.input[0], node.output[0]))
    if np.can_cast(before, after) or after == np.float32:
        return x
    require(after.kind in "biu", f"it rounds to {after.name}. Export the network in float32")
    return _formula(context, node, x)


HANDLERS: Handlers = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(_FORMULAS, _formula),
    **dict.fromkeys(("Max", "Min"), _bound),
    **dict.fromkeys(("PRelu", "LeakyRelu"), _rectifier),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(_CURVES, _curve),
    "BatchNormalization": _batch_norm,
    "Sum": _sum,
    "Neg": _negate,
    "Relu": _relu,
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "Cast": _cast,
}
