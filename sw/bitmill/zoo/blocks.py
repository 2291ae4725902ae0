"""The layers that every architecture is made of, as each method wants them."""

from typing import Any

import torch
from torch import Tensor, nn

from bitmill.nn import DoReFaInput, Method, QuantConv1d, QuantConv2d, QuantLinear
from bitmill.nn.starting import Starting

Shape = tuple[int, ...]
"""Channels, and then a picture's height and width or a signal's length."""

_MOST_DEVIATIONS = 8
_RANKED: dict[str, tuple[Any, ...]] = {
    "convolution": (nn.Conv1d, nn.Conv2d),
    "quantized": (QuantConv1d, QuantConv2d),
    "norm": (nn.BatchNorm1d, nn.BatchNorm2d),
    "max": (nn.MaxPool1d, nn.MaxPool2d),
    "average": (nn.AvgPool1d, nn.AvgPool2d),
    "global": (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
}


def ranked(kind: str, rank: int) -> Any:
    """Return the module class for tensors with `rank` axes after their channels. 0 counts as 1."""
    return _RANKED[kind][rank == 2]


class ChannelsFirst(nn.Module):
    """Turns a signal of shape (length, channels) around."""

    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


class Standardize(Starting):
    """Gives each channel mean 0 and variance 1, as measured on the first samples."""

    mean: Tensor
    gain: Tensor
    measures_data = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape[0], *[1] * len(shape[1:])))
        self.register_buffer("gain", torch.ones_like(self.mean))

    def forward(self, x: Tensor) -> Tensor:
        if self.due:
            rows = x.detach().double().transpose(0, 1).flatten(1)
            # A feature that is seldom set must not claim all of the input quantizer's range.
            spread = rows.std(1, correction=0).maximum(
                (rows.amax(1) - rows.amin(1)) / _MOST_DEVIATIONS
            )
            self.mean.copy_(rows.mean(1).view_as(self.mean))
            self.gain.copy_((1 / spread.where(spread > 0, spread.max() or 1)).view_as(self.gain))
            self.set_state(1)
        return (x - self.mean) * self.gain


def signal_entry(shape: Shape, dense: bool) -> tuple[dict[str, nn.Module], Shape]:
    """Return what leads from a vector or a signal to the first layer, and the shape that it gives.

    Such data may have any unit, so each channel is standardized. To a `dense` layer, each feature
    of a vector is a channel.
    """
    modules: dict[str, nn.Module] = {}
    if len(shape) == 2 and shape[0] > shape[1]:
        modules["channels"], shape = ChannelsFirst(), shape[::-1]
    elif len(shape) == 1 and not dense:
        modules["channels"], shape = nn.Unflatten(1, (1, *shape)), (1, *shape)
    return modules | {"standardize": Standardize(shape)}, shape


def widened(method: Method, filters: int) -> int:
    return max(1, round(filters * method.width))


def convolution(
    method: Method | None, *arguments: Any, rank: int = 2, signed: bool = False, **keywords: Any
) -> nn.Module:
    """Return a convolution with no bias, which is real if there is no method.

    LSQ's input is unsigned, and so a ReLU too, unless it is `signed`.
    """
    keywords = {"bias": False} | keywords
    if method is None or method.name == "float":
        return ranked("convolution", rank)(*arguments, **keywords)
    return ranked("quantized", rank)(*arguments, **keywords, **method.quantizers(signed))


def dense(
    method: Method | None, features: int, units: int, bias: bool = False, signed: bool = False
) -> nn.Linear:
    """Return a dense layer, which is real if there is no method."""
    if method is None or method.name == "float":
        return nn.Linear(features, units, bias)
    return QuantLinear(features, units, bias, **method.quantizers(signed))


def norm(method: Method, channels: int, rank: int = 2) -> nn.Module:
    """Return a batch norm whose output starts inside the window of the method's input quantizer."""
    module = ranked("norm", rank)(channels)
    if isinstance(method.input_quantizer(), DoReFaInput):
        nn.init.constant_(module.weight, 0.4)
        nn.init.constant_(module.bias, 0.2)
    return module


def activation(method: Method, channels: int) -> dict[str, nn.Module]:
    """Return TBN's optional activation, by its name in a `Sequential`."""
    match method.activation:
        case "relu":
            return {"activation": nn.ReLU()}
        case "sigmoid":
            return {"activation": nn.Sigmoid()}
        case "prelu":
            return {"activation": nn.PReLU(channels)}
    return {}


def last_layer(method: Method, features: int, classes: int) -> dict[str, nn.Module]:
    """Return the classifier. One that cannot learn the scale of its scores gets a norm."""
    if not method.quantize_last or method.name == "lsq":
        return {"scores": dense(method if method.quantize_last else None, features, classes, True)}
    return {"scores": dense(method, features, classes), "scores_norm": nn.BatchNorm1d(classes)}


def first_norm(method: Method, shape: Shape) -> dict[str, nn.Module]:
    """Return what brings the image into the window of a quantized first layer."""
    if method.quantize_first and method.input_quantizer():
        return {"image_norm": norm(method, shape[0], len(shape) - 1)}
    return {}
