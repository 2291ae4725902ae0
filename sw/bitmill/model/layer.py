"""A layer: the ops that every back end may fuse, and the tensor that they store."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from bitmill.model.encoding import ACCUMULATOR, TensorType
from bitmill.model.moves import DepthToSpace, Flatten, Resample, Select, SpaceToDepth
from bitmill.model.ops import (
    Add,
    Affine,
    Conv,
    Lookup,
    MaxPool,
    Multiply,
    SumPool,
    Ternarize,
    Threshold,
)
from bitmill.support.record import Record, require

Gather = Conv | SumPool | Flatten | Select | DepthToSpace | SpaceToDepth | Resample | Multiply
Quantize = Threshold | Ternarize | Lookup
Op = Gather | Affine | Add | Quantize | MaxPool


def operands(op: Op) -> tuple[str, ...]:
    """Return the stored tensors that an op reads, besides the value that comes down its layer."""
    if isinstance(op, Select):
        return op.others
    return (op.other,) if isinstance(op, Add | Multiply) else ()


class Layer(Record):
    """Up to five stages, each optional, always in this order.

    A layer that ends in a bare sum holds int32. It can be an output, but no layer can read it.
    """

    name: str = Field(min_length=1)
    source: str
    """An earlier layer's name, or ``"input"``."""
    gather: Annotated[Gather, Field(discriminator="op")] | None = None
    affine: Affine | None = None
    add: Add | None = None
    quantize: Annotated[Quantize, Field(discriminator="op")] | None = None
    pool: MaxPool | None = None

    @property
    def ops(self) -> tuple[Op, ...]:
        stages = (self.gather, self.affine, self.add, self.quantize, self.pool)
        return tuple(op for op in stages if op is not None)

    @property
    def reads(self) -> tuple[str, ...]:
        """The stored tensors that it needs, its source first."""
        return (self.source, *(name for op in self.ops for name in operands(op)))

    def stage_types(self, stored: Mapping[str, TensorType]) -> list[TensorType]:
        """Return the source's type, then the type after each of `ops`."""
        require(self.ops, "it has no ops")
        if isinstance(self.quantize, Ternarize):
            require(
                not (self.gather or self.add or self.pool),
                "only an affine can share a layer with an input-dependent Δ",
            )
        for name in self.reads:
            require(name in stored, f"it reads '{name}', which no earlier layer stores")
            require(stored[name].encoding != ACCUMULATOR, f"it reads the bare sum '{name}'")
        types = [stored[self.source]]
        for op in self.ops:
            types.append(op.result(types[-1], *(stored[name] for name in operands(op))))
        return types
