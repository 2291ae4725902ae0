"""Convolution and dense layers that quantize their input and their weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.nn.gradient_quantizer import DoReFaGradient
from bitmill.nn.input_quantizers import InputQuantizer
from bitmill.nn.int8 import Int8Input
from bitmill.nn.lsq import LsqInput, LsqWeights
from bitmill.nn.rescaling import Rescaling
from bitmill.nn.weight_quantizers import WeightQuantizer
from bitmill.support.arguments import checked


class Product(nn.Module):
    """A convolution or a dense layer that can multiply quantized operands.

    In eval mode it sums integers, which float32 does exactly below 2^24, and scales afterwards.
    Its result then does not depend on the order of the sum.
    """

    weight: Tensor
    bias: Any
    rounding: Int8Input | None
    """Rounds an input that has no quantizer to the 8 bits at which it is deployed."""

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Do the float layer's own operation."""
        if isinstance(self, nn.Conv1d | nn.Conv2d):
            return self._conv_forward(x, weight, bias)
        return functional.linear(x, weight, bias)

    def _rounding_for(self, x: Tensor) -> Int8Input | None:
        """Return `rounding`, once it has seen data. Until then, conversion calibrates the input."""
        if self.rounding and self.rounding.due:
            self.rounding.start(x, 1 - self.weight.dim())
        return self.rounding if self.rounding and self.rounding.started else None

    def _multiply_quantized(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inputs: InputQuantizer | None,
        weights: WeightQuantizer | None,
    ) -> Tensor:
        if self.training or not (inputs and weights):
            return self._differentiable(x, weight, bias, inputs, weights)
        integers, scale = weights.integers(weight)
        with torch.no_grad():
            y = self.multiply(inputs.integers(inputs.clipped(x)), integers, None)
            y *= self._by_filter(scale * inputs.unit)
            if bias is not None:
                y += self._by_filter(bias)
        if torch.is_grad_enabled():
            # Saliency maps and fine-tuning with frozen statistics need gradients in eval mode.
            surrogate = self._differentiable(x, weight, bias, inputs, weights)
            y = y + (surrogate - surrogate.detach())
        return y

    def _differentiable(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inputs: InputQuantizer | None,
        weights: WeightQuantizer | None,
    ) -> Tensor:
        return self.multiply(
            inputs(x) if inputs else x, weights(weight) if weights else weight, bias
        )

    def _by_filter(self, vector: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (self.weight.dim() - 2))


class QuantLayer(Product):
    """What the quantized layers share. An operand with no quantizer stays real."""

    rescaling: Rescaling | None
    """Set by `quantize`, to keep what the float layer had learned."""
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
        self.rounding, self.rescaling = None, None
        if weight_quantizer:
            weight_quantizer.bind(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        inputs, weights, scales = self.input_quantizer, self.weight_quantizer, self.rescaling
        if isinstance(inputs, LsqInput) and inputs.due:
            inputs.start(x)
        if isinstance(weights, LsqWeights) and weights.due:
            weights.start(self.weight)
        if scales and scales.due:
            scales.start(
                x,
                self.weight,
                inputs,
                weights,
                lambda x: self.multiply(x, self.weight, None),
                lambda x: self.product(x, self.weight * scales.weight_gain, None),
            )
        if self.relaxed:
            if inputs:
                scale = scales.input_scale if scales else None
                x = inputs.relaxed(x) if scale is None else inputs.relaxed(x / scale) * scale
            return self.multiply(x, self.weight, self.bias)
        if not scales:
            return self.product(x, self.weight, self.bias)
        y = self.product(x / scales.input_scale, self.weight * scales.weight_gain, None)
        shift = scales.output_shift + (0 if self.bias is None else self._by_filter(self.bias))
        return y * scales.output_gain.to(y.dtype) + shift.to(y.dtype)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Quantize the operands, and do the layer's operation on them."""
        inputs = self.input_quantizer or self._rounding_for(x)
        return self._multiply_quantized(x, weight, bias, inputs, self.weight_quantizer)

    def _differentiable(self, *operands: Any) -> Tensor:
        y = super()._differentiable(*operands)
        return self.gradient_quantizer(y) if self.gradient_quantizer else y


class QuantConv1d(QuantLayer, nn.Conv1d):
    """`torch.nn.Conv1d` with the three quantizers of `QuantConv2d`."""


class QuantConv2d(QuantLayer, nn.Conv2d):
    """`torch.nn.Conv2d` with `input_quantizer`, `weight_quantizer` and `gradient_quantizer`.

    Padding is added after the input quantizer, so it is the value 0.
    """


class QuantLinear(QuantLayer, nn.Linear):
    """`torch.nn.Linear` with `input_quantizer`, `weight_quantizer` and `gradient_quantizer`."""
