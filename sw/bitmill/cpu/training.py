"""Training DoReFa-Net with its forward product and both backward products on bit kernels."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.cpu.products import partial_sums
from bitmill.errors import BitmillError
from bitmill.model import Encoding, odd, unsigned
from bitmill.nn import DoReFaInput, DoReFaWeights, QuantLayer
from bitmill.support.arguments import checked

_DIGITS = 3
"""Bytes that hold a float32's significand."""
_FEW_POSITIONS = 16


@contextmanager
@checked
def bit_kernels(network: nn.Module) -> Iterator[list[str]]:
    """Within the block, the network's DoReFa layers train on bit kernels. Gives their names.

    A layer takes part if its inputs, weights and gradients all have DoReFa's quantizers, with at
    most 8 bits. Its results are the float path's, within rounding. Eval mode is left as it is.
    """
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, QuantLayer)
        and not isinstance(layer, nn.Conv1d)
        and isinstance(layer.input_quantizer, DoReFaInput)
        and isinstance(layer.weight_quantizer, DoReFaWeights)
        and layer.gradient_quantizer
        and layer.gradient_quantizer.bits <= 8
    }
    if not layers:
        raise BitmillError(
            "no layer can train on bit kernels: its inputs, weights and gradients all need "
            "DoReFa's quantizers, of at most 8 bits. Build it with bits=(1, 2, 6)."
        )
    for layer in layers.values():
        vars(layer)["product"] = partial(_layer_product, layer)
    try:
        yield list(layers)
    finally:
        for layer in layers.values():
            vars(layer).pop("product", None)


def _layer_product(layer: Any, x: Tensor, latent: Tensor, bias: Tensor | None) -> Tensor:
    if not layer.training:
        return type(layer).product(layer, x, latent, bias)
    if x.device.type != "cpu":
        raise BitmillError(f"bit kernels run on the CPU, and the input is on {x.device}.")
    x = layer.input_quantizer(x.to(layer.weight.dtype))
    weight = layer.weight_quantizer(latent)
    if isinstance(layer, nn.Linear):
        columns = x.reshape(len(x), -1, 1, x.shape[-1]).movedim(3, 1)
        y = _Convolution.apply(columns, weight[..., None, None], bias, layer, latent)
        return y.movedim(1, 3).reshape(*x.shape[:-1], -1)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = functional.pad(x, layer._reversed_padding_repeated_twice, mode)
    return _Convolution.apply(x, weight, bias, layer, latent)


def _product(a: Tensor, b: Tensor, a_encoding: Encoding, b_encoding: Encoding) -> Tensor:
    """Return ``a @ b.T`` of the values that two matrices of codes stand for."""
    first, *rest = map(torch.from_numpy, partial_sums(a.numpy(), b.numpy(), a_encoding, b_encoding))
    return sum(rest, first.long()) if rest else first


def _windows(x: Tensor, layer: Any) -> Tensor:
    """Return a view of NHWC as ``[group, sample, y, x, kernel y, kernel x, channel]``."""
    for axis in 0, 1:
        size, stride, dilation = (
            getattr(layer, name, (1, 1))[axis] for name in ("kernel_size", "stride", "dilation")
        )
        x = x.unfold(1 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.unflatten(3, (getattr(layer, "groups", 1), -1)).permute(3, 0, 1, 2, 5, 6, 4)


def _weight_gradient(
    codes: Tensor, units: Tensor, patches: Tensor, gradient: Encoding, activation: Encoding
) -> Tensor:
    """Sum unit · gradientᵀ · patches over ``[sample, position, ...]`` codes, a unit a sample."""
    if codes.shape[1] >= _FEW_POSITIONS:
        total = torch.zeros(codes.shape[2], patches.shape[2])
        for own, unit, inputs in zip(codes, units.tolist(), patches, strict=True):
            total.add_(_product(own.T, inputs.T, gradient, activation), alpha=unit)
        return total
    # A sample's positions would not fill a word. So the batch is one sum, over gradients that are
    # brought to one scale and cut into bytes.
    unit = float(units.max()) * gradient.high / (2 ** (8 * _DIGITS - 1) - 1) or 1.0
    values = (2 * codes.double() + gradient.low) * (units.double() / unit)[:, None, None]
    fixed = values.round_().flatten(0, 1).T.long() + 2 ** (8 * _DIGITS - 1)
    inputs = patches.flatten(0, 1).T.contiguous()
    total = -(2 ** (8 * _DIGITS - 1)) * inputs.sum(1)
    for digit in range(_DIGITS):
        byte = (fixed >> 8 * digit).to(torch.uint8)
        total = total + (_product(byte, inputs, unsigned(8), activation).long() << 8 * digit)
    return total.double() * unit


class _Convolution(torch.autograd.Function):
    """An unpadded convolution of quantized operands, with the layer's gradient quantizer."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, latent: Tensor
    ) -> Tensor:
        inputs, weights = layer.input_quantizer, layer.weight_quantizer
        integers, scale = weights.integers(latent)
        filters = integers.sub(weights.encoding.low).div_(2).to(torch.uint8).view(weight.shape)
        codes = (x / inputs.unit).round_().to(torch.uint8).movedim(1, 3).contiguous()
        windows = _windows(codes, layer)
        patches = windows.flatten(4).flatten(2, 3)
        filters = filters.movedim(1, 3).flatten(1).unflatten(0, (len(windows), -1))
        context.save_for_backward(patches, filters)
        context.layer, context.scale, context.shape = layer, float(scale[0]), codes.shape
        shape = (len(x), len(weight), *windows.shape[2:4])
        y = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)
        for part, rows, own in zip(y.chunk(len(windows), 1), patches, filters, strict=True):
            sums = _product(rows.flatten(0, 1), own, inputs.encoding, weights.encoding)
            part.copy_(sums.view(*windows.shape[1:4], -1).movedim(3, 1))
        y *= context.scale * inputs.unit
        return y if bias is None else y.add_(bias[:, None, None])

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        layer, (patches, filters) = context.layer, context.saved_tensors
        quantizer, inputs = layer.gradient_quantizer, layer.input_quantizer
        encoding, values = odd(quantizer.bits), quantizer.quantize(incoming)
        units = incoming.abs().amax((1, 2, 3)) / encoding.high
        rows = values.movedim(1, 3).flatten(1, 2) / units.where(units > 0, 1)[:, None, None]
        codes = rows.sub_(encoding.low).div_(2).round_().to(torch.uint8).chunk(len(filters), 2)

        to_x = incoming.new_zeros(context.shape)
        windows = _windows(to_x, layer)
        if context.needs_input_grad[0]:
            for window, own, part in zip(windows, codes, filters, strict=True):
                sums = _product(
                    own.flatten(0, 1), part.T, encoding, layer.weight_quantizer.encoding
                )
                # Windows overlap, so they are added a tap at a time.
                for y, x in itertools.product(*map(range, window.shape[3:5])):
                    window[..., y, x, :].add_(sums.view(window.shape)[..., y, x, :])
            to_x *= (units * context.scale)[:, None, None, None]
        parts = [
            _weight_gradient(own, units, part, encoding, inputs.encoding)
            for own, part in zip(codes, patches, strict=True)
        ]
        to_weight = torch.cat(parts).mul_(inputs.unit).view(-1, *windows.shape[4:]).movedim(3, 1)
        to_bias = values.sum((0, 2, 3)) if context.needs_input_grad[2] else None
        return to_x.movedim(3, 1), to_weight, to_bias, None, None
