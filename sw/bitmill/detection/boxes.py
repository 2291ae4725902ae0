"""The boxes of one image. Each is left, top, right, bottom, from the image's top left corner."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
"""A height and a width."""


@dataclass(frozen=True)
class _Boxes:
    corners: NDArray[np.floating[Any]]
    labels: NDArray[np.int64]
    """Indices into the class names."""

    def stretched(self, old: Size, new: Size) -> Self:
        """Return the same boxes, after their image has been resized."""
        return replace(self, corners=self.corners * np.tile(np.divide(new, old)[::-1], 2))


@dataclass(frozen=True)
class Objects(_Boxes):
    """The boxes that an annotation gives for one image."""

    difficult: NDArray[np.bool_]


@dataclass(frozen=True)
class Detections(_Boxes):
    """The boxes that a detector found in one image, best first."""

    scores: NDArray[np.floating[Any]]
