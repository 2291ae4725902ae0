"""What each torch function and tensor method adds to the graph. Handlers take torch's arguments."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitmill.fold import Builder, View
from bitmill.fold.steps import Clip, Curve, Floats, Rectifier
from bitmill.model.ops import Pair
from bitmill.record import require

SUPPORTED = (
    "Use convolutions, dense layers, batch norm, activations, pools, adds and reshapes, or move "
    "this step out of the network"
)
_REARRANGING = {
    "view", "reshape", "flatten", "unflatten", "permute", "transpose", "squeeze", "unsqueeze",
    "movedim", "getitem",
}  # fmt: skip
_UNCHANGED = {"contiguous", "clone", "detach", "float"}


def describe(builder: Builder, name: str, target: Any, arguments: Any, keywords: Any) -> View:
    """Describe a call in which the tensors that depend on the input have become views."""
    name = name.rstrip("_")
    keywords = {key: value for key, value in keywords.items() if key != "inplace"}
    if "input" in keywords:
        arguments = (keywords.pop("input"), *arguments)
    if name in _UNCHANGED:
        return arguments[0]
    if name in _REARRANGING and isinstance(arguments[0], View):
        function = getattr(Tensor, target.rstrip("_")) if isinstance(target, str) else target
        function = Tensor.reshape if name == "view" else function
        return rearrange(lambda x: function(x, *arguments[1:], **keywords), arguments[0])
    require(
        name not in ("cat", "concat", "stack"),
        "bitmill cannot join tensors. If they are outputs, return them as a tuple; otherwise give "
        "each its own convolution and add the results",
    )
    require(name in HANDLERS, f"bitmill has no integer form of {name}. {SUPPORTED}")
    try:
        inspect.signature(HANDLERS[name]).bind(builder, *arguments, **keywords)
    except TypeError as error:
        raise ValueError(f"this form of {name} is not supported: {error}") from error
    return HANDLERS[name](builder, *arguments, **keywords)


def rearrange(function: Callable[[Tensor], Tensor], x: View) -> View:
    """Follow a reshape or a transpose by applying it to two samples' element numbers."""
    size = x.index.size
    moved = function(torch.from_numpy(np.stack([x.index, x.index + size]))).numpy()
    require(
        moved.ndim and len(moved) == 2 and np.array_equal(moved[1], moved[0] + size),
        "it moves the batch axis. Keep that first, as in x.view(x.size(0), -1)",
    )
    require(
        np.array_equal(np.sort(moved[0], axis=None), np.arange(size)),
        "it takes part of a tensor. Use a strided pool or a convolution",
    )
    return x.arranged(moved[0])


def on_arrays(function: Callable[[Tensor], Tensor]) -> Callable[[Floats], Floats]:
    """Let the fold evaluate torch's own arithmetic."""
    return lambda x: function(torch.from_numpy(np.ascontiguousarray(x))).detach().numpy()


def pair(value: int | Sequence[Any], rank: int, unused: int) -> Pair:
    """A size along y and x. A 1-D op works on one row, so its size along y is `unused`."""
    sizes = [value] if isinstance(value, int) else list(value)
    return (unused, sizes[0]) if rank == 1 else (sizes[0], sizes[-1])


def _constant(value: Any, x: View) -> np.ndarray:
    """A number or a tensor, as an array that broadcasts against one sample."""
    require(
        not isinstance(value, View), f"it combines two tensors, other than by adding. {SUPPORTED}"
    )
    array = torch.as_tensor(value).detach().float().numpy()
    if array.ndim > x.index.ndim:
        require(len(array) == 1, "its constant has a batch axis")
        array = array[0]
    require(
        np.broadcast_shapes(array.shape, x.index.shape) == x.index.shape,
        "its constant is larger than the tensor",
    )
    return array


def _add(builder: Builder, x: Any, other: Any, *, alpha: float = 1) -> View:
    if not isinstance(other, View):
        return builder.linear(x, bias=alpha * _constant(other, x))
    other = other if alpha == 1 else builder.linear(other, scale=alpha)
    return builder.add(x, other) if isinstance(x, View) else _add(builder, other, x)


def _multiply(builder: Builder, x: Any, other: Any) -> View:
    x, other = (x, other) if isinstance(x, View) else (other, x)
    return builder.linear(x, scale=_constant(other, x))


def _divide(builder: Builder, x: Any, other: Any) -> View:
    require(isinstance(x, View), f"it divides by a tensor. {SUPPORTED}")
    divisor = _constant(other, x)
    require(divisor.all(), "it divides by zero")
    return builder.linear(x, scale=1 / divisor.astype(np.float64))


def _clamp(builder: Builder, x: View, min: Any = None, max: Any = None) -> View:
    low, high = (-np.inf if min is None else min), (np.inf if max is None else max)
    require(_constant(low, x).size == _constant(high, x).size == 1, "its bounds must be numbers")
    return builder.step(x, Clip.of(float(low), float(high)))


def _prelu(builder: Builder, x: View, weight: Any) -> View:
    slopes = _constant(torch.as_tensor(weight).view(-1, *[1] * (x.index.ndim - 1)), x)
    x, (slope,) = builder.columns(x, slopes)
    return builder.step(x, Rectifier.of(slope))


