"""Residual classifiers, with one shortcut per convolution or per two."""

from collections import OrderedDict
from dataclasses import dataclass

from torch import Tensor, nn

from bitmill.nn import Method
from bitmill.zoo import blocks
from bitmill.zoo.blocks import Shape, ranked


class Residual(nn.Module):
    """``branch(x) + shortcut(x)``, with a real-valued shortcut."""

    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


@dataclass(frozen=True)
class ResNet:
    stages: tuple[tuple[int, int], ...]
    """Each stage's channels and number of convolutions."""
    small_stem: bool = False
    """A 3×3 stem at full resolution, in place of 7×7 with stride 2 and a max pool."""

    def __call__(self, method: Method, shape: Shape, classes: int) -> nn.Module:
        channels, rank = blocks.widened(method, self.stages[-1][0]), len(shape) - 1
        modules = self.backbone(method, shape)
        if not method.quantize_last:
            modules |= {"norm": ranked("norm", rank)(channels), "activation": nn.ReLU()}
        modules |= {"pool": ranked("global", rank)(1), "flatten": nn.Flatten()}
        if method.quantize_last:
            modules["norm"] = blocks.norm(method, channels, rank=0)
        return nn.Sequential(OrderedDict(modules | blocks.last_layer(method, channels, classes)))

    def backbone(self, method: Method, shape: Shape) -> dict[str, nn.Module]:
        """Return the stem and the stages, in order."""
        channels = blocks.widened(method, self.stages[0][0])
        modules = blocks.first_norm(method, shape) | {"stem": self._stem(method, shape)}
        extents = shape[1:] if self.small_stem else _halved(_halved(shape[1:]))
        for number, (published, convolutions) in enumerate(self.stages, 1):
            residuals, filters = [], blocks.widened(method, published)
            for _ in range(convolutions // method.shortcut_spacing):
                residuals.append(_block(method, channels, filters, extents))
                extents = extents if filters == channels else _halved(extents)
                channels = filters
            modules[f"stage{number}"] = nn.Sequential(*residuals)
        return modules

    def _stem(self, method: Method, shape: Shape) -> nn.Module:
        filters, rank = blocks.widened(method, self.stages[0][0]), len(shape) - 1
        window = (3, 1, 1) if self.small_stem else (7, 2, 3)
        modules: dict[str, nn.Module] = {
            "layer": blocks.convolution(
                method.first, shape[0], filters, *window, rank=rank, signed=True
            ),
            "norm": ranked("norm", rank)(filters),
        }
        if not self.small_stem:
            modules["pool"] = ranked("max", rank)(3, 2, 1)
        return nn.Sequential(OrderedDict(modules))


def _halved(extents: Shape) -> Shape:
    return tuple((extent + 1) // 2 for extent in extents)


def _block(method: Method, channels: int, filters: int, extents: Shape) -> Residual:
    stride, rank = 1 if filters == channels else 2, len(extents)
    branch = unit(method, channels, filters, stride, rank=rank)
    if method.shortcut_spacing == 2:
        branch = nn.Sequential(branch, unit(method, filters, filters, 1, rank=rank))
    # Each straight-through gradient is larger than the true one. Branches that start small keep
    # the product of them all in bounds.
    *_, last_norm = branch.modules()
    assert isinstance(last_norm, nn.BatchNorm1d | nn.BatchNorm2d)
    nn.init.constant_(last_norm.weight, 0.1)
    if stride == 1:
        return Residual(branch, nn.Identity())
    # An odd extent is padded, to come out as long as the strided convolution's.
    pool = ranked("average", rank)(2, padding=tuple(extent % 2 for extent in extents))
    if method.name in ("dorefa", "lsq"):
        projection = unit(method, channels, filters, 1, kernel=1, rank=rank)
    else:
        layer = blocks.convolution(None, channels, filters, 1, rank=rank)
        projection = nn.Sequential(OrderedDict(layer=layer, norm=ranked("norm", rank)(filters)))
    return Residual(branch, nn.Sequential(OrderedDict(pool=pool, projection=projection)))


def unit(
    method: Method, channels: int, filters: int, stride: int, kernel: int = 3, rank: int = 2
) -> nn.Module:
    """Return one convolution, from a real-valued tensor to another."""
    modules: dict[str, nn.Module] = {}
    if method.name not in ("bireal", "bnn"):
        modules["input_norm"] = blocks.norm(method, channels, rank)
    if method.input_quantizer() is None:
        modules["input_activation"] = nn.ReLU()
    modules["layer"] = blocks.convolution(
        method, channels, filters, kernel, stride, kernel // 2, rank=rank
    )
    if method.normalizes_input:
        modules |= blocks.activation(method, filters)
    modules["norm"] = ranked("norm", rank)(filters)
    return nn.Sequential(OrderedDict(modules))


RESNET18 = ResNet(((64, 4), (128, 4), (256, 4), (512, 4)))
RESNET20 = ResNet(((16, 6), (32, 6), (64, 6)), small_stem=True)
RESNET34 = ResNet(((64, 6), (128, 8), (256, 12), (512, 6)))
