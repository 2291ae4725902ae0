"""The layers that every architecture is made of, as each method wants them."""

from typing import Any

from torch import Tensor, nn

from bitmill.nn import DoReFaInput, Method, QuantConv1d, QuantConv2d, QuantLinear

Shape = tuple[int, ...]
"""Channels, and then a picture's height and width or a signal's length."""

_RANKED: dict[str, tuple[Any, ...]] = {
    "convolution": (nn.Conv1d, nn.Conv2d),
    "quantized": (QuantConv1d, QuantConv2d),
    "norm": (nn.BatchNorm1d, nn.BatchNorm2d),
    "max": (nn.MaxPool1d, nn.MaxPool2d),
    "average": (nn.AvgPool1d, nn.AvgPool2d),
    "global": (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
}


def ranked(kind: str, rank: int) -> Any:
    """The class of module for tensors with `rank` axes after their channels. 0 counts as 1."""
    return _RANKED[kind][rank == 2]


class ChannelsFirst(nn.Module):
    """Turns a signal of shape (length, channels) around."""

    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


def signal_entry(shape: Shape, dense: bool) -> tuple[dict[str, nn.Module], Shape]:
    """What leads from a vector or a signal to the first layer, and the shape that it gives.

    Such data may have any unit, so each channel is standardized. To a `dense` layer, each feature
    of a vector is a channel.
    """
    modules: dict[str, nn.Module] = {}
    if len(shape) == 2 and shape[0] > shape[1]:
        modules["channels"], shape = ChannelsFirst(), shape[::-1]
    elif len(shape) == 1 and not dense:
        modules["channels"], shape = nn.Unflatten(1, (1, *shape)), (1, *shape)
    # The usual epsilon would swamp data in a small unit.
    return modules | {"standardize": nn.BatchNorm1d(shape[0], eps=1e-20, affine=False)}, shape


def convolution(
    method: Method | None, *arguments: Any, rank: int = 2, **keywords: Any
) -> nn.Module:
    """A convolution with no bias, which is real if there is no method."""
    keywords = {"bias": False} | keywords
    if method is None or method.name == "float":
        return ranked("convolution", rank)(*arguments, **keywords)
    return ranked("quantized", rank)(*arguments, **keywords, **method.quantizers())


def dense(method: Method | None, features: int, units: int, bias: bool = False) -> nn.Linear:
    """A dense layer, which is real if there is no method."""
    if method is None or method.name == "float":
        return nn.Linear(features, units, bias)
    return QuantLinear(features, units, bias, **method.quantizers())


def norm(method: Method, channels: int, rank: int = 2) -> nn.Module:
    """A batch norm whose output starts inside the window of the method's input quantizer."""
    module = ranked("norm", rank)(channels)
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


def first_norm(method: Method, shape: Shape) -> dict[str, nn.Module]:
    """What brings the image into the window of a quantized first layer."""
    if method.quantize_first and method.input_quantizer():
        return {"image_norm": norm(method, shape[0], len(shape) - 1)}
    return {}
