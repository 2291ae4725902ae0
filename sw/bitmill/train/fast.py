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
from bitmill.train import formulas, kernels

# The kernels run on one thread, and are about as fast as torch's on three.
_MOST_THREADS = 2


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
        _, total, squares = kernels.run(formulas.moments, [x], [origin])
        offset = total / count
        mean, variance = origin + offset, (squares / count - offset * offset).clamp_min_(0)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
    return _BatchNorm.apply(x, norm.weight, norm.bias, mean, (variance + norm.eps).rsqrt_())


class _BatchNorm(torch.autograd.Function):
    """Batch norm by the batch's `mean` and `inverse`, 1/σ. The gradient accounts for both."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse: Tensor
    ) -> Tensor:
        gain = weight * inverse
        context.save_for_backward(x, mean, inverse, gain)
        return kernels.run(formulas.line, [x], [gain, bias - mean * gain])[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse, gain = context.saved_tensors
        _, to_bias, correlation = kernels.run(formulas.correlation, [x, incoming], [mean])
        to_weight = correlation * inverse
        share = gain * (-x.shape[1] / x.numel())
        slope = share * to_weight * inverse
        constants = [gain, slope, share * to_bias - slope * mean]
        return (
            kernels.run(formulas.plane, [x, incoming], constants)[0],
            to_weight,
            to_bias,
            None,
            None,
        )


class _PReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(x, slopes)
        return kernels.run(formulas.prelu, [x], [slopes])[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, Tensor]:
        x, slopes = context.saved_tensors
        to_x, to_slopes = kernels.run(formulas.prelu_gradient, [x, incoming], [slopes])
        return to_x, to_slopes.sum_to_size(slopes.shape)


class _ReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return kernels.run(formulas.relu, [x])[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> Tensor:
        return kernels.run(formulas.relu_gradient, [*context.saved_tensors, incoming])[0]


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, quantizer: Any) -> Tensor:
        context.save_for_backward(x)
        context.quantizer = quantizer
        if isinstance(quantizer, SignInput):
            return kernels.run(formulas.sign, [x])[0]
        return kernels.run(
            formulas.dorefa, [x], torch.tensor([quantizer.top, quantizer.unit]).unbind()
        )[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        if isinstance(context.quantizer, BiRealInput):
            return kernels.run(formulas.bireal_gradient, [x, incoming])[0], None
        window = torch.tensor(context.quantizer.window).unbind()
        return kernels.run(formulas.window, [x, incoming], window)[0], None


def _learned_step(quantizer: LsqInput, x: Tensor) -> Tensor:
    if quantizer.due:
        quantizer.start(x)
    return _LearnedStep.apply(x, quantizer.unit, quantizer.encoding.low, quantizer.encoding.high)


class _LearnedStep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, step: Tensor, low: int, high: int) -> Tensor:
        limits = torch.tensor([low, high]).unbind()
        context.save_for_backward(x, 1 / step, *limits)
        return kernels.run(formulas.learned_step, [x], [step, 1 / step, *limits])[0]

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, *constants = context.saved_tensors
        to_x, to_step = kernels.run(formulas.learned_step_gradient, [x, incoming], constants)
        return to_x, to_step.sum(), None, None


_FORWARDS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    nn.BatchNorm2d: _batch_norm,
    nn.PReLU: lambda prelu, x: _PReLU.apply(x, prelu.weight),
    nn.ReLU: lambda relu, x: x.relu_() if relu.inplace else _ReLU.apply(x),
    LsqInput: _learned_step,
    **dict.fromkeys(
        (SignInput, BiRealInput, DoReFaInput), lambda quantizer, x: _Quantize.apply(x, quantizer)
    ),
}
