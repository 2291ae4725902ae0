"""Convolutions and dense layers."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bitmill.fold import View, grids
from bitmill.fold.float_steps import Linear
from bitmill.fold.graph import Convolution
from bitmill.qonnx import windows
from bitmill.qonnx.context import Context, Handlers
from bitmill.qonnx.file import CHANNELS_LAST, attributes
from bitmill.support.record import require


def _weights(context: Context, node: NodeProto, weights: NDArray[Any]) -> Convolution:
    """Return the op for a node's weights, which are given with the filter first."""
    op = grids.convolution(np.ascontiguousarray(weights, np.float32))
    if op.encoding is None:
        context.float_weights[node.name] = node.input[1]
    return op


def _bias(context: Context, y: View, bias: NDArray[Any] | None) -> View:
    if bias is None:
        return y
    y, (numbers,) = context.columns(y, bias)
    return context.builder.step(y, Linear.of(bias=numbers))


def _convolution(context: Context, node: NodeProto, w: Any, window: windows.Window) -> Convolution:
    return replace(
        _weights(context, node, w.reshape(*w.shape[:2], *window.kernel)),
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        groups=attributes(node).get("group", 1),
    )


def _conv(context: Context, node: NodeProto, x: View, w: Any, bias: Any = None) -> View:
    w = np.moveaxis(w, -1, 1) if node.domain == CHANNELS_LAST else w
    window = windows.read(attributes(node), x.index.shape[1:], w.shape[2:])
    y = context.builder.convolve(x, _convolution(context, node, w, window))
    return _bias(context, y, None if bias is None else bias.reshape(-1, *[1] * (w.ndim - 2)))


def _conv_transpose(context: Context, node: NodeProto, x: View, w: Any, bias: Any = None) -> View:
    options, sizes = attributes(node), x.index.shape[1:]
    # Its weights are [channel, filter of the group].
    w = w.reshape(options.get("group", 1), -1, *w.shape[1:]).swapaxes(1, 2)
    w = w.reshape(-1, *w.shape[2:])
    results = context.tensors[node.output[0]].shape[2:]
    window, extra = windows.read_transposed(options, sizes, w.shape[2:], results)
    y = context.builder.convolve_transposed(x, _convolution(context, node, w, window), extra)
    return _bias(context, y, None if bias is None else bias.reshape(-1, *[1] * (w.ndim - 2)))


def _dense(context: Context, node: NodeProto, x: View, w: Any, bias: Any = None) -> View:
    options = attributes(node)
    require(w.ndim == 2 and not options.get("transA"), "it must multiply its input by one matrix")
    op = _weights(context, node, w if options.get("transB") else w.T)
    y = context.builder.dense(x, op)
    if (alpha := options.get("alpha", 1)) != 1:
        y = context.builder.linear(y, scale=alpha)
    return _bias(context, y, None if bias is None else bias * np.float32(options.get("beta", 1)))


HANDLERS: Handlers = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _dense,
    "MatMul": _dense,
}
