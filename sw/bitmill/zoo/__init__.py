"""The classifiers, each with any method, input size and class count."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from bitmill.errors import BitmillError
from bitmill.nn import Method
from bitmill.nn.settings import unknown
from bitmill.zoo import plain, resnet
from bitmill.zoo.parts import Shape


class Architecture(NamedTuple):
    make: Callable[[Method, Shape, int], nn.Module]
    shape: Shape
    """The input that it was published with."""


ARCHITECTURES = {
    "mlp": Architecture(plain.MLP, (1, 28, 28)),
    "lenet5": Architecture(plain.LENET5, (1, 28, 28)),
    "simplenet": Architecture(plain.SIMPLENET, (3, 32, 32)),
    "cnv": Architecture(plain.CNV, (3, 32, 32)),
    "vgg7": Architecture(plain.VGG7, (3, 32, 32)),
    "alexnet": Architecture(plain.ALEXNET, (3, 224, 224)),
    "resnet18": Architecture(resnet.RESNET18, (3, 224, 224)),
    "resnet20": Architecture(resnet.RESNET20, (3, 32, 32)),
    "resnet34": Architecture(resnet.RESNET34, (3, 224, 224)),
}


def find(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise unknown("architecture", name, ARCHITECTURES)
    return ARCHITECTURES[name]


def build(
    name: str,
    method: str | Method = "tbn",
    classes: int = 10,
    shape: Shape | None = None,
    **settings: Any,
) -> nn.Module:
    """A new network for inputs of `shape`: channels, height, width. `settings` are `Method`'s."""
    architecture = find(name)
    shape = shape or architecture.shape
    if len(shape) != 3 or min(*shape, classes) < 1:
        raise BitmillError(
            f"'{name}' needs a shape (channels, height, width) and at least one class, "
            f"not {shape} and {classes}."
        )
    return architecture.make(Method.of(method, **settings), shape, classes)
