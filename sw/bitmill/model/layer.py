"""A layer: the ops that every back end may fuse, and the tensor that they store."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from bitmill.model.encoding import ACCUMULATOR, TensorType
from bitmill.model.ops import Add, Affine, Conv, Flatten, MaxPool, SumPool, Ternarize, Threshold
from bitmill.record import Record, require

Op = Conv | SumPool | Flatten | Affine | Add | Threshold | Ternarize | MaxPool


class Layer(Record):
    """Up to five stages, each optional, always in this order.

    A layer that ends in a bare sum holds int32. It can be an output, but no layer can read it.
    """

    name: str = Field(min_length=1)
    source: str
    """An earlier layer's name, or ``"input"``."""
    gather: Annotated[Conv | SumPool | Flatten, Field(discriminator="op")] | None = None
    affine: Affine | None = None
    add: Add | None = None
    quantize: Annotated[Threshold | Ternarize, Field(discriminator="op")] | None = None
    pool: MaxPool | None = None

    @property
    def ops(self) -> tuple[Op, ...]:
        stages = (self.gather, self.affine, self.add, self.quantize, self.pool)
        return tuple(op for op in stages if op is not None)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.source, self.add.other) if self.add else (self.source,)

    def stage_types(self, stored: Mapping[str, TensorType]) -> list[TensorType]:
        """The source's type, then the type after each of `ops`."""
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
            x = types[-1]
            types.append(op.result(x, stored[op.other]) if isinstance(op, Add) else op.result(x))
        return types
