"""Float steps that treat each element alone, as the source network computes them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.model import Encoding

Floats = NDArray[np.float32]
Column = NDArray[np.float64]
"""``[channel, 1]``, or ``[1, 1]`` where all channels are alike."""


def column(values: ArrayLike) -> Column:
    return np.asarray(values, np.float64).reshape(-1, 1)


@dataclass(frozen=True, eq=False)
class Step:
    """A function that never falls, unless a subclass says so."""

    apply: Callable[[Floats], Floats]
    """The source's own float32 arithmetic, on ``[channel, k]``."""

    @property
    def direction(self) -> Column:
        """+1 where it never falls, -1 where it never rises, 0 where it turns."""
        return column(1)

    @property
    def turn(self) -> Column | float:
        """The input at which a channel that turns does so."""
        return 0.0

    def extremes(self, channels: int, low: float, high: float) -> Floats:
        """Return ``[channel, k]`` results, among which are the least and greatest for a range."""
        x = np.hstack(np.broadcast_arrays(np.full((channels, 1), low), self.turn, high))
        with np.errstate(over="ignore", under="ignore"):
            return self.apply(x.clip(low, high).astype(np.float32))

    def taken(self, channels: NDArray[np.int64], count: int) -> Self:
        """Return the step for a tensor whose channels are these of the `count` that
        this step has.
        """
        if np.array_equal(channels, np.arange(count)):
            return self
        columns = {
            name: value[channels]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray) and len(value) > 1
        }
        order = np.argsort(channels, kind="stable")
        turns = np.empty_like(order)
        turns[order] = np.arange(len(order)) - np.searchsorted(channels[order], channels[order])

        def apply(x: Floats) -> Floats:
            table = np.zeros((count, turns.max() + 1, x.shape[1]), np.float32)
            table[channels, turns] = x
            return self.apply(table.reshape(count, -1)).reshape(table.shape)[channels, turns]

        return dataclasses.replace(self, apply=apply, **columns)


@dataclass(frozen=True, eq=False)
class Linear(Step):
    """``x * scale + bias``: a batch norm, a bias, or arithmetic with a constant."""

    scale: Column
    bias: Column
    learned: bool = True
    """Whether training may change the numbers, as it cannot those written in the code."""

    @classmethod
    def of(cls, scale: ArrayLike = 1, bias: ArrayLike = 0) -> Self:
        """Return a step that is rounded to float32 once, at its end."""
        a, b = column(scale), column(bias)
        return cls(lambda x: (x * a + b).astype(np.float32), a, b)

    @property
    def direction(self) -> Column:
        return np.where(self.scale < 0, -1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Clip(Step):
    """ReLU, ReLU6 or hardtanh."""

    low: float
    high: float

    @classmethod
    def of(cls, low: float = 0, high: float = np.inf) -> Self:
        bounds = np.float32(low), np.float32(high)
        return cls(lambda x: x.clip(*bounds), *map(float, bounds))


@dataclass(frozen=True, eq=False)
class Rectifier(Step):
    """PReLU or leaky ReLU: ``x * slope`` below 0, else x."""

    slope: Column

    @classmethod
    def of(cls, slope: ArrayLike) -> Self:
        factor = column(slope).astype(np.float32)
        return cls(lambda x: np.where(x < 0, x * factor, x), column(factor))

    @property
    def direction(self) -> Column:
        return np.where(self.slope < 0, 0.0, 1.0)


@dataclass(frozen=True, eq=False)
class Curve(Step):
    """A function such as the sigmoid, which only a table or thresholds can follow."""

    minimum_at: float | None = None
    """For one that falls before it rises, as SiLU does."""

    @property
    def direction(self) -> Column:
        return column(self.minimum_at is None)

    @property
    def turn(self) -> Column | float:
        return self.minimum_at or 0.0


@dataclass(frozen=True, eq=False)
class Sampled(Curve):
    """A curve whose course in each channel was found by evaluating it."""

    directions: Column = dataclasses.field(default_factory=lambda: column(1))
    turns: Column = dataclasses.field(default_factory=lambda: column(0))

    @property
    def direction(self) -> Column:
        return self.directions

    @property
    def turn(self) -> Column:
        return self.turns


@dataclass(frozen=True, eq=False)
class Quantizer(Step):
    """`apply` gives integers, each of which stands for ``integer * scale + bias``."""

    encoding: Encoding | None
    """None if the source states no range: it is then the narrowest that holds every result."""
    scale: Column
    bias: Column
    spacing: Column | None = None
    """Set if it only stands for deployment's own rounding, to the nearest multiple of this."""

    def extremes(self, channels: int, low: float, high: float) -> Floats:
        return (super().extremes(channels, low, high) * self.scale + self.bias).astype(np.float32)
