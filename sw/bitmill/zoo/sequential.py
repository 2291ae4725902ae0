"""Classifiers without shortcuts: convolutions, then dense layers."""

import math
from collections import OrderedDict
from dataclasses import astuple, dataclass, replace
from typing import Any

from torch import nn

from bitmill.nn import Method
from bitmill.zoo import blocks
from bitmill.zoo.blocks import Shape


@dataclass(frozen=True)
class Window:
    kernel: int
    stride: int = 1
    padding: int = 0

    def positions(self, extent: int) -> int:
        return max(0, (extent + 2 * self.padding - self.kernel) // self.stride + 1)

    def padded(self) -> "Window":
        return replace(self, padding=(self.kernel - 1) // 2)


@dataclass(frozen=True)
class Stage:
    """A convolution, and the pool that follows it."""

    filters: int
    window: Window
    pool: Window | None = None
    average: bool = False


@dataclass(frozen=True)
class Plain:
    stages: tuple[Stage, ...]
    hidden: tuple[int, ...]
    """The widths of the dense layers before the last."""

    def __call__(self, method: Method, shape: Shape, classes: int) -> nn.Module:
        fitted = self._fitted(min(shape[1:], default=1))
        stages = [replace(stage, filters=blocks.widened(method, stage.filters)) for stage in fitted]
        depth = len(stages) + len(self.hidden)
        channels, *extents = shape
        modules = blocks.first_norm(method, shape)

        def chosen(index: int) -> Method | None:
            """Return the method of one layer; None keeps it real."""
            if index == depth:
                return method if method.quantize_last else None
            return method if index else method.first

        for index, stage in enumerate(stages):
            window = stage.window
            layer = blocks.convolution(
                chosen(index),
                channels,
                stage.filters,
                *astuple(window),
                rank=len(extents),
                signed=not index,
            )
            modules[f"conv{index + 1}"] = _block(method, layer, stage, chosen(index + 1))
            channels, extents = stage.filters, [_extent(stage, extent) for extent in extents]
        modules["flatten"] = nn.Flatten()
        features = channels * math.prod(extents)
        for number, published in enumerate(self.hidden, 1):
            index, units = len(stages) + number - 1, blocks.widened(method, published)
            dense = blocks.dense(chosen(index), features, units, signed=not index)
            modules[f"dense{number}"] = _block(method, dense, None, chosen(index + 1))
            features = units
        return nn.Sequential(OrderedDict(modules | blocks.last_layer(method, features, classes)))

    def _fitted(self, extent: int) -> tuple[Stage, ...]:
        """Return the stages as published or, for too small an image, padded and pooled less."""
        left = extent
        for stage in self.stages:
            left = _extent(stage, left)
        if left:
            return self.stages
        stages = []
        for stage in self.stages:
            stage = replace(stage, window=stage.window.padded(), pool=_padded(stage.pool))
            if not _extent(stage, extent):
                stage = replace(stage, pool=None)
            stages.append(stage)
            extent = _extent(stage, extent)
        return tuple(stages)


def _padded(pool: Window | None) -> Window | None:
    return pool and pool.padded()


def _extent(stage: Stage, extent: int) -> int:
    extent = stage.window.positions(extent)
    return stage.pool.positions(extent) if stage.pool and extent else extent


def _block(method: Method, layer: Any, stage: Stage | None, reader: Method | None) -> nn.Module:
    """Return a layer and what stands between it and the next, whose method is `reader`."""
    channels, rank = len(layer.weight), layer.weight.dim() - 2
    norm = {"norm": blocks.norm(method, channels, rank)}
    pool: dict[str, nn.Module] = {}
    if stage and stage.pool:
        kind = blocks.ranked("average" if stage.average else "max", rank)
        pool["pool"] = kind(stage.pool.kernel, stage.pool.stride, stage.pool.padding)
    if method.normalizes_input:
        activation = blocks.activation(method, channels)
        after = norm
    else:
        quantizes = reader is not None and reader.input_quantizer() is not None
        activation = {} if quantizes else {"activation": nn.ReLU()}
        after = {}
    # A rising activation commutes with a max pool, and has less to do after it.
    pool_first = stage and not stage.average and method.activation != "prelu"
    middle = pool | activation if pool_first else activation | pool
    before = {} if after else norm
    return nn.Sequential(OrderedDict({"layer": layer} | before | middle | after))


_SAME3, _SAME5 = Window(3, padding=1), Window(5, padding=2)
_POOL2, _POOL3 = Window(2, 2), Window(3, 2)

MLP = Plain((), (256, 256, 256))
LENET5 = Plain((Stage(32, Window(5), _POOL2), Stage(64, Window(5), _POOL2)), (512,))
SIMPLENET = Plain(
    (
        Stage(32, _SAME5, _POOL3.padded()),
        Stage(32, _SAME5, _POOL3.padded()),
        Stage(64, _SAME5, _POOL3.padded(), average=True),
    ),
    (),
)
CNV = Plain(
    tuple(
        Stage(filters, Window(3), _POOL2 if index in (1, 3) else None)
        for index, filters in enumerate((64, 64, 128, 128, 256, 256))
    ),
    (512, 512),
)
VGG7 = Plain(
    tuple(Stage(filters, _SAME3, pool) for filters in (128, 256, 512) for pool in (None, _POOL2)),
    (1024,),
)
ALEXNET = Plain(
    (
        Stage(96, Window(11, 4, 2), _POOL3),
        Stage(256, _SAME5, _POOL3),
        Stage(384, _SAME3),
        Stage(384, _SAME3),
        Stage(256, _SAME3, _POOL3),
    ),
    (4096, 4096),
)
