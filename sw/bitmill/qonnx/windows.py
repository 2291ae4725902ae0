"""ONNX's sliding windows: their geometry, and the pools and pads that are nothing more."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitmill.fold import Builder, View
from bitmill.model.ops import Padding, Pair
from bitmill.qonnx.context import Handlers
from bitmill.qonnx.file import attributes
from bitmill.record import require

Options = dict[str, Any]


class Window(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Padding
    dilation: Pair


def read(options: Options, sizes: Sequence[int], kernel: Sequence[int]) -> Window:
    """A node's window over an input of `sizes`. A 1-D window is one row."""
    rank = len(sizes)
    require(rank in (1, 2), "only 1-D and 2-D windows are supported")
    stride, dilation = (np.array(options.get(key, [1] * rank)) for key in ("strides", "dilations"))
    before, after = np.reshape(options.get("pads", [0] * 2 * rank), (2, rank))
    if (mode := options.get("auto_pad", "")).startswith("SAME"):
        last = (np.array(sizes) - 1) // stride * stride
        total = (last + (np.array(kernel) - 1) * dilation + 1 - sizes).clip(0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = total - before

    def planar(numbers: Any, unused: int) -> Any:
        return (unused, *map(int, numbers))[-2:]

    padding = planar(before, 0) + planar(after, 0)
    return Window(planar(kernel, 1), planar(stride, 1), padding, planar(dilation, 1))


def _pool_window(options: Options, x: View) -> tuple[Pair, Pair, Padding, bool]:
    sizes = x.index.shape[1:]
    window = read(options, sizes, options.get("kernel_shape", sizes))
    require(window.dilation == (1, 1), "a pool cannot be dilated. Set its dilation to 1")
    return window.kernel, window.stride, window.padding, bool(options.get("ceil_mode"))


def _max_pool(builder: Builder, options: Options, x: View) -> View:
    return builder.max_pool(x, *_pool_window(options, x))


def _average_pool(builder: Builder, options: Options, x: View) -> View:
    kernel, stride, padding, ceil = _pool_window(options, x)
    require(
        options.get("count_include_pad") or not any(padding),
        "its divisor varies at the edges. Set count_include_pad",
    )
    return builder.average_pool(x, kernel, stride, padding, ceil)


def _mean(builder: Builder, options: Options, x: View, axes: Any = None) -> View:
    axes = options.get("axes", [0]) if axes is None else axes
    return builder.mean(x, axes, bool(options.get("keepdims", 1)))


def _pad(
    builder: Builder,
    options: Options,
    x: View,
    pads: Any = None,
    value: Any = None,
    axes: Any = None,
) -> View:
    margins = np.zeros((2, x.index.ndim + 1), int)
    pads = options["pads"] if pads is None else pads
    margins[:, slice(None) if axes is None else axes] = np.reshape(pads, (2, -1))
    zeros = options.get("mode", "constant") == "constant" and not options.get("value", value)
    require(zeros, "only zeros can be added")
    return builder.pad(x, margins.T.tolist())


def _handler(describe: Callable[..., View]) -> Callable[..., View]:
    return lambda context, node, *operands: describe(context.builder, attributes(node), *operands)


HANDLERS: Handlers = {
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), _handler(_max_pool)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), _handler(_average_pool)),
    "ReduceMean": _handler(_mean),
    "Pad": _handler(_pad),
}
