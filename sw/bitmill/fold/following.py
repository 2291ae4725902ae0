"""Following the source's reshapes, transposes and slices, by running them on element numbers."""

from dataclasses import dataclass, replace

import numpy as np

from bitmill.fold.view import AFTER_THE_END, Index, View
from bitmill.support.record import require


@dataclass(frozen=True)
class Scrambled:
    """A tensor whose samples do not lie along its first axis. Only another move can read it."""

    source: View
    index: Index
    """Of the whole batch: a sample's numbers follow those of the sample before."""


def batch_numbers(x: View | Scrambled, batch: int) -> Index:
    """Return a tensor in which each element is its own number."""
    if isinstance(x, Scrambled):
        return x.index
    return np.add.outer(x.node.size * np.arange(batch), x.index)


def follow(x: View | Scrambled, moved: Index, batch: int) -> View | Scrambled:
    """Return what a move makes of a tensor, given what it made of its `batch_numbers`."""
    source = x.source if isinstance(x, Scrambled) else x
    if moved.shape[:1] == (batch,) and np.array_equal(
        moved, batch_numbers(View(source.node, moved[0]), batch)
    ):
        return _arranged(source, moved[0])
    return Scrambled(source, moved)


def _arranged(x: View, index: Index) -> View:
    """Do as `View.arranged` does, also after a softmax, as long as what it ran along is still an
    axis.
    """
    if not x.ended:
        return x.arranged(index)
    y = replace(x, index=index, axis=None)
    require(y.whole and x.whole, AFTER_THE_END)
    if x.activation == "none":
        return y
    axis, groups = -1 if x.axis is None else x.axis, np.empty(x.node.size, np.int64)
    groups[x.index] = x.index.min(axis=axis, keepdims=True)
    for place, size in enumerate(index.shape):
        if size == x.index.shape[axis] and not np.ptp(groups[index], axis=place).any():
            return replace(y, axis=None if place == index.ndim - 1 else place)
    raise ValueError(AFTER_THE_END)