def _curve(function: Callable[..., Tensor], minimum_at: float | None = None) -> Callable[..., View]:
    return lambda builder, x: builder.step(x, Curve(on_arrays(function), minimum_at))


def _gelu(builder: Builder, x: View, approximate: Any = "none") -> View:
    minimum_at = -0.751792 if approximate == "none" else -0.752461
    return _curve(partial(functional.gelu, approximate=approximate), minimum_at)(builder, x)


def _elu(builder: Builder, x: View, alpha: float = 1) -> View:
    require(alpha >= 0, "its alpha is negative")
    return _curve(partial(functional.elu, alpha=alpha))(builder, x)


def _softmax(
    activation: Any,
    builder: Builder,
    x: View,
    dim: Any = None,
    _stacklevel: Any = 3,
    dtype: Any = None,
) -> View:
    require(
        x.activation == "none"
        and (dim in (-1, x.index.ndim) or (dim is None and x.index.ndim == 1)),
        "a softmax must be a network's last step, and along the last axis",
    )
    return replace(x, activation=activation)


def _window(x: View, kernel_size: Any, stride: Any, padding: Any) -> tuple[Any, Any, Any]:
    rank = x.index.ndim - 1
    strides = pair(stride or kernel_size, rank, 1)
    return pair(kernel_size, rank, 1), strides, pair(padding, rank, 0) * 2


def _max_pool(
    builder: Builder, x: View, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> View:  # fmt: skip
    require(pair(dilation, 2, 1) == (1, 1), "a max pool cannot be dilated. Set its dilation to 1")
    return builder.max_pool(x, *_window(x, kernel_size, stride, padding), ceil_mode)


def _average_pool(
    builder: Builder, x: View, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> View:  # fmt: skip
    kernel, strides, margins = _window(x, kernel_size, stride, padding)
    require(
        count_include_pad or divisor_override or not any(margins),
        "its divisor varies at the edges. Set count_include_pad=True",
    )
    y = builder.average_pool(x, kernel, strides, margins, ceil_mode)
    return builder.linear(y, math.prod(kernel) / divisor_override) if divisor_override else y


def _adaptive(
    pool: Callable[..., View],
    builder: Builder,
    x: View,
    output_size: Any,
    return_indices: bool = False,
) -> View:
    sizes = x.index.shape[1:]
    counts = [output_size] * len(sizes) if isinstance(output_size, int) else output_size
    kernel, stride = [], []
    for size, wanted in zip(sizes, counts, strict=True):
        count = wanted or size
        starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
        kernel.append(int(ends[0]))
        stride.append(int(starts[1]) if count > 1 else size)
        require(
            stride[-1]
            and (starts == np.arange(count) * stride[-1]).all()
            and (ends - starts == ends[0]).all(),
            f"its windows differ in size, because {count} does not divide {size}. Change the "
            "input's size, or use a pool with a fixed window",
        )
    return x if set(kernel) == {1} else pool(builder, x, kernel, stride)


def _pad(builder: Builder, x: View, pad: Any, mode: str = "constant", value: Any = None) -> View:
    last_first = np.reshape(pad, (-1, 2)).tolist()
    margins = [[0, 0]] * (x.index.ndim + 1 - len(last_first)) + last_first[::-1]
    return builder.pad(x, margins, zeros=mode == "constant" and not value)


def _dropout(builder: Builder, x: View, p: float = 0.5, training: bool = True) -> View:
    require(not (training and p), "it drops values in eval mode too. Pass training=self.training")
    return x


HANDLERS: dict[str, Callable[..., View]] = {
    **dict.fromkeys(("add", "iadd"), _add),
    **dict.fromkeys(("sub", "isub"), lambda builder, x, other: _add(builder, x, other, alpha=-1)),
    **dict.fromkeys(("mul", "imul"), _multiply),
    **dict.fromkeys(("div", "truediv", "itruediv"), _divide),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d"), _dropout),
    **dict.fromkeys(("max_pool1d", "max_pool2d"), _max_pool),
    **dict.fromkeys(("avg_pool1d", "avg_pool2d"), _average_pool),
    **{f"adaptive_max_pool{rank}d": partial(_adaptive, _max_pool) for rank in (1, 2)},
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive, _average_pool) for rank in (1, 2)},
    **{name: partial(_softmax, name) for name in ("softmax", "log_softmax")},
    "neg": lambda builder, x: builder.linear(x, scale=-1),
    "abs": lambda builder, x: _prelu(builder, x, -1.0),
    "relu": lambda builder, x: _clamp(builder, x, 0),
    "relu6": lambda builder, x: _clamp(builder, x, 0, 6),
    "hardtanh": lambda builder, x, min_val=-1, max_val=1: _clamp(builder, x, min_val, max_val),
    "leaky_relu": lambda builder, x, negative_slope=0.01: _prelu(builder, x, negative_slope),
    "prelu": _prelu,
    "sigmoid": _curve(torch.sigmoid),
    "tanh": _curve(torch.tanh),
    "hardsigmoid": _curve(functional.hardsigmoid),
    "hardswish": _curve(functional.hardswish, minimum_at=-1.5),
    "silu": _curve(functional.silu, minimum_at=-1.278465),
    "gelu": _gelu,
    "elu": _elu,
    "mean": lambda builder, x, dim, keepdim=False: builder.mean(x, dim, keepdim),
    "pad": _pad,
}
