"""Classifiers of depthwise-separable convolutions: a 3×3 on each channel alone, then a 1×1."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from torch import nn

from bitmill.nn import LsqInput, Method
from bitmill.zoo import blocks
from bitmill.zoo.blocks import Shape


@dataclass(frozen=True)
class Separable:
    filters: int
    kernel: tuple[int, int]
    padding: tuple[int, int]
    """These three are the first layer's, whose stride is 2."""
    blocks: tuple[tuple[int, int], ...]
    """Each block's filters and stride."""

    def __call__(self, method: Method, shape: Shape, classes: int) -> nn.Module:
        rank, channels = len(shape) - 1, blocks.widened(method, self.filters)

        def unit(layer: nn.Module, filters: int, last: bool = False) -> nn.Module:
            modules = OrderedDict(layer=layer, norm=blocks.norm(method, filters, rank))
            # An unsigned quantizer is the next layer's ReLU, and a signed one must have none.
            if last and method.name == "lsq":
                modules["activation"] = LsqInput(method.bits[1], signed=False)
            elif last or not method.input_quantizer():
                modules["activation"] = nn.ReLU()
            return nn.Sequential(modules)

        def convolution(*arguments: Any, **keywords: Any) -> nn.Module:
            return blocks.convolution(*arguments, rank=rank, **keywords)

        # A sample that is narrower than the kernel gets more padding.
        sizes = zip(shape[1:], self.kernel, self.padding, strict=False)
        padding = tuple(max(own, (kernel - extent + 1) // 2) for extent, kernel, own in sizes)
        window = self.kernel[:rank], 2, padding
        stem = convolution(method.first, shape[0], channels, *window, signed=True)
        modules = blocks.first_norm(method, shape) | {"stem": unit(stem, channels)}
        for number, (published, stride) in enumerate(self.blocks, 1):
            filters = blocks.widened(method, published)
            depthwise = convolution(method, channels, channels, 3, stride, 1, groups=channels)
            pointwise = convolution(method, channels, filters, 1)
            block = OrderedDict(
                depthwise=unit(depthwise, channels),
                pointwise=unit(pointwise, filters, last=number == len(self.blocks)),
            )
            modules[f"block{number}"], channels = nn.Sequential(block), filters
        modules |= {"pool": blocks.ranked("global", rank)(1), "flatten": nn.Flatten()}
        if method.name == "lsq":
            modules["scores"] = blocks.dense(method, channels, classes, bias=True)
        else:
            modules |= {"norm": blocks.norm(method, channels, 0)} if method.quantize_last else {}
            modules |= blocks.last_layer(method, channels, classes)
        return nn.Sequential(OrderedDict(modules))


MOBILENET = Separable(
    32,
    (3, 3),
    (1, 1),
    (
        (64, 1),
        (128, 2),
        (128, 1),
        (256, 2),
        (256, 1),
        (512, 2),
        *[(512, 1)] * 5,
        (1024, 2),
        (1024, 1),
    ),
)
"""Howard et al., MobileNets, 2017."""
DSCNN = Separable(64, (10, 4), (5, 1), ((64, 1),) * 4)
"""Zhang et al., Hello Edge, 2017, in the form that MLPerf Tiny gives it."""
