"""What each kind of torch module adds to the graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.fold import Builder, View
from bitmill.fold.graph import Convolution, SampleTernary
from bitmill.fold.steps import Linear, Quantizer, column
from bitmill.nn import DoReFaGradient, InputQuantizer, QuantLayer, TernaryInput
from bitmill.record import require
from bitmill.tracing import calls
from bitmill.tracing.calls import on_arrays, pair

Handler = Callable[[Builder, Any, View], View]


def handler(module: nn.Module) -> Handler | None:
    """How to describe a module, unless it is unknown or a subclass has replaced its forward."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return _HANDLERS.get(owner)


def describe(builder: Builder, module: nn.Module, *operands: Any) -> View:
    found = handler(module)
    require(
        found is not None and len(operands) == 1,
        f"bitmill has no integer form of {type(module).__name__}. {calls.SUPPORTED}",
    )
    assert found is not None
    return found(builder, module, *operands)


def _quantizer(builder: Builder, module: InputQuantizer, x: View) -> View:
    if isinstance(module, TernaryInput) and module.per_sample:
        return builder.step(x, SampleTernary(module.ratio))
    step = Quantizer(on_arrays(module.integers), module.encoding, column(module.unit), column(0))
    return builder.step(x, step)


def _product(builder: Builder, module: Any, x: View) -> View:
    op, name = Convolution(module.weight.detach().numpy()), builder.name
    if isinstance(module, QuantLayer):
        require(not module.relaxed, "its quantizers are switched off. Set `relaxed` to False")
        if module.input_quantizer is not None:
            builder.name = f"{name}.input_quantizer"
            x = _quantizer(builder, module.input_quantizer, x)
            builder.name = name
        if (quantizer := module.weight_quantizer) is not None:
            require(np.isfinite(op.weights).all(), "a weight is NaN or infinite")
            integers, scale = quantizer.integers(module.weight)
            op = Convolution(integers.numpy(), quantizer.encoding, column(scale.numpy()))
    if isinstance(module, nn.Linear):
        y = builder.dense(x, op)
        bias: Tensor | None = module.bias
    else:
        require(module.padding_mode == "zeros", "it does not pad with zeros. Use 'zeros'")
        y = builder.convolve(x, _geometry(op, module))
        bias = None if module.bias is None else _along_channels(module.bias, y)
    return y if bias is None else builder.linear(y, bias=bias.detach().numpy())


def _geometry(op: Convolution, module: Any) -> Convolution:
    rank = op.weights.ndim - 2
    weights = op.weights if rank == 2 else op.weights[:, :, None]
    dilation = pair(module.dilation, rank, 1)
    if isinstance(module.padding, str):
        total = (np.array(weights.shape[2:]) - 1) * dilation * (module.padding == "same")
        padding: Any = (*(total // 2).tolist(), *(total - total // 2).tolist())
    else:
        padding = pair(module.padding, rank, 0) * 2
    return replace(
        op,
        weights=weights,
        stride=pair(module.stride, rank, 1),
        padding=padding,
        dilation=dilation,
        groups=module.groups,
    )


def _along_channels(vector: Tensor, x: View) -> Tensor:
    return vector.detach().view(-1, *[1] * (x.index.ndim - 1))


def _batch_norm(builder: Builder, module: Any, x: View) -> View:
    require(
        module.running_mean is not None,
        "it keeps no running statistics. Build it with track_running_stats=True",
    )
    given = (
        module.running_mean,
        module.running_var,
        torch.ones(1) if module.weight is None else module.weight,
        torch.zeros(1) if module.bias is None else module.bias,
    )
    x, columns = builder.columns(x, *(_along_channels(vector, x).numpy() for vector in given))
    mean, variance, weight, bias = columns
    require((variance + module.eps > 0).all(), "a running variance is not positive")
    scale = weight / np.sqrt(variance + module.eps)

    def normalize(values: Tensor) -> Tensor:
        vectors: Any = (
            torch.from_numpy(c).float().ravel().expand(len(values)).contiguous() for c in columns
        )
        return functional.batch_norm(values[None], *vectors, eps=module.eps)[0]  # type: ignore[misc]

    return builder.step(x, Linear(on_arrays(normalize), scale, bias - mean * scale))


def _like(function: str, *attributes: str) -> Handler:
    """A module that calls a function with its own attributes."""

    def describe(builder: Builder, module: nn.Module, x: View) -> View:
        return calls.HANDLERS[function](builder, x, *(getattr(module, a) for a in attributes))

    return describe


def _rearranging(builder: Builder, module: nn.Module, x: View) -> View:
    return calls.rearrange(module, x)


_MAX_POOL = "kernel_size", "stride", "padding", "dilation", "ceil_mode"
_AVERAGE_POOL = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"
_UNCHANGED = nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout, DoReFaGradient

_HANDLERS: dict[type, Handler] = {
    **dict.fromkeys((QuantLayer, nn.Conv1d, nn.Conv2d, nn.Linear), _product),
    **dict.fromkeys((nn.modules.batchnorm._BatchNorm, nn.SyncBatchNorm), _batch_norm),
    **dict.fromkeys(_UNCHANGED, lambda builder, module, x: x),
    **dict.fromkeys((nn.Flatten, nn.Unflatten), _rearranging),
    InputQuantizer: _quantizer,
    nn.ReLU: _like("relu"),
    nn.Hardtanh: _like("hardtanh", "min_val", "max_val"),
    nn.LeakyReLU: _like("leaky_relu", "negative_slope"),
    nn.PReLU: _like("prelu", "weight"),
    nn.Sigmoid: _like("sigmoid"),
    nn.Tanh: _like("tanh"),
    nn.Hardsigmoid: _like("hardsigmoid"),
    nn.Hardswish: _like("hardswish"),
    nn.SiLU: _like("silu"),
    nn.GELU: _like("gelu", "approximate"),
    nn.ELU: _like("elu", "alpha"),
    nn.Softmax: _like("softmax", "dim"),
    nn.LogSoftmax: _like("log_softmax", "dim"),
    nn.MaxPool1d: _like("max_pool1d", *_MAX_POOL),
    nn.MaxPool2d: _like("max_pool2d", *_MAX_POOL),
    nn.AvgPool1d: _like("avg_pool1d", *_AVERAGE_POOL),
    nn.AvgPool2d: _like("avg_pool2d", *_AVERAGE_POOL, "divisor_override"),
    nn.AdaptiveAvgPool1d: _like("adaptive_avg_pool1d", "output_size"),
    nn.AdaptiveAvgPool2d: _like("adaptive_avg_pool2d", "output_size"),
    nn.AdaptiveMaxPool1d: _like("adaptive_max_pool1d", "output_size"),
    nn.AdaptiveMaxPool2d: _like("adaptive_max_pool2d", "output_size"),
    nn.modules.padding._ConstantPadNd: lambda builder, module, x: calls.HANDLERS["pad"](
        builder, x, module.padding, value=module.value
    ),
}
