"""Changes to a model's layers that keep their integers and suit the kernels better."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from bitmill.cpu.kernels.layout import NO_MARGINS
from bitmill.model import (
    FILL,
    INPUT,
    Conv,
    Flatten,
    Input,
    Layer,
    Model,
    Select,
    Ternarize,
    Weights,
)


def flat_input(edge: Input, layers: list[Layer]) -> tuple[Input, list[Layer]]:
    """If only dense layers read the input, see it as one pixel: then any shape fills the lanes."""
    channels, height, width = edge.shape
    changed = {}
    for layer in layers:
        op = layer.gather
        if INPUT not in layer.reads:
            continue
        if height * width == 1 or (layer.add and layer.add.other == INPUT):
            return edge, layers
        if isinstance(op, Conv) and op.kernel == (height, width) and op.groups == 1:
            if op.padding != NO_MARGINS:
                return edge, layers
            shape = (op.weights.shape[0], edge.type.size, 1, 1)
            weights = op.weights.model_copy(update={"shape": shape})
            if channels > 1:
                weights = Weights.pack(op.weights.values().reshape(shape), weights.encoding)
            changed[layer.name] = layer.model_copy(update={"gather": Conv(weights=weights)})
        elif not isinstance(op, Flatten):
            return edge, layers
    table = "levels" if edge.multiplier is None else "multiplier"
    repeated = np.repeat(getattr(edge, table), height * width, axis=0)
    flat = edge.model_copy(update={"shape": (edge.type.size, 1, 1), table: repeated})
    return flat, [changed.get(layer.name, layer) for layer in layers]


def picks_channels(layer: Layer) -> bool:
    """Return whether a layer does nothing but pick whole channels of the tensors that it reads."""
    op = layer.gather
    return (
        isinstance(op, Select)
        and len(layer.ops) == 1
        and op.rows is op.columns is None
        and (op.channels is None or op.channels.min() != FILL)
    )


def merge_selections(model: Model) -> list[Layer]:
    """Make a selection from layers that only pick channels read those layers' sources.

    So a concatenation, a shuffle and a slice are one copy, and so is a chain of concatenations.
    """
    picked: dict[str, list[tuple[str, int]]] = {}

    def channels_of(name: str) -> list[tuple[str, int]]:
        return picked.get(name) or [(name, k) for k in range(model.types[name].channels)]

    layers = []
    for layer in model.layers:
        op = layer.gather
        if isinstance(op, Select):
            joined = [
                channel for name in (layer.source, *op.others) for channel in channels_of(name)
            ]
            indices = range(len(joined)) if op.channels is None else op.channels.tolist()
            if picks_channels(layer):
                picked[layer.name] = [joined[k] for k in indices]
            names = list(dict.fromkeys(joined[k][0] for k in indices if k != FILL)) or [
                layer.source
            ]
            sizes = [model.types[name].channels for name in names]
            first = dict(zip(names, accumulate(sizes, initial=0), strict=False))
            channels = [k if k == FILL else first[joined[k][0]] + joined[k][1] for k in indices]
            op = op.model_copy(update={"others": tuple(names[1:]), "channels": np.array(channels)})
            layer = layer.model_copy(update={"source": names[0], "gather": op})
        layers.append(layer)
    return layers


def split_ternarize(layers: Sequence[Layer]) -> list[Layer]:
    """Make an affine before Δ a layer of its own, because Δ needs a whole tensor."""
    taken, split = {layer.name for layer in layers}, []
    for layer in layers:
        if isinstance(layer.quantize, Ternarize) and layer.affine:
            name = f"{layer.name} (affine)"
            while name in taken:
                name += "'"
            taken.add(name)
            split.append(Layer(name=name, source=layer.source, affine=layer.affine))
            layer = Layer(name=layer.name, source=name, quantize=layer.quantize)
        split.append(layer)
    return split


def needed(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    """Return the named layers, and those that they depend on."""
    wanted = set(names)
    for layer in reversed(layers):
        if layer.name in wanted:
            wanted.update(layer.reads)
    return [layer for layer in layers if layer.name in wanted]
