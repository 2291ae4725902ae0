"""Integer matrices that give several outputs of a short filter in few multiplications.

For a filter ``w`` and inputs ``x``, ``outputs @ (weights @ w * (inputs @ x))`` is `scale` times the
filter's outputs. The matrices evaluate polynomials at a few points and interpolate between them.
"""

import math
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

POINTS = ((0, 1), (1, 0), (1, 1), (-1, 1), (2, 1), (-2, 1), (1, 2))
"""The interpolation points, as numerator and denominator. The second is infinity."""


class Transform(NamedTuple):
    inputs: NDArray[np.int64]
    """The matrix that transforms inputs, as ``[point, input]``."""
    weights: NDArray[np.int64]
    """The matrix that transforms weights, as ``[point, tap]``."""
    outputs: NDArray[np.int64]
    """The matrix that gives the outputs, as ``[output, point]``."""
    scale: int


@cache
def transform(taps: int, outputs: int) -> Transform:
    points = POINTS[: taps + outputs - 1]

    def powers(count: int) -> NDArray[np.int64]:
        return np.array([[p**k * q ** (count - 1 - k) for k in range(count)] for p, q in points])

    # Each row is the polynomial that is zero at every point but its own.
    inputs = np.array([
        reduce(np.convolve, [np.array([-p, q]) for p, q in points if (p, q) != own])
        for own in points
    ])  # fmt: skip
    own_values = (inputs * powers(len(points))).sum(axis=1)
    scale = math.lcm(*own_values.tolist())
    return Transform(
        inputs, powers(taps) * (scale // own_values)[:, None], powers(outputs).T, scale
    )
