"""The graph of quantizers and float steps that every front end lowers to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

from bitmill.errors import BitmillError
from bitmill.fold.steps import Column, Floats, Step
from bitmill.model import Encoding, MaxPool, SumPool
from bitmill.model.ops import Padding, Pair
from bitmill.record import first_problem

Shape = tuple[int, int, int]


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
    """A window's sum over its size. With a 1×1 window it only pads with zeros."""

    window: SumPool


@dataclass(frozen=True)
class SampleTernary:
    """+1 above Δ, -1 below -Δ, else 0, where Δ is `ratio` times one sample's mean magnitude."""

    ratio: float


class Sum:
    """Two tensors, added."""


class Features:
    """Makes each element a channel, for a step that treats each in its own way."""


@dataclass(frozen=True, eq=False)
class Observed:
    """What calibration saw in each channel."""

    low: Column
    high: Column
    mean: Column

    @property
    def peaks(self) -> Column:
        return np.maximum(-self.low, self.high)


Operation = Source | Step | Convolution | Average | MaxPool | SampleTernary | Sum | Features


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


@dataclass(frozen=True)
class Result:
    """One of the network's outputs; the fields are those of `bitmill.model.Output`."""

    node: Node
    shape: tuple[int, ...]
    channels_last: bool = False
    activation: Literal["none", "softmax", "log_softmax"] = "none"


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


@contextmanager
def blame(noun: str, name: str) -> Iterator[None]:
    """Turn a failed `require` into a message about the user's own layer."""
    try:
        yield
    except ValueError as error:
        cause = first_problem(error) if isinstance(error, pydantic.ValidationError) else error
        raise BitmillError(f"{noun} '{name}' cannot be deployed: {cause}.") from error
