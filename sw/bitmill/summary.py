"""What a model holds and what it costs, layer by layer."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import assert_never

from bitmill.model import (
    Add,
    Affine,
    Conv,
    DepthToSpace,
    Flatten,
    Layer,
    Lookup,
    MaxPool,
    Model,
    Multiply,
    Op,
    Resample,
    Select,
    SpaceToDepth,
    SumPool,
    Ternarize,
    Threshold,
)
from bitmill.model.detector import DefaultBoxes
from bitmill.support.arguments import checked


@dataclass(frozen=True)
class LayerSummary:
    name: str
    reads: tuple[str, ...]
    ops: tuple[str, ...]
    shape: tuple[int, int, int]
    """The stored tensor's channels, height and width."""
    input_encoding: str
    input_bits: int
    output_encoding: str
    output_bits: int
    weight_encoding: str | None = None
    weight_bits: int | None = None
    accumulator_bits: int | None = None
    """The two's-complement width of the sum's proven range."""
    weights: int = 0
    weight_bytes: int = 0
    products: int = 0
    """Multiply-accumulates for one sample."""


@dataclass(frozen=True)
class HostSummary:
    """The part of a detector that is not in the integer model, and so not in its counts."""

    detector: str
    steps: str
    anchors: int
    weights: int = 0
    """The number of its weights, which are float32."""
    products: int = 0
    """Multiply-accumulates for one sample, at most."""


@dataclass(frozen=True)
class Summary:
    input_shape: tuple[int, ...]
    """One sample, as the source network takes it. `output_shapes` are as it gives them."""
    output_shapes: tuple[tuple[int, ...], ...]
    preprocessing: dict[str, object] | None
    classes: tuple[str, ...] | None
    layers: tuple[LayerSummary, ...]
    weights: int
    weight_bytes: int
    products: int
    products_by_bits: dict[str, int]
    """The products by their widths: ``W1A2`` is 1-bit weights and 2-bit activations."""
    binary_products: int
    """Each product counted weight bits × activation bits times."""
    host: HostSummary | None
    sha256: str


@checked
def summarize(model: Model) -> Summary:
    """Return the model's layers, bit widths, sizes and operation counts."""
    layers = tuple(_layer(model, layer) for layer in model.layers)
    by_bits: Counter[tuple[int, int]] = Counter()
    for layer in layers:
        if layer.weight_bits:
            by_bits[layer.weight_bits, layer.input_bits] += layer.products
    return Summary(
        input_shape=model.input.source_shape,
        output_shapes=tuple(output.source_shape for output in model.outputs),
        preprocessing=model.preprocessing.model_dump() if model.preprocessing else None,
        classes=model.classes,
        layers=layers,
        weights=sum(layer.weights for layer in layers),
        weight_bytes=sum(layer.weight_bytes for layer in layers),
        products=by_bits.total(),
        products_by_bits={f"W{w}A{a}": count for (w, a), count in sorted(by_bits.items())},
        binary_products=sum(w * a * count for (w, a), count in by_bits.items()),
        host=_host(model),
        sha256=model.digest,
    )


def _host(model: Model) -> HostSummary | None:
    head = model.detector
    if head is None:
        return None
    sizes = [math.prod(output.source_shape) for output in model.outputs]
    if isinstance(head, DefaultBoxes):
        return HostSummary(head.kind, "box decoding and NMS", sum(sizes[len(head.ratios) :]) // 4)
    steps = f"{head.proposals} proposals, RoI pooling, the region head and NMS"
    return HostSummary(head.kind, steps, sizes[1], head.weights, head.weights * head.proposals)


def _layer(model: Model, layer: Layer) -> LayerSummary:
    source, first, *_ = types = layer.stage_types(model.types)
    weights = layer.gather.weights if isinstance(layer.gather, Conv) else None
    sums = isinstance(layer.gather, Conv | SumPool | Resample)
    return LayerSummary(
        name=layer.name,
        reads=layer.reads,
        ops=tuple(describe(op, source.shape) for op in layer.ops),
        shape=types[-1].shape,
        input_encoding=str(source.encoding),
        input_bits=source.encoding.bits,
        output_encoding=str(types[-1].encoding),
        output_bits=types[-1].encoding.bits,
        weight_encoding=str(weights.encoding) if weights else None,
        weight_bits=weights.encoding.bits if weights else None,
        accumulator_bits=1 + max(first.high, ~first.low).bit_length() if sums else None,
        weights=weights.shape[0] * weights.terms if weights else 0,
        weight_bytes=weights.planes.nbytes if weights else 0,
        products=model.products(layer),
    )


def describe(op: Op, source: tuple[int, int, int]) -> str:
    """Describe an op in a few words, given the shape of its layer's source."""
    match op:
        case Conv() if op.kernel == source[1:] and not any(op.padding) and op.groups == 1:
            return "dense"
        case Conv():
            dilation = f" dilation {_pair(op.dilation)}" * (op.dilation != (1, 1))
            return f"conv {_window(op)}{dilation}" + f" groups {op.groups}" * (op.groups > 1)
        case SumPool():
            return f"sum pool {_window(op)}"
        case MaxPool():
            return f"max pool {_window(op)}"
        case Add():
            return f"add {op.other}"
        case Multiply():
            return f"multiply {op.other}"
        case Select():
            return f"join {', '.join(op.others)}" if op.others else "select"
        case DepthToSpace() | SpaceToDepth():
            return f"{op.op.replace('_', ' ')} {_pair(op.block)}"
        case Resample():
            return f"resample {op.axis}"
        case Affine() | Flatten() | Lookup() | Ternarize() | Threshold():
            return type(op).__name__.lower()
        case _:
            assert_never(op)


def _window(op: Conv | SumPool | MaxPool) -> str:
    return f"{op.kernel[0]}×{op.kernel[1]}" + f"/{_pair(op.stride)}" * (op.stride != (1, 1))


def _pair(pair: tuple[int, int]) -> str:
    return str(pair[0]) if pair[0] == pair[1] else f"{pair[0]},{pair[1]}"
