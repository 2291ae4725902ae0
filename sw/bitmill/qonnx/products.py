"""Convolutions and dense layers."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bitmill.fold import View
from bitmill.fold.graph import Convolution
from bitmill.fold.steps import Linear
from bitmill.qonnx import windows
from bitmill.qonnx.context import Context, Handlers
from bitmill.qonnx.file import CHANNELS_LAST, attributes
from bitmill.qonnx.grids import integer_weights
from bitmill.record import require


def _weights(context: Context, node: NodeProto, order: list[int]) -> Convolution:
    """A node's weights, with their axes in `order`, which puts the filters first."""
    name = node.input[1]
    return integer_weights(context.tensors[name], context.grids.get(name), order)


def _bias(context: Context, y: View, bias: NDArray[Any] | None) -> View:
    if bias is None:
        return y
    y, (numbers,) = context.columns(y, bias)
    return context.builder.step(y, Linear.of(bias=numbers))


def _conv(context: Context, node: NodeProto, x: View, w: Any, bias: Any = None) -> View:
    order, options = list(range(w.ndim)), attributes(node)
    if node.domain == CHANNELS_LAST:
        order.insert(1, order.pop())
    op = _weights(context, node, order)
    window = windows.read(options, x.index.shape[1:], op.weights.shape[2:])
    op = replace(
        op,
        weights=op.weights.reshape(*op.weights.shape[:2], *window.kernel),
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        groups=options.get("group", 1),
    )
    y = context.builder.convolve(x, op)
    return _bias(context, y, None if bias is None else bias.reshape(-1, *[1] * (w.ndim - 2)))


def _dense(context: Context, node: NodeProto, x: View, w: Any, bias: Any = None) -> View:
    options = attributes(node)
    require(w.ndim == 2 and not options.get("transA"), "it must multiply its input by one matrix")
    op = _weights(context, node, [0, 1] if options.get("transB") else [1, 0])
    y = context.builder.dense(x, op)
    if (alpha := options.get("alpha", 1)) != 1:
        y = context.builder.linear(y, scale=alpha)
    return _bias(context, y, None if bias is None else bias * np.float32(options.get("beta", 1)))


HANDLERS: Handlers = {"Conv": _conv, "Gemm": _dense, "MatMul": _dense}
