"""The classifiers and detectors, each with any method, input size and class count."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from bitmill import plugins
from bitmill.errors import BitmillError
from bitmill.nn import Method
from bitmill.nn.rounded import round_real_layers
from bitmill.support.arguments import checked
from bitmill.support.settings import unknown
from bitmill.zoo import blocks, resnet, separable, sequential
from bitmill.zoo.blocks import Shape

DEFAULT_BACKBONE = "resnet34"


class Architecture(NamedTuple):
    make: Callable[..., nn.Module]
    """A function that builds it from the method, the input's shape and the number of classes."""
    shape: Shape
    """The input that it was published with."""
    method: str = "tbn"
    """The method that it gets by default."""


ARCHITECTURES = {
    "mlp": Architecture(sequential.MLP, (1, 28, 28)),
    "lenet5": Architecture(sequential.LENET5, (1, 28, 28)),
    "simplenet": Architecture(sequential.SIMPLENET, (3, 32, 32)),
    "cnv": Architecture(sequential.CNV, (3, 32, 32)),
    "vgg7": Architecture(sequential.VGG7, (3, 32, 32)),
    "alexnet": Architecture(sequential.ALEXNET, (3, 224, 224)),
    "resnet18": Architecture(resnet.RESNET18, (3, 224, 224)),
    "resnet20": Architecture(resnet.RESNET20, (3, 32, 32)),
    "resnet34": Architecture(resnet.RESNET34, (3, 224, 224)),
    "mobilenet": Architecture(separable.MOBILENET, (3, 224, 224), "lsq"),
    "dscnn": Architecture(separable.DSCNN, (1, 49, 10), "lsq"),
}


def _detector(
    name: str, method: Method, shape: Shape, classes: int, backbone: str = DEFAULT_BACKBONE
) -> nn.Module:
    return plugins.detection("build")(name, method, shape, classes, backbone)


DETECTORS = {
    "ssd300": Architecture(partial(_detector, "ssd300"), (3, 300, 300)),
    "faster-rcnn": Architecture(partial(_detector, "faster-rcnn"), (3, 600, 800)),
}


def find(name: str) -> Architecture:
    known = ARCHITECTURES | DETECTORS
    if name not in known:
        raise unknown("architecture", name, known)
    return known[name]


def check_backbone(name: object, backbone: object) -> None:
    if backbone is not None and name not in DETECTORS:
        raise BitmillError(f"only {' and '.join(DETECTORS)} take a backbone. Leave it out.")


@checked
def build(
    name: str,
    method: str | Method | None = None,
    classes: int = 10,
    shape: Sequence[int] | None = None,
    backbone: str | None = None,
    **settings: Any,
) -> nn.Module:
    """Return a new network for samples of `shape`. `settings` are `Method`'s.

    A picture's shape is (channels, height, width), a signal's (channels, length), and a vector's
    (features,). Convolutions over a signal or a vector are one-dimensional. `method` is TBN by
    default, and LSQ for `mobilenet` and `dscnn`.
    """
    architecture = find(name)
    check_backbone(name, backbone)
    shape = architecture.shape if shape is None else tuple(shape)
    if len(shape) not in ((3,) if name in DETECTORS else (1, 2, 3)) or min(*shape, classes) < 1:
        raise BitmillError(
            f"'{name}' needs a shape such as (channels, height, width) and at least one class, "
            f"not {shape} and {classes}."
        )
    make = partial(architecture.make, backbone=backbone) if backbone else architecture.make
    chosen = Method.of(method or architecture.method, **settings)
    if len(shape) == 3:
        network = make(chosen, shape, classes)
    else:
        entry, shape = blocks.signal_entry(shape, dense=name == "mlp")
        layers = make(chosen, shape, classes).named_children()
        network = nn.Sequential(OrderedDict([*entry.items(), *layers]))
    # A detector's host stage is not part of its model.
    host = set(network.get_submodule("host").modules()) if name in DETECTORS else set()
    round_real_layers(module for module in network.modules() if module not in host)
    return network
