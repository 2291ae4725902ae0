"""Lowering a model's layers to steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, assert_never

import numpy as np

from bitmill.model import (
    INPUT,
    Conv,
    DepthToSpace,
    Flatten,
    Layer,
    MaxPool,
    Model,
    Multiply,
    Resample,
    Select,
    SpaceToDepth,
    SumPool,
    TensorType,
    Ternarize,
    Threshold,
)
from bitmill_hw.compiler import axes, moves, pools
from bitmill_hw.compiler.steps import Filters, Run, Step, Tensor
from bitmill_hw.frame import Memory
from bitmill_hw.units.core import Combine


@dataclass(frozen=True)
class Choices:
    """What may differ between two lowerings of a model."""

    rows: int
    channels: int
    """Of the design's slots."""
    on_bytes: frozenset[str]
    """The convolutions that run on the byte array. The others run on the bit array."""
    narrowest: int = 0
    """A strided step with a result no wider than this gets its source laid out anew, so that the
    steps before it need not share out their pixels as coarsely as it does."""
    whole_maps: bool = True
    """Whether a small global pool has its whole map on chip, so that the rows share the work."""


def is_depthwise(conv: Conv) -> bool:
    return conv.groups > 1 and conv.weights.shape[:2] == (conv.groups, 1)


def _is_dense(layer: Layer, source: TensorType) -> bool:
    conv = layer.gather
    whole = isinstance(conv, Conv) and conv.kernel == source.shape[1:] and conv.groups == 1
    return whole and isinstance(conv, Conv) and not any(conv.padding)


def flat_input(model: Model) -> bool:
    """Return whether only dense layers read the input, which can then be one pixel, in raster
    order.
    """
    readers = [layer for layer in model.layers if INPUT in layer.reads]
    return all(INPUT not in x.reads[1:] and _is_dense(x, model.input.type) for x in readers)


def takes_batches(model: Model) -> bool:
    """Return whether its samples can be the pixels of a line, as a multilayer perceptron's can."""

    def pointwise(layer: Layer) -> bool:
        gathers = layer.gather is None or _is_dense(layer, model.types[layer.source])
        return gathers and not layer.pool and not isinstance(layer.quantize, Ternarize)

    return flat_input(model) and len(model.outputs) == 1 and all(map(pointwise, model.layers))


