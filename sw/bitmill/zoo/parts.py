"""The layers that every architecture is made of, as each method wants them."""

from typing import Any

from torch import nn

from bitmill.nn import DoReFaInput, Method, QuantConv2d, QuantLinear

Shape = tuple[int, int, int]
"""Channels, height, width."""


def convolution(method: Method | None, *arguments: Any, **keywords: Any) -> nn.Conv2d:
    """A convolution with no bias, which is real if there is no method."""
    keywords = {"bias": False} | keywords
    if method is None or method.name == "float":
        return nn.Conv2d(*arguments, **keywords)
    return QuantConv2d(*arguments, **keywords, **method.quantizers())


def dense(method: Method | None, features: int, units: int, bias: bool = False) -> nn.Linear:
    """A dense layer, which is real if there is no method."""
    if method is None or method.name == "float":
        return nn.Linear(features, units, bias)
    return QuantLinear(features, units, bias, **method.quantizers())


def norm(method: Method, channels: int, flat: bool = False) -> nn.Module:
    """A batch norm whose output starts inside the window of the method's input quantizer."""
    module = nn.BatchNorm1d(channels) if flat else nn.BatchNorm2d(channels)
    if isinstance(method.input_quantizer(), DoReFaInput):
        nn.init.constant_(module.weight, 0.4)
        nn.init.constant_(module.bias, 0.2)
    return module


def activation(method: Method, channels: int) -> dict[str, nn.Module]:
    """TBN's optional activation, by its name in a `Sequential`."""
    match method.activation:
        case "relu":
            return {"activation": nn.ReLU()}
        case "sigmoid":
            return {"activation": nn.Sigmoid()}
        case "prelu":
            return {"activation": nn.PReLU(channels)}
    return {}


def last_layer(method: Method, features: int, classes: int) -> dict[str, nn.Module]:
    """The classifier. A quantized one cannot learn the scale of its scores, so it gets a norm."""
    if not method.quantize_last:
        return {"scores": dense(None, features, classes, bias=True)}
    return {"scores": dense(method, features, classes), "scores_norm": nn.BatchNorm1d(classes)}


def first_norm(method: Method, channels: int) -> dict[str, nn.Module]:
    """What brings the image into the window of a quantized first layer."""
    if method.quantize_first and method.input_quantizer():
        return {"image_norm": norm(method, channels)}
    return {}
