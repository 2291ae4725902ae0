"""Products, batch norms, pools and softmax. Handlers take the arguments of ATen's schemas."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitmill.fold import Builder, View, grids
from bitmill.fold.float_steps import Linear, column
from bitmill.fold.graph import Convolution
from bitmill.model.ops import Pair
from bitmill.nn import WeightQuantizer
from bitmill.support.record import require
from bitmill.tracing.elementwise import constant, on_arrays
from bitmill.tracing.recording import Call


def describe(builder: Builder, call: Call, *arguments: Any) -> View:
    """Describe a call in which the tensors that depend on the input have become views."""
    first = int(call.kind == "addmm")
    require(
        isinstance(arguments[first], View) and len(call.operands) == 1,
        "its weights depend on the network's input. They must be constants, and come second",
    )
    handler = HANDLERS[call.kind]
    if call.kind not in _PRODUCTS:
        return handler(builder, *arguments)
    quantizer = getattr(call.module, "weight_quantizer", None)
    declared = quantizer.encoding if isinstance(quantizer, WeightQuantizer) else None

    def weigh(weight: Tensor) -> Convolution:
        return grids.convolution(weight.float().contiguous().numpy(), declared)

    return handler(builder, weigh, *arguments, **call.keywords)


def pair(value: int | Sequence[Any], rank: int, unused: int) -> Pair:
    """Return a size along y and x. A 1-D op works on one row, so its size along y is `unused`."""
    sizes = [value] if isinstance(value, int) else list(value)
    return (unused, sizes[0]) if rank == 1 else (sizes[0], sizes[-1])


def _convolve(
    builder: Builder, weigh: Callable[[Tensor], Convolution], x: View, weight: Tensor,
    bias: Tensor | None, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int,
) -> View:  # fmt: skip
    rank = weight.dim() - 2
    require(rank <= 2, "only 1-D and 2-D windows are supported")
    if transposed:  # Its weights are [channel, filter of the group].
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    op = replace(
        weigh(weight if rank == 2 else weight[:, :, None]),
        stride=pair(stride, rank, 1),
        padding=pair(padding, rank, 0) * 2,
        dilation=pair(dilation, rank, 1),
        groups=groups,
    )
    extra = pair(output_padding, rank, 0)
    y = builder.convolve_transposed(x, op, extra) if transposed else builder.convolve(x, op)
    return y if bias is None else builder.linear(y, bias=_along_channels(bias, y))


def _dense(
    builder: Builder, weigh: Callable[[Tensor], Convolution], x: View, weight: Tensor, bias: Any
) -> View:
    require(weight.dim() == 2, "it must multiply its input by one matrix")
    y = builder.dense(x, weigh(weight))
    return y if bias is None else builder.linear(y, bias=constant(bias, y))


def _matrix_product(builder: Builder, weigh: Any, x: View, matrix: Tensor) -> View:
    return _dense(builder, weigh, x, matrix.transpose(0, -1), None)


def _add_product(
    builder: Builder, weigh: Any, bias: Tensor, x: View, matrix: Tensor, beta: float, alpha: float
) -> View:
    return _dense(builder, weigh, x, alpha * matrix.T, beta * bias)


def _along_channels(vector: Tensor, x: View) -> np.ndarray:
    return vector.numpy().reshape(-1, *[1] * (x.index.ndim - 1))


def _batch_norm(
    builder: Builder, x: View, weight: Any, bias: Any, mean: Any, variance: Any, training: bool,
    momentum: float, eps: float, cudnn: bool,
) -> View:  # fmt: skip
    require(
        not training,
        "it normalizes with the statistics of its own input. Use a batch norm in eval mode, with "
        "track_running_stats=True",
    )
    weight, bias = (
        torch.ones(1) if weight is None else weight,
        torch.zeros(1) if bias is None else bias,
    )
    given = (_along_channels(vector, x) for vector in (mean, variance, weight, bias))
    x, columns = builder.columns(x, *given)
    mean, variance, weight, bias = table = np.array(np.broadcast_arrays(*columns))
    require((variance + eps > 0).all(), "a running variance is not positive")
    scale = weight / np.sqrt(variance + eps)
    vectors = torch.from_numpy(table[:, :, 0].astype(np.float32))

    def normalize(values: Tensor) -> Tensor:
        rows = max(len(values), len(scale))
        operand, numbers = values.expand(rows, -1), vectors.expand(-1, rows)
        return functional.batch_norm(operand.contiguous()[None], *numbers.contiguous(), eps=eps)[0]  # type: ignore[misc]

    return builder.step(x, Linear(on_arrays(normalize), column(scale), bias - mean * scale))


def _softmax(activation: Any, builder: Builder, x: View, dim: int, dtype: Any) -> View:
    return builder.softmax(x, activation, dim)


def _mean(builder: Builder, x: View, dim: Any = None, keepdim: bool = False) -> View:
    return builder.mean(x, dim or 0, keepdim)


def _sum(builder: Builder, x: View, dim: Any = None, keepdim: bool = False) -> View:
    y = _mean(builder, x, dim, keepdim)
    return builder.linear(y, scale=x.index.size / y.index.size)


def _largest(builder: Builder, x: View, dim: Any = None, keepdim: bool = False) -> View:
    return builder.mean(x, dim or 0, keepdim, largest=True)


def _window(x: View, kernel_size: Any, stride: Any, padding: Any) -> tuple[Any, Any, Any]:
    rank = x.index.ndim - 1
    strides = pair(stride or kernel_size, rank, 1)
    return pair(kernel_size, rank, 1), strides, pair(padding, rank, 0) * 2


def _max_pool(
    builder: Builder, x: View, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> View:
    window = _window(x, kernel, stride, padding)
    return builder.max_pool(x, *window, ceil, pair(dilation, x.index.ndim - 1, 1))


def _average_pool(
    builder: Builder, x: View, kernel: Any, stride: Any, padding: Any, ceil: bool,
    count_padding: bool, divisor: int | None = None,
) -> View:  # fmt: skip
    require(not (divisor and ceil), "it has both ceil_mode and a divisor. Turn one off")
    window = _window(x, kernel, stride, padding)
    y = builder.average_pool(x, *window, ceil, count_padding or bool(divisor))
    return builder.linear(y, math.prod(window[0]) / divisor) if divisor else y


def _adaptive(largest: bool, builder: Builder, x: View, output_size: Any) -> View:
    return builder.adaptive_pool(x, pair(output_size, x.index.ndim - 1, 1), largest)


def _interpolate(
    kind: str, builder: Builder, x: View, size: Any, align: bool, factors: Any
) -> View:
    """Torch gives each axis's weights, as what it makes of one lit pixel at a time."""
    op, rank, matrices = getattr(torch.ops.aten, kind), x.index.ndim - 1, [np.ones((1, 1))]
    for axis, length in enumerate(x.index.shape[1:]):
        shape = [length if other == axis else 1 for other in range(rank)]
        sizes = size and [size[axis] if other == axis else 1 for other in range(rank)]
        scales = factors and [factors[axis] if other == axis else 1.0 for other in range(rank)]
        lit = torch.eye(length, dtype=torch.float64).reshape(1, length, *shape)
        matrices.append(op(lit, sizes, align, scales).reshape(length, -1).T.numpy())
    return builder.resample(x, *matrices[-2:])