class Lowering:
    """Turns layers into steps, one after another."""

    def __init__(self, model: Model, choices: Choices, batch: int) -> None:
        self._model, self._choices, self._batch = model, choices, batch
        self._flat, kind = flat_input(model), model.input.type
        self.steps: list[Step] = []
        kind = replace(kind, shape=(kind.size, 1, batch)) if self._flat else kind
        self.tensors = {INPUT: Tensor(INPUT, kind)}

    def _batched(self, kind: TensorType) -> TensorType:
        return replace(kind, shape=(kind.channels, 1, self._batch)) if self._batch > 1 else kind

    def add(self, layer: Layer) -> None:
        self._layer = layer.name
        kinds = [self._batched(kind) for kind in layer.stage_types(self._model.types)]
        source, gathered = self.tensors[layer.source], kinds[bool(layer.gather)]
        unpooled = Tensor(layer.name, kinds[-1 - bool(layer.pool)])
        finishes = layer.affine or layer.add or layer.quantize
        steps = self._gather(layer, source, gathered)
        if finishes and (
            len(steps) > 1 or steps[0].multiply or steps[0].channels != gathered.channels
        ):
            steps = [moves.copy(layer.name, self._emit(steps, Tensor(layer.name, gathered)))]
        step = steps[0]
        if finishes:
            step.affine, step.add, step.quantize = layer.affine, layer.add, layer.quantize
            step.other = self.tensors[layer.add.other] if layer.add else None
        if isinstance(layer.quantize, Ternarize):
            self._emit([replace(step, measures=True)], Tensor(layer.name, unpooled.type))
        result = Tensor(layer.name, kinds[-1])
        if layer.pool and self._fuses_pool(step, layer.pool):
            step.minimum = layer.pool.minimum
            step.rows, step.columns = (
                [axes.pooled(run, *pool)]
                for (run,), *pool in zip(
                    (step.rows, step.columns),
                    result.type.shape[1:],
                    layer.pool.kernel,
                    layer.pool.stride,
                    strict=True,
                )
            )
        elif layer.pool:
            pooled = self._emit(steps, unpooled) if layer.gather or finishes else source
            steps = [self._max_pool(pooled, layer.pool)]
        self.tensors[layer.name] = self._emit(steps, result)

    def _emit(self, steps: Sequence[Step], result: Tensor) -> Tensor:
        for step in steps:
            step.result = result
        self.steps += steps
        return result

    def _fuses_pool(self, step: Step, pool: MaxPool) -> bool:
        apart = all(size <= stride for size, stride in zip(pool.kernel, pool.stride, strict=True))
        plain = step.filters is not None and isinstance(step.quantize, Threshold) and not step.add
        return plain and apart and not any(pool.padding)

    def _gather(self, layer: Layer, source: Tensor, kind: TensorType) -> list[Step]:
        """Return the steps of a layer's first stage. It may emit others that they need first."""
        name, op, choices = layer.name, layer.gather, self._choices
        match op:
            case None:
                return [moves.copy(name, source)]
            case Conv():
                return [self._convolution(layer, op, source, kind)]
            case SumPool():
                return [self._sum_pool(source, op, kind)]
            case Resample():
                step, weights = moves.copy(name, source), list(map(tuple, op.weights.tolist()))
                step.sums, step.combine = kind, Combine.WEIGH
                setattr(
                    step,
                    "rows" if op.axis == "y" else "columns",
                    axes.runs(op.starts.tolist(), weights),
                )
                return [step]
            case Multiply():
                step = moves.copy(name, source)
                step.multiply, step.other = op, self.tensors[op.other]
                if step.other.type.shape != source.type.shape:
                    step.other = self._in_every_bank(step.other)
                return [step]
            case Select():
                parts = [source, *(self.tensors[other] for other in op.others)]
                first, steps = moves.select(name, op, parts, kind, choices.channels)
                self.steps += first
                return steps
            case Flatten() | SpaceToDepth() | DepthToSpace():
                return moves.rearrange(name, op, source, kind)
            case _:
                assert_never(op)

    def _sum_pool(self, source: Tensor, op: SumPool, kind: TensorType) -> Step:
        if not pools.is_tall(op):
            return self._windows(source, op, kind)
        shared = self._choices.whole_maps and self._choices.rows > 1
        if shared and pools.is_small_and_global(op, source.type):
            first, second = pools.columns_first(op)
        else:
            first, second = pools.split(op, source.type)
        step = self._windows(source, first, first.result(source.type))
        partial = Tensor(self._layer, step.sums)
        if partial.halves == 1:
            return self._windows(self._emit([step], partial), second, kind)
        steps, partial = pools.in_halves(step, first)
        halves = self._emit(steps, partial)
        return pools.joining_halves(self._windows(halves, second, kind), first)

    def _max_pool(self, source: Tensor, op: MaxPool) -> Step:
        if pools.is_tall(op):
            across, op = pools.split(op, source.type)
            step = self._maximum(source, across)
            source = self._emit([step], Tensor(self._layer, step.sums))
        return self._maximum(source, op)

    def _maximum(self, source: Tensor, op: MaxPool) -> Step:
        step = self._windows(source, op, op.result(source.type))
        step.combine, step.minimum = Combine.MAXIMUM, op.minimum
        return step

    def _in_every_bank(self, tensor: Tensor) -> Tensor:
        rows = self._choices.rows
        if rows == 1:
            return tensor
        step = moves.copy(self._layer, tensor)
        step.columns = [Run(bank, 1, 1, 0, 1) for bank in range(rows)]
        return self._emit(
            [step], Tensor(self._layer, replace(tensor.type, shape=(tensor.type.channels, 1, rows)))
        )

    def _windows(self, source: Tensor, op: Conv | SumPool | MaxPool, kind: TensorType) -> Step:
        dilation = op.dilation if isinstance(op, Conv) else (1, 1)
        geometry: Any = zip(
            kind.shape[1:], op.kernel, op.stride, op.padding, dilation, strict=False
        )
        rows, columns = ([axes.windows(*axis)] for axis in geometry)
        return Step(self._layer, source, source, kind, rows, columns)

    def _convolution(self, layer: Layer, conv: Conv, source: Tensor, kind: TensorType) -> Step:
        step, weights = self._windows(source, conv, kind), conv.weights
        step.filters = Filters(
            weights.shape, weights.encoding, conv.groups, conv.pad_value, weights.values
        )
        if self._batch > 1 or (self._flat and layer.source == INPUT):
            shape = weights.shape[0], weights.terms, 1, 1
            step.rows, step.columns = axes.whole(1), axes.whole(self._batch)
            step.filters = replace(
                step.filters,
                shape=shape,
                values=lambda: np.moveaxis(weights.values(), 1, 3).reshape(shape),
            )
        if is_depthwise(conv):
            step.combine = Combine.WEIGH
        else:
            step.memory = Memory.BYTES if layer.name in self._choices.on_bytes else Memory.CODES
        return step
