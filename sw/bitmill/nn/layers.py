"""Convolution and dense layers that quantize their input and their weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.arguments import checked
from bitmill.nn.gradients import DoReFaGradient
from bitmill.nn.inputs import InputQuantizer
from bitmill.nn.weights import WeightQuantizer


class QuantLayer(nn.Module):
    """What the quantized layers share. An operand with no quantizer stays real.

    In eval mode, a layer with both quantizers sums integers, which float32 does exactly below
    2^24, and scales afterwards. Its result then does not depend on the order of the sum.
    """

    weight: Tensor
    bias: Any
    relaxed = False
    """While set, weights stay real and the input is only clipped: Bi-Real Net's first stage."""

    @checked
    def __init__(
        self,
        *arguments: Any,
        input_quantizer: InputQuantizer | None = None,
        weight_quantizer: WeightQuantizer | None = None,
        gradient_quantizer: DoReFaGradient | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.input_quantizer = input_quantizer
        self.weight_quantizer = weight_quantizer
        self.gradient_quantizer = gradient_quantizer

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The float layer's own operation."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        inputs, weights = self.input_quantizer, self.weight_quantizer
        if self.relaxed:
            return self.multiply(inputs.relaxed(x) if inputs else x, self.weight, self.bias)
        if self.training or not (inputs and weights):
            return self._differentiable(x)
        integers, scale = weights.integers(self.weight)
        per_filter = (-1,) + (1,) * (self.weight.dim() - 2)
        with torch.no_grad():
            y = self.multiply(inputs.integers(x), integers, None)
            y *= (scale * inputs.unit).view(per_filter)
            if self.bias is not None:
                y += self.bias.view(per_filter)
        if torch.is_grad_enabled():
            # Saliency maps and fine-tuning with frozen statistics need gradients in eval mode.
            surrogate = self._differentiable(x)
            y = y + (surrogate - surrogate.detach())
        return y

    def _differentiable(self, x: Tensor) -> Tensor:
        x = self.input_quantizer(x) if self.input_quantizer else x
        weight = self.weight_quantizer(self.weight) if self.weight_quantizer else self.weight
        y = self.multiply(x, weight, self.bias)
        return self.gradient_quantizer(y) if self.gradient_quantizer else y


class QuantConv1d(QuantLayer, nn.Conv1d):
    """`torch.nn.Conv1d` with the three quantizers of `QuantConv2d`."""

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, weight, bias)


class QuantConv2d(QuantLayer, nn.Conv2d):
    """`torch.nn.Conv2d` with `input_quantizer`, `weight_quantizer` and `gradient_quantizer`.

    Padding is added after the input quantizer, so it is the value 0.
    """

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, weight, bias)


class QuantLinear(QuantLayer, nn.Linear):
    """`torch.nn.Linear` with `input_quantizer`, `weight_quantizer` and `gradient_quantizer`."""

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)
