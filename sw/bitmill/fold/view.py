"""A tensor of the source network, seen as some arrangement of a node's elements."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.fold.graph import Activation, Node, Shape
from bitmill.model import Rounding
from bitmill.support.record import require

Index = NDArray[np.int64]

AFTER_THE_END = "it follows a softmax, which can only be a network's last step"


@dataclass(frozen=True, eq=False)
class View:
    """A source tensor: a node's elements in some arrangement, and perhaps an output's ending."""

    node: Node
    index: Index
    """Has one sample's shape, and holds the number of the node's element at each place."""
    activation: Activation = "none"
    axis: int | None = None
    rounding: Rounding | None = None

    @property
    def ended(self) -> bool:
        """Whether it has been through something that only the host can do."""
        return self.activation != "none" or self.rounding is not None

    @cached_property
    def whole(self) -> bool:
        """Whether it has each of the node's elements once."""
        if self.index.size != self.node.size:
            return False
        return self._in_order or bool(np.bincount(self.index.ravel()).max() == 1)

    def gather(self, sample: NDArray[Any]) -> NDArray[Any]:
        """Put arrays that end in a whole view's axes into the node's order and shape."""
        leading = sample.shape[: sample.ndim - self.index.ndim]
        if self._in_order:
            return sample.reshape(*leading, *self.node.shape)
        elements = np.empty((*leading, self.index.size), sample.dtype)
        elements[..., self.index.ravel()] = sample.reshape(*leading, -1)
        return elements.reshape(*leading, *self.node.shape)

    def arranged(self, index: Index) -> "View":
        """Return what reshaping, transposing, slicing or repeating `index` does to the tensor."""
        require(not self.ended, AFTER_THE_END)
        return View(self.node, index)

    def is_akin_to(self, other: "View") -> bool:
        """Return whether, at each place, both are functions of the same element of one tensor."""
        return self.node.root is other.node.root and np.array_equal(self.index, other.index)

    def ordered(self, channels_last: bool = False) -> bool:
        """Return whether the elements come in the node's order, or with the channel
        moving fastest.
        """
        if not channels_last:
            return self._in_order
        return np.array_equal(self.index.ravel(), numbers(self.node.shape, channels_last).ravel())

    @cached_property
    def _in_order(self) -> bool:
        return np.array_equal(self.index.ravel(), np.arange(self.node.size))


def numbers(shape: tuple[int, ...], channels_last: bool = False) -> Index:
    """Return the numbers of a node's elements, in its shape or with the channel axis last."""
    index = np.arange(math.prod(shape)).reshape(shape)
    return np.moveaxis(index, 0, -1) if channels_last else index


def planar(shape: tuple[int, ...]) -> Shape:
    """Return a sample's shape as channels, rows and columns."""
    require(1 <= len(shape) <= 3, f"a sample has 1 to 3 axes, not {len(shape)}")
    return shape[0], shape[1] if len(shape) == 3 else 1, shape[-1] if len(shape) > 1 else 1