def _pad(builder: Builder, x: View, pad: Any, value: float) -> View:
    last_first = np.reshape(pad, (-1, 2)).tolist()
    margins = [[0, 0]] * (x.index.ndim + 1 - len(last_first)) + last_first[::-1]
    return builder.pad(x, margins, float(value))


_INTERPOLATIONS = (
    "upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)  # fmt: skip
_PRODUCTS: dict[str, Callable[..., View]] = {
    "convolution": _convolve,
    "linear": _dense,
    "matmul": _matrix_product,
    "mm": _matrix_product,
    "addmm": _add_product,
}
HANDLERS: dict[str, Callable[..., View]] = {
    **_PRODUCTS,
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool2d_with_indices"), _max_pool),
    **dict.fromkeys(("avg_pool1d", "avg_pool2d"), _average_pool),
    **{f"adaptive_max_pool{rank}d": partial(_adaptive, True) for rank in (1, 2)},
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive, False) for rank in (1, 2)},
    **{name: partial(_softmax, name) for name in ("softmax", "log_softmax")},
    "batch_norm": _batch_norm,
    "mean": _mean,
    "sum": _sum,
    "amax": _largest,
    "max": _largest,
    **{kind: partial(_interpolate, kind) for kind in _INTERPOLATIONS},
    "constant_pad_nd": _pad,
}
