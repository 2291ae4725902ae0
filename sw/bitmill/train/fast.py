"""Quicker forms of the layers between convolutions, for training on a CPU.

In bfloat16 with channels last, torch spends as long on these as on the convolutions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitmill.nn import BiRealInput, DoReFaInput, LsqInput, SignInput
from bitmill.train import kernels
from bitmill.train.kernels import Value

# The kernels run on one thread, and are about as fast as torch's on three.
_MOST_THREADS = 2
# Adding and subtracting this rounds a float32 to an integer, with ties to even.
_ROUNDER = 1.5 * 2**23


@contextmanager
def fast_paths(network: nn.Module) -> Iterator[None]:
    """Within the block, layers use the kernels for each tensor that suits them."""
    modules = [module for module in network.modules() if type(module) in _FORWARDS]
    modules = modules if torch.get_num_threads() <= _MOST_THREADS else []
    for module in modules:
        module.forward = partial(_forward, module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _forward(module: Any, x: Tensor) -> Tensor:
    fast = _FORWARDS[type(module)] if kernels.suits(x) else type(module).forward
    return fast(module, x)


def _batch_norm(norm: Any, x: Tensor) -> Tensor:
    count = x.numel() // x.shape[1]
    usual = norm.training and norm.affine and norm.track_running_stats and norm.momentum
    if not usual or count == 1:
        return nn.BatchNorm2d.forward(norm, x)
    with torch.no_grad():
        # Measured from one of the values, so that a large mean does not swamp the variance.
        origin = x[0, :, 0, 0].float()
        _, total, squares = kernels.run(_moments, [x], [origin])
        offset = total / count
        mean, variance = origin + offset, (squares / count - offset * offset).clamp_min_(0)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
    return _BatchNorm.apply(x, norm.weight, norm.bias, mean, (variance + norm.eps).rsqrt_())


def _moments(x: Value, origin: Value) -> tuple[None, Value, Value]:
    x = x - origin
    return None, x, x * x


class _BatchNorm(torch.autograd.Function):
    """`mean` and `inverse`, which is 1/σ, are the batch's; the gradient to x accounts for both."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse: Tensor
    ) -> Tensor:
        gain = weight * inverse
        context.save_for_backward(x, mean, inverse, gain)
        return kernels.run(_line, [x], [gain, bias - mean * gain])[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse, gain = context.saved_tensors
        _, to_bias, correlation = kernels.run(_correlate, [x, incoming], [mean])
        to_weight = correlation * inverse
        share = gain * (-x.shape[1] / x.numel())
        slope = share * to_weight * inverse
        constants = [gain, slope, share * to_bias - slope * mean]
        return kernels.run(_plane, [x, incoming], constants)[0], to_weight, to_bias, None, None


def _line(x: Value, gain: Value, bias: Value) -> tuple[Value]:
    return (x * gain + bias,)


def _correlate(x: Value, g: Value, mean: Value) -> tuple[None, Value, Value]:
    return None, g, g * (x - mean)


def _plane(x: Value, g: Value, gain: Value, slope: Value, bias: Value) -> tuple[Value]:
    return (g * gain + (x * slope + bias),)


class _PReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(x, slopes)
        return kernels.run(_bend, [x], [slopes])[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, Tensor]:
        x, slopes = context.saved_tensors
        to_x, to_slopes = kernels.run(_bend_gradient, [x, incoming], [slopes])
        return to_x, to_slopes.sum_to_size(slopes.shape)


def _bend(x: Value, slope: Value) -> tuple[Value]:
    return (x.choose(">", 0, x, x * slope),)


def _bend_gradient(x: Value, g: Value, slope: Value) -> tuple[Value, Value]:
    return x.choose(">", 0, g, g * slope), x.choose(">", 0, 0, g * x)


class _ReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return kernels.run(_positive, [x])[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> Tensor:
        return kernels.run(_positive_gradient, [*context.saved_tensors, incoming])[0]


def _positive(x: Value) -> tuple[Value]:
    return (x.choose("<", 0, 0, x),)


def _positive_gradient(x: Value, g: Value) -> tuple[Value]:
    return (x.choose(">", 0, g, 0),)


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, quantizer: Any) -> Tensor:
        context.save_for_backward(x)
        context.quantizer = quantizer
        if isinstance(quantizer, SignInput):
            return kernels.run(_sign, [x])[0]
        return kernels.run(_levels, [x], torch.tensor([quantizer.top, quantizer.unit]).unbind())[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        if isinstance(context.quantizer, BiRealInput):
            return kernels.run(_triangle, [x, incoming])[0], None
        window = torch.tensor(context.quantizer.window).unbind()
        return kernels.run(_window, [x, incoming], window)[0], None


def _sign(x: Value) -> tuple[Value]:
    return (x.choose(">=", 0, 1, -1),)


def _levels(x: Value, top: Value, unit: Value) -> tuple[Value]:
    return (_nearest(x * top, 0, top) * unit,)


def _window(x: Value, g: Value, low: Value, high: Value) -> tuple[Value]:
    return (x.choose(">", low, x.choose("<", high, g, 0), 0),)


def _triangle(x: Value, g: Value) -> tuple[Value]:
    return (abs(x).choose("<", 1, (abs(x) * -2 + 2) * g, 0),)


def _learned_step(quantizer: LsqInput, x: Tensor) -> Tensor:
    if quantizer.due:
        quantizer.start(x)
    return _LearnedStep.apply(x, quantizer.unit, quantizer.encoding.low, quantizer.encoding.high)


class _LearnedStep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, step: Tensor, low: int, high: int) -> Tensor:
        limits = torch.tensor([low, high]).unbind()
        context.save_for_backward(x, 1 / step, *limits)
        return kernels.run(_steps, [x], [step, 1 / step, *limits])[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, *constants = context.saved_tensors
        to_x, to_step = kernels.run(_steps_gradient, [x, incoming], constants)
        return to_x, to_step.sum(), None, None


def _nearest(x: Value, low: Value | float, high: Value | float) -> Value:
    return x.choose("<", low, low, x.choose(">", high, high, x)) + _ROUNDER - _ROUNDER


def _steps(x: Value, step: Value, inverse: Value, low: Value, high: Value) -> tuple[Value]:
    return (_nearest(x * inverse, low, high) * step,)


def _steps_gradient(
    x: Value, g: Value, inverse: Value, low: Value, high: Value
) -> tuple[Value, Value]:
    x = x * inverse
    return *_window(x, g, low, high), g * (_nearest(x, low, high) - _window(x, x, low, high)[0])


_FORWARDS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    nn.BatchNorm2d: _batch_norm,
    nn.PReLU: lambda prelu, x: _PReLU.apply(x, prelu.weight),
    nn.ReLU: lambda relu, x: x.relu_() if relu.inplace else _ReLU.apply(x),
    LsqInput: _learned_step,
    **dict.fromkeys(
        (SignInput, BiRealInput, DoReFaInput), lambda quantizer, x: _Quantize.apply(x, quantizer)
    ),
}
