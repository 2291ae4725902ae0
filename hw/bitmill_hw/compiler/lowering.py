"""From a model's layers to passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bitmill.errors import BitmillError
from bitmill.model import (
    ACCUMULATOR,
    INPUT,
    WIDE,
    Add,
    Affine,
    Conv,
    Encoding,
    Flatten,
    Layer,
    Lookup,
    MaxPool,
    Model,
    SumPool,
    TensorType,
    Ternarize,
    Threshold,
    Weights,
    unsigned,
)  # fmt: skip
from bitmill_hw import cycles
from bitmill_hw.compiler.bundling import bundle_layer, bundle_sizes, tiles_exactly
from bitmill_hw.compiler.passes import Pass, Window
from bitmill_hw.compiler.strips import Split, splits
from bitmill_hw.compiler.tensors import Tensor
from bitmill_hw.design import Design
from bitmill_hw.isa import Finish


@dataclass(frozen=True)
class Lowered:
    passes: Sequence[Pass]
    tensors: dict[str, Tensor]
    """The input and the layers, by name."""

    @cached_property
    def array_cycles(self) -> int:
        """For a batch, if nothing waited for a transfer."""
        return sum(map(cycles.pass_cycles, self.passes))

    @property
    def activation_words(self) -> int:
        """The most that one pass touches."""
        return max(sum(x.words for x in {*step.reads, step.target}) for step in self.passes)


def lowerings(model: Model, design: Design) -> list[Lowered]:
    """The ways to compute `model`, fastest first, whether or not the design has their units."""
    for layer in model.layers:
        known = isinstance(layer.gather, Conv | SumPool | Flatten | None)
        pads = isinstance(layer.gather, Conv) and layer.gather.pad_value
        if not known or isinstance(layer.quantize, Lookup) or pads:
            raise BitmillError(f"the accelerator cannot run the ops of layer '{layer.name}'.")
    packed = _packs(model, design)
    choices = [dict.fromkeys(model.types, 1)]
    if (sizes := bundle_sizes(model, design, packed)) not in choices:
        choices.append(sizes)
    ways = []
    for sizes in choices:
        lowering = _Lowering(design, Tensor.coded(design, INPUT, model.input.type, packed=packed))
        for layer in model.layers:
            lowering.add_layer(*bundle_layer(layer, model, sizes), sizes[layer.name])
        ways.append(Lowered(lowering.passes, lowering.tensors))
    if design.split:
        ways += [_in_strips(way, cut) for way in ways for cut in splits(way.passes, design.strips)]
    return sorted(ways, key=lambda way: way.array_cycles)


def _in_strips(whole: Lowered, split: Split) -> Lowered:
    parted = {tensor: replace(tensor, strip=rows) for tensor, rows in split.strips.items()}
    passes = [
        replace(
            step,
            source=parted[step.source],
            target=parted[step.target],
            addend=step.addend and parted[step.addend],
        )
        for step in whole.passes[: split.count]
    ]
    # Each layer joins its own inputs, so that it can also run alone.
    joined = set()
    from_affines = {step.target for step in whole.passes if step.finish == Finish.AFFINE}
    for step in whole.passes[split.count :]:
        for tensor in (read.storage for read in step.reads):
            if tensor in parted and (step.layer, tensor) not in joined:
                joined.add((step.layer, tensor))
                copy = _copy(tensor.type, by_affine=tensor in from_affines)
                passes.append(_pass(step.layer, _Sums.of(parted[tensor]), tensor, copy))
        passes.append(step)
    return Lowered(passes, {name: parted.get(x, x) for name, x in whole.tensors.items()})


def packable_reader(model: Model) -> Conv | None:
    """The convolution that reads the input, if lane packing can serve it."""
    readers = [layer for layer in model.layers if INPUT in layer.reads]
    conv = readers[0].gather
    if len(readers) > 1 or readers[0].reads.count(INPUT) > 1 or readers[0].source != INPUT:
        return None
    if not isinstance(conv, Conv) or conv.groups > 1 or conv.kernel == (1, 1):
        return None
    return None if any(conv.padding) and model.input.encoding.step == 2 else conv


def _packs(model: Model, design: Design) -> bool:
    conv, packer = packable_reader(model), design.packer
    return (
        conv is not None
        and packer is not None
        and model.input.shape[0] <= packer.channels
        and model.input.encoding.bits <= packer.bits
        and math.prod(conv.kernel) <= packer.taps * packer.words
    )


def _identity(channels: int, encoding: Encoding, low: int, high: int) -> Affine:
    zeros, ones = np.zeros(channels, int), np.ones(channels, int)
    return Affine(
        offset=zeros, pre_shift=zeros, positive=ones, negative=ones, bias=zeros, shift=0,
        encoding=encoding, low=low, high=high,
    )  # fmt: skip


def _copy(x: TensorType, by_affine: bool = False) -> Threshold | Affine:
    """An op that changes nothing. Narrow codes can do without the affine unit, more slowly."""
    encoding = x.encoding
    if encoding.step == 1 and (by_affine or encoding.bits > 4):
        return _identity(x.channels, encoding, x.low, x.high)
    levels = np.tile(encoding.low + encoding.step * np.arange(1, encoding.count), (x.channels, 1))
    base = np.zeros(x.channels, int)
    return Threshold(encoding=encoding, base=base, levels=levels, steps=np.ones_like(levels))


@dataclass(frozen=True)
class _Sums:
    """Values on their way out of the array, before a finish stores them."""

    source: Tensor
    type: TensorType
    window: Window = Window()  # noqa: RUF009
    conv: Conv | None = None
    addend: Tensor | None = None

    @classmethod
    def of(cls, stored: Tensor) -> "_Sums":
        return cls(stored, stored.type)


def _pass(
    layer: str,
    sums: _Sums,
    target: Tensor,
    op: Threshold | Affine | None,
    pool: MaxPool | None = None,
) -> Pass:
    bare = Pass(
        layer, sums.source, target, Finish.BARE, sums.window, sums.conv, sums.addend, pool=pool
    )
    if isinstance(op, Threshold):
        return replace(bare, finish=Finish.THRESHOLD, threshold=op)
    return replace(bare, finish=Finish.AFFINE, affine=op) if op else bare


class _Lowering:
    def __init__(self, design: Design, given: Tensor) -> None:
        self.design = design
        self.passes: list[Pass] = []
        self.tensors = {INPUT: given}

    def add_layer(self, layer: Layer, gathered: TensorType, bundle: int) -> None:
        self._layer, self._bundle = layer.name, bundle
        assert isinstance(layer.gather, Conv | SumPool | Flatten | None)
        sums = self._gather(self.tensors[layer.source], layer.gather, gathered)
        steps: list[Any] = [op for op in (layer.affine, layer.add, layer.quantize) if op]
        if isinstance(layer.quantize, Ternarize):
            result = self._ternarize(sums.source, layer.affine, layer.quantize)
        elif sums.type.encoding == ACCUMULATOR and not steps:
            result = self._bare(sums)
        else:
            pool = layer.pool
            # Pooling a stored tensor recomputes nothing, whatever its window.
            stored = not layer.gather or isinstance(layer.gather, Flatten)
            fused = pool is not None and (tiles_exactly(pool) or (stored and not layer.add))
            for step in steps or [_copy(sums.type)]:
                last = not steps or step is steps[-1]
                if isinstance(step, Add):
                    sums, step = self._add(sums.source, step)
                result = self._finish(sums, step, pool if fused and last else None)
                sums = _Sums.of(result)
            if pool and not fused:
                result = self._pool(result, pool)
        self.tensors[layer.name] = result

    def _gather(
        self, source: Tensor, op: Conv | SumPool | Flatten | None, result: TensorType
    ) -> _Sums:
        if op is None:
            return _Sums.of(source)
        if isinstance(op, Flatten):
            view = source.flattened(self._name())
            return _Sums.of(view)
        if isinstance(op, SumPool):
            return _Sums(source, result, Window(op.kernel, op.stride, op.padding))
        if op.groups > 1 or any(op.padding):
            source = self._in_order(source)
        window = Window(op.kernel, op.stride, op.padding, op.dilation)
        return _Sums(source, result, window, op)

    def _add(self, x: Tensor, op: Add) -> tuple[_Sums, Affine]:
        other = self.tensors[op.other]
        result = op.result(x.type, other.type)
        if not np.array_equal(x.places, other.places):
            x, other = self._in_order(x), self._in_order(other)
        x, other = self._widen(x), self._widen(other)
        total = TensorType(x.type.shape, ACCUMULATOR, 2 * WIDE.low, 2 * WIDE.high)
        return _Sums(x, total, addend=other), _identity(
            total.channels, WIDE, result.low, result.high
        )

    def _pool(self, x: Tensor, pool: MaxPool) -> Tensor:
        parts = [pool]
        if self.design.backing and x.words > self.design.activation_words // 2:
            # Pooling along each row as it is made leaves less to send off chip and fetch again.
            (ky, kx), (sy, sx), (top, left, bottom, right) = pool.kernel, pool.stride, pool.padding
            parts = [
                MaxPool(
                    kernel=(1, kx),
                    stride=(1, sx),
                    padding=(0, left, 0, right),
                    minimum=pool.minimum,
                ),
                MaxPool(
                    kernel=(ky, 1),
                    stride=(sy, 1),
                    padding=(top, 0, bottom, 0),
                    minimum=pool.minimum,
                ),
            ]
        for part in parts:
            x = self._finish(_Sums.of(x), _copy(x.type), part)
        return x

    def _widen(self, x: Tensor) -> Tensor:
        if x.type.encoding == WIDE:
            return x
        op = _identity(x.type.channels, WIDE, x.type.low, x.type.high)
        return self._finish(_Sums.of(x), op)

    def _in_order(self, x: Tensor) -> Tensor:
        """Close the gaps that a flatten left between channels, for the few ops that mind them."""
        if x.slots is None:
            return x
        eye = np.eye(x.type.channels, dtype=np.int8)[:, :, None, None]
        conv = Conv(weights=Weights.pack(eye, unsigned(1)))
        return self._finish(_Sums(x, x.type, conv=conv), _copy(x.type))

    def _ternarize(self, x: Tensor, affine: Affine | None, op: Ternarize) -> Tensor:
        affine = affine or _identity(x.type.channels, WIDE, x.type.low, x.type.high)
        if op.multiplier >> op.shift:
            # Δ is at least the whole sum, which no value exceeds. The Δ unit multiplies by less.
            affine, op = _identity(x.type.channels, WIDE, 0, 0), Ternarize(multiplier=0, shift=0)
        target = Tensor.coded(
            self.design, self._name(), op.result(x.type), slots=x.slots, bundle=self._bundle
        )
        for finish in Finish.MEASURE, Finish.TERNARIZE:
            self.passes.append(Pass(self._layer, x, target, finish, affine=affine, ternarize=op))
        return target

    def _bare(self, sums: _Sums) -> Tensor:
        first = _pass(self._layer, sums, sums.source, None)
        gain, x = first.arithmetic.gain, sums.type
        planes = max(1, (2 * (x.high - x.low) // gain).bit_length())
        slots = None if sums.conv else sums.source.slots
        target = Tensor(
            self.design, self._name(), x, gain, x.low, planes, slots=slots, bundle=self._bundle
        )
        self.passes.append(replace(first, target=target))
        return target

    def _finish(self, sums: _Sums, op: Threshold | Affine, pool: MaxPool | None = None) -> Tensor:
        result = op.result(sums.type)
        slots = None if sums.conv else sums.source.slots
        target = Tensor.coded(
            self.design,
            self._name(),
            pool.result(result) if pool else result,
            slots=slots,
            bundle=self._bundle,
        )
        self.passes.append(_pass(self._layer, sums, target, op, pool))
        return target

    def _name(self) -> str:
        return f"{self._layer}#{len(self.passes)}"
