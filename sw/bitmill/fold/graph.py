"""The graph of quantizers and float steps that every front end lowers to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from bitmill.fold.float_steps import Column, Floats, Step
from bitmill.model import FILL, DepthToSpace, Encoding, MaxPool, Rounding, SpaceToDepth, SumPool
from bitmill.model.ops import Padding, Pair

Shape = tuple[int, int, int]
Activation = Literal["none", "softmax", "log_softmax", "sigmoid", "relu"]


@dataclass(frozen=True)
class Source:
    """The network's input."""

    shape: tuple[int, ...]
    """One sample, as the source network takes it."""
    channels_last: bool = False


@dataclass(frozen=True, eq=False)
class Convolution:
    """A convolution or a dense layer, without its bias."""

    weights: NDArray[Any]
    """``[filter, channel, y, x]``: values of `encoding` or, without one, floats."""
    encoding: Encoding | None = None
    scale: Column = field(default_factory=lambda: np.ones((1, 1)))
    """What each filter's weights are multiplied by."""
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1


@dataclass(frozen=True)
class Average:
    """A window's sum over its size."""

    window: SumPool


@dataclass(frozen=True, eq=False)
class Blend:
    """Weighted sums along the rows (axis 1) or the columns (axis 2)."""

    axis: int
    matrix: NDArray[np.float64]
    """``[result, place]``."""


@dataclass(frozen=True, eq=False)
class Pick:
    """Joins its inputs' channels and picks along each axis, as `bitmill.model.Select` does."""

    channels: NDArray[np.int64] | None = None
    rows: NDArray[np.int64] | None = None
    columns: NDArray[np.int64] | None = None
    fill: Column = field(default_factory=lambda: np.zeros((1, 1)))

    @classmethod
    def of(cls, axes: Sequence[NDArray[np.int64]], shape: Sequence[int], fill: Column) -> Self:
        """Make one, without the indices of the axes that are kept as they are."""
        pairs = zip(axes, shape, strict=True)
        channels, rows, columns = (None if np.array_equal(a, np.arange(n)) else a for a, n in pairs)
        return cls(channels, rows, columns, fill)

    @property
    def joins(self) -> bool:
        """Whether it is a concatenation and no more."""
        return self.channels is None and self.rows is None and self.columns is None

    @property
    def fills(self) -> bool:
        return any(a is not None and FILL in a for a in (self.channels, self.rows, self.columns))

    def margins(self, node: "Node") -> Padding | None:
        """Return what it adds on each side, if all that it does in `node` is to pad rows and
        columns.
        """
        if self.channels is not None or len(node.inputs) > 1:
            return None
        sides = []
        for places, size in zip((self.rows, self.columns), node.inputs[0].shape[1:], strict=True):
            places = np.arange(size) if places is None else places
            before = int((places != FILL).argmax())
            sides.append((before, len(places) - size - before))
            if (
                sides[-1][1] < 0
                or (places != np.pad(np.arange(size), sides[-1], constant_values=FILL)).any()
            ):
                return None
        return sides[0][0], sides[1][0], sides[0][1], sides[1][1]


@dataclass(frozen=True)
class SampleTernary:
    """+1 above Δ, -1 below -Δ, else 0, where Δ is `ratio` times one sample's mean magnitude."""

    ratio: float


class Sum:
    """Two tensors, added."""

    apply = np.add


class Product:
    """Two tensors, multiplied. The second may have just one value a channel."""

    apply = np.multiply


@dataclass(frozen=True, eq=False)
class Formula:
    """Any function that treats each element alone, of tensors that are all made so from one."""

    apply: Callable[..., Floats]
    """Takes and gives ``[channel, k]``. One row stands for the same values in every channel."""


class Features:
    """Makes each element a channel, for a step that treats each in its own way."""


@dataclass(frozen=True, eq=False)
class Observed:
    """What calibration saw in each channel."""

    low: Column
    high: Column
    mean: Column
    reach: Column
    """The magnitude that 8 bits should span, if each channel may have its own scale."""
    shared_reach: Column
    """The same, if all must share one."""
    gain: Column
    """Roughly how much noise in the channel moves the network's outputs."""
    zeros: Column
    """The share of values that are exactly 0, counted only where a `Formula` reads them."""

    @classmethod
    def of(cls, low: Column, high: Column, mean: Column, zeros: Column | float = 0) -> Self:
        reach = np.full_like(low, max(-low.min(), high.max()))
        return cls(low, high, mean, reach, reach, np.ones_like(low), np.zeros_like(low) + zeros)

    @property
    def peaks(self) -> Column:
        return np.maximum(-self.low, self.high)

    def taken(self, channels: NDArray[np.int64]) -> "Observed":
        return Observed(*(numbers[channels] for numbers in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Twin:
    """Where the source has the values of a step that was moved: after the move, in `node`."""

    node: "Node"
    index: NDArray[np.int64]
    """For each element, its number in `node`, or `FILL` if the move drops it."""
    channels: NDArray[np.int64]

    @property
    def origin(self) -> "Node":
        """The node that the front end made, which may lie beyond several moves."""
        return self.node.twin.origin if self.node.twin else self.node

    @property
    def observed(self) -> Observed | None:
        seen = self.node.twin.observed if self.node.twin else self.node.observed
        return seen and seen.taken(self.channels)

    def pull(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the moved step's values, from a batch of those of `origin`.

        Dropped ones are NaN.
        """
        values = self.node.twin.pull(values) if self.node.twin else values
        return np.where(self.index == FILL, np.nan, values.reshape(len(values), -1)[:, self.index])


Move = Pick | DepthToSpace | SpaceToDepth
Operation = (
    Source | Step | Formula | Convolution | Average | MaxPool | Blend | SampleTernary | Sum
    | Product | Features | Move
)  # fmt: skip


@dataclass(eq=False)
class Node:
    name: str
    """What the user calls it."""
    op: Operation
    inputs: tuple["Node", ...]
    shape: Shape
    observed: Observed | None = None
    examples: Floats | None = None
    """Its values for a few calibration samples, as NCHW, if a plain layer can use them."""
    twin: Twin | None = None
    key: object = field(default_factory=object)
    """Shared by the copies of a node that stand for the same tensor of the source."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def root(self) -> "Node":
        """The earliest node of which this one is a function that treats each element alone."""
        elementwise = isinstance(self.op, Step | Formula | Sum | Product)
        roots = {operand.root for operand in self.inputs} if elementwise else set()
        return roots.pop() if len(roots) == 1 else self


@dataclass(frozen=True)
class Result:
    """One of the network's outputs; the fields are those of `bitmill.model.Output`."""

    node: Node
    shape: tuple[int, ...]
    channels_last: bool = False
    activation: Activation = "none"
    axis: int | None = None
    rounding: Rounding | None = None


@dataclass
class Graph:
    noun: str
    """What messages call a node: "layer" or "node"."""
    nodes: list[Node]
    """The source first, and each after its inputs. All lead to a result."""
    results: list[Result]
    calibrated: bool = False
    """Whether nodes were observed. If not, whatever cannot be folded exactly is refused."""
    pixels: tuple[Column, Column] | None = None
    """A step and an origin, if each input is ``step * pixel + origin`` for an 8-bit pixel."""
    rewritten: bool = False
    """Whether a fold has already simplified it."""

    def prune(self) -> None:
        """Drop the nodes that lead to no result."""
        live = {result.node for result in self.results}
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.inputs)
        self.nodes = [node for node in self.nodes if node in live]
