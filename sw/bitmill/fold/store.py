"""The layers made so far, and the ways to store a value's integers without rounding them."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bitmill.fold.claims import Claims
from bitmill.fold.float_steps import Column, Linear, column
from bitmill.fold.staircase import narrowest
from bitmill.fold.value import Value, moved_pool
from bitmill.model import (
    ACCUMULATOR,
    INPUT,
    WIDE,
    Add,
    Affine,
    Encoding,
    Layer,
    Multiply,
    Select,
    TensorType,
)

_STAGES = ("gather", "affine", "add", "quantize", "pool")


class Store:
    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}
        self.claims = Claims()
        self._names_by_content: dict[bytes, str] = {}

    def commit(self, value: Value) -> Value:
        """End the value's layer. One that equals an earlier layer is not computed twice."""
        layer = value.layer
        if not layer.ops:
            return value
        content = _fingerprint(layer)
        if content not in self._names_by_content:
            name, copies = layer.name, 1
            while name in self.layers or name == INPUT:
                copies += 1
                name = f"{layer.name}_{copies}"
            self._names_by_content[content] = name
            self.layers[name] = layer.model_copy(update={"name": name})
        return replace(value, layer=Layer(name=layer.name, source=self._names_by_content[content]))

    def open(self, value: Value, stage: str, name: str) -> Value:
        """Return the value in a layer that can still take `stage`. A new layer is called `name`."""
        if any(getattr(value.layer, later) for later in _STAGES[_STAGES.index(stage) :]):
            value = self.commit(value)
        if not value.layer.ops:
            value = replace(value, layer=Layer(name=name, source=value.layer.source))
        return value

    def append(
        self, value: Value, name: str, bounds: tuple[int, int] | None = None, **stage: Any
    ) -> Value:
        """Return the value after one more op, fused into its layer if the order of
        stages allows.
        """
        return self.open(value, *stage, name).extended(bounds, **stage)  # type: ignore[call-arg]

    def add(self, value: Value, other: Value, name: str) -> Value:
        """Return the sum of two values' integers."""
        op = Add(other=self.commit(other).layer.source)
        value = self.open(value, "add", name)
        low, high = np.add(value.bounds, other.bounds).clip(WIDE.low, WIDE.high).tolist()
        layer = value.layer.model_copy(update={"add": op})
        return replace(
            value, layer=layer, type=op.result(value.type, other.type), bounds=(low, high)
        )

    def join(
        self, first: Value, others: Sequence[Value], name: str, op: Select | Multiply,
        bounds: tuple[int, int],
    ) -> Value:  # fmt: skip
        """Return a new layer whose first op reads several values, which have been committed."""
        layer = Layer(name=name, source=first.layer.source, gather=op)
        return Value(layer, op.result(first.type, *(x.type for x in others)), bounds, first.pending)

    def encode(self, value: Value, encoding: Encoding) -> Value:
        """Do as `hold` does, in an encoding that has all of the value's integers."""
        if value.type.encoding != ACCUMULATOR or encoding == WIDE:
            value = self.hold(value)
        if value.type.encoding != encoding:
            op = whole_affine(value, column(1), column(0), encoding, *value.clipped().bounds)
            value = self.append(value, value.node.name, affine=op)
        return self.hold(value)

    def hold(self, value: Value, narrow: bool = False) -> Value:
        """Return the same integers, clipped and pooled, as a tensor that a layer can read.

        The other steps stay pending. `can_hold` must be true.
        """
        (low, high), name = value.clipped().bounds, value.node.name
        add, tighter = value.layer.add, (low, high) != value.bounds
        if tighter and add is not None and value.layer.ops[-1] is add:
            add = Add(other=add.other, low=low, high=high)
            value = replace(
                value,
                layer=value.layer.model_copy(update={"add": add}),
                type=TensorType(value.type.shape, WIDE, low, high),
                bounds=(low, high),
            )
            tighter = False
        encoding = value.type.encoding
        if tighter or encoding == ACCUMULATOR or (narrow and not encoding.narrow):
            encoding = (narrowest(low, high) if narrow else None) or WIDE
            op = whole_affine(value, column(1), column(0), encoding, low, high)
            value = self.append(value, name, affine=op)
        if (at := value.pool_at) is not None:
            node = value.pending[at]
            pool = moved_pool(node, value.direction(slice(at)))
            value = self.append(value, node.name, value.bounds, pool=pool)
            # The node stays, as a step that does nothing, for its name and what was observed.
            pooled = replace(node, op=Linear.of())
            # The source has no tensors like the earlier steps' results, now that those are pooled.
            earlier = (replace(step, key=object()) for step in value.pending[:at])
            value = replace(value, pending=(*earlier, pooled, *value.pending[at + 1 :]))
        return value


def can_hold(value: Value, narrow: bool = False) -> bool:
    """Return whether the integers fit 16 bits, or 8, and a pending pool can be done on them."""
    low, high = value.clipped().bounds
    fits = WIDE.low <= low and high <= WIDE.high
    if narrow:
        fits = value.type.encoding.narrow or narrowest(low, high) is not None
    return fits and (value.pool_at is None or bool(value.direction(slice(value.pool_at)).all()))


def whole_affine(
    value: Value, factor: Column, term: Column, encoding: Encoding, low: int, high: int
) -> Affine:
    """Return ``clip(x * factor + term, low, high)`` for whole numbers, which needs no rounding."""
    zero = np.zeros(value.type.channels)
    factor, term = zero + factor.ravel(), zero + term.ravel()
    return Affine(
        offset=zero, pre_shift=zero, positive=factor, negative=factor, bias=term,
        shift=0, encoding=encoding, low=low, high=high,
    )  # fmt: skip


def _fingerprint(layer: Layer) -> bytes:
    tensors: dict[str, Any] = {}
    state = hashlib.sha256(layer.model_dump_json(context=tensors, exclude={"name"}).encode())
    for tensor in tensors.values():
        state.update(tensor.data)
    return state.digest()
