"""ONNX's sliding windows: their geometry, and the pools that are nothing more."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from bitmill.fold import View
from bitmill.model.ops import Padding, Pair
from bitmill.qonnx.context import Context, Handlers
from bitmill.qonnx.file import attributes
from bitmill.support.record import require

Options = dict[str, Any]


class Window(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Padding
    dilation: Pair


def read(options: Options, sizes: Sequence[int], kernel: Sequence[int]) -> Window:
    """Return a node's window over an input of `sizes`. A 1-D window is one row."""
    rank = len(sizes)
    require(rank in (1, 2), "only 1-D and 2-D windows are supported")
    stride, dilation = (np.array(options.get(key, [1] * rank)) for key in ("strides", "dilations"))
    before, after = np.reshape(options.get("pads", [0] * 2 * rank), (2, rank))
    if (mode := options.get("auto_pad", "")).startswith("SAME"):
        last = (np.array(sizes) - 1) // stride * stride
        total = (last + (np.array(kernel) - 1) * dilation + 1 - sizes).clip(0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = total - before
    padding = _pair(before, 0) + _pair(after, 0)
    return Window(_pair(kernel, 1), _pair(stride, 1), padding, _pair(dilation, 1))


def read_transposed(
    options: Options, sizes: Sequence[int], kernel: Sequence[int], results: Sequence[int]
) -> tuple[Window, Pair]:
    """Return the window of a transposed convolution that gives `results`, and its
    output padding.
    """
    window = read(options | {"auto_pad": ""}, sizes, kernel)
    span = (np.array(window.kernel) - 1) * window.dilation + 1
    cut = (np.array(_pair(sizes, 1)) - 1) * window.stride + span - _pair(results, 1)
    before, mode = np.array(window.padding[:2]), options.get("auto_pad", "")
    if mode.startswith("SAME") or "output_shape" in options:
        total = (cut + _pair(options.get("output_padding", [0, 0]), 0)).clip(0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    after = cut - before
    padding = _pair(before, 0) + _pair(after.clip(0), 0)
    return window._replace(padding=padding), _pair((-after).clip(0), 0)


def _pair(numbers: Any, unused: int) -> Any:
    return (unused, *map(int, numbers))[-2:]


def _pool(context: Context, node: NodeProto, x: View) -> View:
    options, sizes = attributes(node), x.index.shape[1:]
    kernel, stride, padding, dilation = read(options, sizes, options.get("kernel_shape", sizes))
    ceil = bool(options.get("ceil_mode"))
    if "Max" in node.op_type:
        return context.builder.max_pool(x, kernel, stride, padding, ceil, dilation)
    require(dilation == (1, 1), "an average pool cannot be dilated. Set its dilation to 1")
    return context.builder.average_pool(
        x, kernel, stride, padding, ceil, bool(options.get("count_include_pad"))
    )


def _reduce(context: Context, node: NodeProto, x: View, axes: Any = None) -> View:
    options = attributes(node)
    axes = options.get("axes", []) if axes is None else axes
    if options.get("noop_with_empty_axes") and not len(axes):
        return x
    keep, largest = bool(options.get("keepdims", 1)), node.op_type == "ReduceMax"
    y = context.builder.mean(x, axes if len(axes) else 0, keep, largest)
    if node.op_type == "ReduceSum":
        return context.builder.linear(y, scale=x.index.size / y.index.size)
    return y


HANDLERS: Handlers = {
    **dict.fromkeys(("MaxPool", "GlobalMaxPool", "AveragePool", "GlobalAveragePool"), _pool),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax"), _reduce),
}
