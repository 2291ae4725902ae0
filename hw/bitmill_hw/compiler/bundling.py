"""Narrow layers: several neighbouring pixels stored, and computed, as the channels of one.

A 16-channel tensor in bundles of four fills a 64-column array. Per-channel steps just repeat their
parameters, and a convolution becomes a wider one whose weights are partly zero.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from bitmill.model import (
    BIPOLAR,
    INPUT,
    TERNARY,
    Conv,
    Flatten,
    Layer,
    MaxPool,
    Model,
    SumPool,
    TensorType,
    Weights,
    signed,
    unsigned,
)  # fmt: skip
from bitmill.record import Record
from bitmill_hw.design import Design, ceil_div

_Op = TypeVar("_Op", bound=Record)


def tiles_exactly(pool: MaxPool) -> bool:
    """Whether each sum falls in one window at most, so that pooling can follow it directly."""
    return not any(pool.padding) and all(np.less_equal(pool.kernel, pool.stride))


def bundled_type(x: TensorType, size: int) -> TensorType:
    channels, height, width = x.shape
    return TensorType((channels * size, height, width // size), x.encoding, x.low, x.high)


def _takes_bundles(layer: Layer) -> bool:
    gather, steps = layer.gather, sum(map(bool, (layer.affine, layer.add, layer.quantize)))
    if isinstance(gather, Conv) and (gather.groups > 1 or gather.weights.encoding.low < -128):
        return False
    if layer.pool:
        return (
            gather is not None
            and not isinstance(gather, Flatten)
            and steps == 1
            and tiles_exactly(layer.pool)
        )
    return not isinstance(gather, Flatten)


def _output_step(layer: Layer) -> int:
    """Source pixels from one output pixel to the next."""
    assert isinstance(layer.gather, Conv | SumPool)
    return layer.gather.stride[1] * (layer.pool.stride[1] if layer.pool else 1)


def bundle_sizes(model: Model, design: Design, packed: bool) -> dict[str, int]:
    """For each tensor, the most pixels that fit the columns and that all its layers can work on."""
    sizes = {}
    for name, x in model.types.items():
        fitting = 1 << max(design.array.columns // x.channels, 1).bit_length() - 1
        sizes[name] = 1 if name == INPUT else min(fitting, x.shape[2] & -x.shape[2])
    while True:
        before = dict(sizes)
        for layer in model.layers:
            _constrain(layer, model, design, sizes, packed)
        if sizes == before:
            return sizes


def _constrain(
    layer: Layer, model: Model, design: Design, sizes: dict[str, int], packed: bool
) -> None:
    name, source, gather = layer.name, layer.source, layer.gather
    alike = [name, *layer.reads[1:]]
    if not _takes_bundles(layer):
        sizes[name] = sizes[source] = 1
    elif isinstance(gather, Conv | SumPool):
        # The source's address can only move by whole bundles.
        moves = (
            [_output_step(layer) * sizes[name]] if model.types[name].shape[2] > sizes[name] else []
        )
        moves += [gather.stride[1]] if layer.pool else []
        sizes[source] = min([sizes[source], *(move & -move for move in moves)])
        if packed and source == INPUT and design.packer and isinstance(gather, Conv):
            width = gather.span[1] + (sizes[name] - 1) * _output_step(layer)
            if gather.kernel[0] * width > design.packer.taps * design.packer.words:
                sizes[name] = ceil_div(sizes[name], 2)
    else:
        alike.append(source)
    sizes |= dict.fromkeys(alike, min(sizes[other] for other in alike))


def bundle_layer(layer: Layer, model: Model, sizes: Mapping[str, int]) -> tuple[Layer, TensorType]:
    """The layer that works on bundles, and the type of what it gathers."""
    taken, made = sizes[layer.source], sizes[layer.name]
    source, *stages = layer.stage_types(model.types)
    gathered = stages[0] if layer.gather else source
    if taken == made == 1:
        return layer, gathered
    changes: dict[str, Any] = {
        stage: _repeated(op, made)
        for stage in ("affine", "quantize", "pool")
        if (op := getattr(layer, stage))
    }
    if layer.gather is None:
        return layer.model_copy(update=changes), bundled_type(gathered, made)

    width, step = stages[-1].shape[2] // made, _output_step(layer) * made
    if pool := layer.pool:
        assert isinstance(layer.gather, Conv | SumPool)
        # Each pixel of a bundle has its own windows, and the pool moves them all along together.
        changes["pool"] = changes["pool"].model_copy(
            update={"stride": (pool.stride[0], pool.stride[1] * made)}
        )
        width, step = (width - 1) * pool.stride[1] * made + pool.kernel[1], layer.gather.stride[1]
    changes["gather"] = _bundled_conv(layer, source, taken, made, max(1, step // taken))
    shape = (gathered.channels * made, gathered.shape[1], width)
    return layer.model_copy(update=changes), TensorType(
        shape, gathered.encoding, gathered.low, gathered.high
    )


def _repeated(op: _Op, times: int) -> _Op:
    arrays = {name: value for name, value in op if isinstance(value, np.ndarray)}
    return op.model_copy(update={name: np.concatenate([x] * times) for name, x in arrays.items()})


def _bundled_conv(layer: Layer, source: TensorType, taken: int, made: int, stride: int) -> Conv:
    conv = layer.gather
    if isinstance(conv, SumPool):
        ones = np.eye(source.channels, dtype=np.int16)[:, :, None, None] * np.ones(
            conv.kernel, np.int16
        )
        conv = Conv(
            weights=Weights.pack(ones, unsigned(1)), stride=conv.stride, padding=conv.padding
        )
    assert isinstance(conv, Conv)
    top, left, bottom, right = conv.padding
    margin = ceil_div(left, taken)
    taps = np.arange(conv.kernel[1]) * conv.dilation[1] + margin * taken - left
    places = np.arange(made)[:, None] * _output_step(layer) + taps
    filters, channels, height, _ = conv.weights.shape
    spread = np.zeros(
        (made, filters, channels, height, ceil_div(int(places.max()) + 1, taken) * taken), np.int16
    )
    values = conv.weights.values()
    for pixel, place in enumerate(places):
        spread[pixel][..., place] = values
    by_bundle = spread.reshape(made * filters, channels, height, -1, taken).transpose(0, 4, 1, 2, 3)
    encoding = conv.weights.encoding
    if encoding.step == 2:
        encoding = TERNARY if encoding == BIPOLAR else signed(encoding.bits + 1)
    return Conv(
        weights=Weights.pack(
            by_bundle.reshape(made * filters, taken * channels, height, -1), encoding
        ),
        stride=(conv.stride[0], stride),
        padding=(top, margin, bottom, ceil_div(right, taken)),
        dilation=(conv.dilation[0], 1),
    )
