"""How a sum of products of small integers becomes a sequence of popcounts.

Operands are offset binary: ``value = low + step * code``. The array visits pairs of bit planes by
descending exponent, and gives ``v``, where ``sum = gain / 2 * (v - v0) + sum0``. ``v0`` and
``sum0`` are what the two come to when every activation bit is 0.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.model import Encoding


@dataclass(frozen=True)
class Grid:
    low: int
    step: int
    bits: int

    @classmethod
    def of(cls, encoding: Encoding) -> "Grid":
        return cls(encoding.low, encoding.step, encoding.bits)

    @property
    def with_zero(self) -> "Grid":
        """A grid that holds these values and 0."""
        return Grid(self.low, 1, self.bits + 1) if self.step == 2 else self


ONE_HOT = Grid(0, 1, 1)


@dataclass(frozen=True)
class Arithmetic:
    activations: Grid
    weights: Grid
    padded: bool
    skipped: int = 0
    """Low activation planes that are left out, which rounds each activation down."""

    @property
    def reads(self) -> int:
        """An odd grid has no 0, so each plane is read twice: padded with zeros, then with ones."""
        return 2 if self.padded and self.activations.step == 2 else 1

    @property
    def gain(self) -> int:
        return (self.activations.step << self.skipped) // self.reads * self.weights.step

    @cached_property
    def corrections(self) -> list[int]:
        """Digits from 0 to 2, one for each weight plane, that spell twice the weights' offset."""
        rest, digits = -2 * self.weights.low // self.weights.step, []
        for plane in reversed(range(self.weights.bits)):
            digits.append(min(2, rest >> plane))
            rest -= digits[-1] << plane
        return digits[::-1]

    @property
    def step_count(self) -> int:
        return (self.activations.bits - self.skipped) * self.weights.bits * self.reads

    def steps(self) -> list[dict[str, int]]:
        """The entries of the step table, in the order of execution."""
        zero = -self.activations.low
        pairs = product(range(self.skipped, self.activations.bits), range(self.weights.bits))
        steps, exponent = [], None
        for a, w in sorted(pairs, key=sum, reverse=True):
            for pad in (0, 1) if self.reads == 2 else (zero >> a & self.padded,):
                steps.append(
                    {
                        "activation_plane": a,
                        "weight_plane": w,
                        "pad": pad,
                        "double": int(a + w != exponent),
                        "correction": self.corrections[w],
                    }
                )
                exponent = a + w
        return steps

    def _activation_total(self, skipped: int) -> int:
        return self.reads * ((1 << self.activations.bits - skipped) - 1)

    def accumulator_bits(self, pairs: int) -> int:
        """For a sum over `pairs` pairs of lanes, whatever the operands."""
        return (pairs * self._activation_total(0) * ((1 << self.weights.bits) - 1)).bit_length()

    def idle_values(self, codes: NDArray[Any]) -> NDArray[np.int64]:
        """``v0`` for weight codes laid out as ``[filter, word, lane]``."""
        either = np.bitwise_or(*np.split(codes, 2, axis=2)).reshape(len(codes), -1)
        pairs = either.shape[1]
        both_zero = pairs * ((1 << self.weights.bits) - 1) - either.sum(axis=1, dtype=np.int64)
        corrections = sum(digit << plane for plane, digit in enumerate(self.corrections))
        return np.asarray(
            self._activation_total(self.skipped) * (2 * both_zero + corrections * pairs)
        )
