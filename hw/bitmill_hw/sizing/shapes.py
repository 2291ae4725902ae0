"""The few numbers that a search varies, and the design that they make for some models."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

from bitmill_hw.budget import Budget
from bitmill_hw.compiler import limits
from bitmill_hw.compiler.tasks import Task
from bitmill_hw.design import Design
from bitmill_hw.frame import MAX_WORDS, TENSOR_MEMORIES, Array, Memory
from bitmill_hw.units.bit_array import BitCore
from bitmill_hw.units.byte_array import BYTE, ByteCore
from bitmill_hw.units.scaler import Scaler
from bitmill_hw.units.threshold import Thresholds
from bitmill_hw.units.transfer import Format, Transfers
from bitmill_hw.units.unit import Unit

_LONGEST_EXTENT = 29
_ALL_DEPTHS = {memory.key: MAX_WORDS for memory in Memory if memory != Memory.BACKING}


class Shape(NamedTuple):
    rows: int = 1
    channels: int = 1
    columns: int = 1
    groups: int = 1
    group_lanes: int = 2
    byte_columns: int = 1
    byte_lanes: int = 1
    concurrent: bool = False
    comparators: int = 1
    byte_limit: float = 0
    narrowest: int = 0
    """How the models are lowered: see `choices.on_bytes`, and `Choices`."""

    @property
    def array(self) -> Array:
        return Array.model_construct(
            rows=self.rows, columns=self.columns, lanes=self.groups * self.group_lanes
        )

    @property
    def slot(self) -> tuple[int, int]:
        return self.rows, self.channels

    @property
    def kind(self) -> tuple[int, int, float]:
        """Shapes of one kind lay a model's tensors out alike."""
        return self.rows, self.channels, self.byte_limit

    @property
    def weight_word(self) -> int:
        """The bits that the bit array reads in a cycle."""
        return self.columns * self.groups * self.group_lanes

    @property
    def frame(self) -> "Shape":
        """A frame with only what decides how a model fits the memories: the finisher and the bit
        array.
        """
        return Shape(self.rows, self.channels, self.columns, self.groups, self.group_lanes)


def every_format(channels: int, bus_bits: int) -> Transfers:
    """Return every format that a compiler could ask for.

    A design keeps those that its models use.
    """
    sizes = product(TENSOR_MEMORIES, (1, 2, 4, 8, 16, 32), (1, 2, 3, 4, 8, 16, 32, 64))
    formats = tuple(
        Format(x.key, bits, count)
        for x, bits, count in sizes
        if count <= channels and bits * count <= bus_bits
    )
    return Transfers.model_construct(loads=formats, stores=formats)


def draft(shape: Shape, budget: Budget, **fields: Any) -> Design:
    """Return an unchecked design of a shape. Without `fields`, it is only good for timing steps."""
    byte = ByteCore.model_construct(
        columns=shape.byte_columns,
        lanes=shape.byte_lanes,
        weight_bits=BYTE,
        accumulator_bits=1,
        low_bits=0,
        paired=False,
        concurrent=shape.concurrent,
    )
    defaults: dict[str, Any] = {
        "array": shape.array,
        "family": budget.family,
        "bus_bits": budget.bus_bits,
        "channels": shape.channels,
        "extent_bits": _LONGEST_EXTENT,
        "span_bits": _LONGEST_EXTENT,
        "rings": True,
        "depths": _ALL_DEPTHS,
        "in_luts": (),
        "backing": budget.backing,
        "byte_core": byte,
        "bit_core": BitCore.model_construct(
            groups=shape.groups, activation_bits=1, weight_bits=1, accumulator_bits=1, low_bits=0
        ),
        "thresholds": Thresholds.model_construct(
            comparators=shape.comparators, bits=1, code_bits=1, levels=1, pool_bits=0
        ),
        "scaler": Scaler.model_construct(bits=2, shift=0),
        "transfers": Transfers(),
    }
    return Design.model_construct(**(defaults | fields))


def widest(needs: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the units and widths that meet all of some needs."""
    merged: dict[str, Any] = {}
    for need in needs:
        for name, value in need.items():
            have = merged.get(name, value)
            merged[name] = have.widest(value) if isinstance(value, Unit) else max(have, value)
    return merged


def task_needs(tasks: Sequence[Task]) -> dict[str, Any]:
    return widest(task.needs() | limits.widths(task.step, task.design.rows) for task in tasks)


def equipped(shape: Shape, budget: Budget, needs: dict[str, Any], **fields: Any) -> Design:
    """Return a draft with just the units that are needed."""
    units = {"bit_core": None, "byte_core": None, "thresholds": None} | needs
    if byte := units["byte_core"]:
        pairs = budget.family == "xc7" and byte.lanes == 1 and 1 < byte.weight_bits <= BYTE
        alone = not (units["bit_core"] or units.get("vector_core"))
        choices = {
            "paired": pairs and shape.channels > 1,
            "concurrent": shape.concurrent and not alone,
        }
        units["byte_core"] = byte.model_copy(update=choices)
    if thresholds := units["thresholds"]:
        units["thresholds"] = thresholds.model_copy(update={"comparators": shape.comparators})
    return draft(shape, budget, **units, **fields)
