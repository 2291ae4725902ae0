"""The part of the builder that puts elements where a layer needs them.

Reshapes, transposes and slices make no nodes. They are applied to an array of element numbers, and
only a layer that needs another layout turns that array into the fewest moves that give it.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from bitmill.fold.float_steps import column
from bitmill.fold.graph import Features, Node, Operation, Pick, SampleTernary, Shape, Source
from bitmill.fold.view import AFTER_THE_END, Index, View, numbers, planar
from bitmill.model import FILL, DepthToSpace, SpaceToDepth
from bitmill.model.ops import Pair
from bitmill.support.record import require

_MOST_SCATTERED = 1 << 20
"""Any arrangement can be made by flattening, but that takes a channel for each element."""


class InputLayoutError(Exception):
    """The first layer has shown how the input must be arranged, so building starts again."""

    def __init__(self, shape: Shape, channels_last: bool) -> None:
        self.layout = shape, channels_last


class Arranger:
    """Adds nodes under the current `name`. What it refuses raises ValueError."""

    def __init__(
        self, source: tuple[int, ...], shape: Shape, channels_last: bool, settled: bool
    ) -> None:
        self.name = "input"
        self.nodes = [Node(self.name, Source(source, channels_last), (), shape)]
        index = numbers((source[-1], *source[:-1]) if channels_last else source, channels_last)
        self.input = View(self.nodes[0], index)
        self._settled = settled
        # Each is made once, so that arithmetic on one tensor is seen to be on one node.
        self._whole, self._features = cache(self._make_whole), cache(self._make_features)

    def concat(self, parts: Sequence[View], batch_axis: int) -> View:
        """Join tensors along an axis, which is counted with the batch's."""
        axis = batch_axis % (parts[0].index.ndim + 1) - 1
        require(axis >= 0, "it joins tensors along the batch axis. Join them along another")
        if len(parts) == 1:
            return parts[0]
        parts = [self._whole(x) for x in parts]
        if len({x.node.shape[1:] for x in parts}) > 1:
            parts = [self._flattened(x) for x in parts]
        starts = np.cumsum([0, *(x.node.size for x in parts)])
        shape = sum(x.node.shape[0] for x in parts), *parts[0].node.shape[1:]
        indices = [x.index + start for x, start in zip(parts, starts, strict=False)]
        return View(self._add(Pick(), tuple(parts), shape), np.concatenate(indices, axis))

    def pad(self, x: View, margins: Sequence[Sequence[int]], value: float = 0) -> View:
        """Pad a tensor.

        `margins` holds what to add before and after each axis of the batch, or to cut off.
        """
        (batch, *sides), shape = np.array(margins), x.index.shape
        require(not batch.any(), "it pads the batch axis")
        require(not math.isnan(value), "it pads with NaN")
        axes = [np.arange(-a, size + b) for (a, b), size in zip(sides, shape, strict=True)]
        require(all(map(len, axes)), "it gives an empty tensor")
        if np.max(sides) <= 0:
            return x.arranged(x.index[np.ix_(*axes)])
        axes = [
            np.where((a >= 0) & (a < size), a, FILL) for a, size in zip(axes, shape, strict=True)
        ]
        last = x.index.ndim > 1 and not x.ordered() and x.ordered(channels_last=True)
        if last and shape[-1] == x.node.shape[0]:
            turned = self.pad(
                x.arranged(np.moveaxis(x.index, -1, 0)), [batch, sides[-1], *sides[:-1]], value
            )
            return turned.arranged(np.moveaxis(turned.index, 0, -1))
        require(not x.ended, AFTER_THE_END)
        x, first = self._planar(x), np.zeros(1, np.int64)
        three = [axes[0], *[first] * (3 - len(axes)), *axes[1:]]
        node = self._pick(x.node, three, value)
        return View(node, numbers(tuple(map(len, axes))))

    def unknown(self, shape: Sequence[int]) -> View:
        """Stands in for the result of a refused step, so that the later ones can be judged too."""
        self._settled = True
        node = self._add(Source(tuple(shape)), (), planar(tuple(shape)))
        return View(node, numbers(tuple(shape)))

    def _add(self, op: Operation, inputs: tuple[View, ...], shape: Any) -> Node:
        require(not any(x.ended for x in inputs), AFTER_THE_END)
        return self._node(op, tuple(x.node for x in inputs), shape)

    def _node(self, op: Operation, inputs: tuple[Node, ...], shape: Any) -> Node:
        self.nodes.append(Node(self.name, op, inputs, tuple(map(int, shape))))  # type: ignore[arg-type]
        return self.nodes[-1]

    def _make_whole(self, x: View) -> View:
        """Return the same tensor, as all of some node."""
        if x.whole:
            return x
        require(not x.ended, AFTER_THE_END)
        require(x.index.size, "it reads an empty tensor")
        shape = x.index.shape
        for last in (False, True) if len(shape) <= 3 else ():
            turned = np.moveaxis(x.index, -1, 0) if last else x.index
            if node := self._moved(x.node, turned.reshape(planar(turned.shape))):
                return View(node, numbers(turned.shape, last))
        return View(self._arrange(x, x.index.reshape(-1, 1, 1)), numbers(shape))

    def _flattened(self, x: View) -> View:
        """Return the same tensor, with a channel for each element."""
        require(not x.ended, AFTER_THE_END)
        return x if x.node.shape[1:] == (1, 1) else View(self._features(x.node), x.index)

    def _make_features(self, node: Node) -> Node:
        return self._node(Features(), (node,), (node.size, 1, 1))

    def _planar(self, x: View) -> View:
        """Return the same tensor, as a node whose channels are its first axis."""
        shape = planar(x.index.shape)
        if shape != self.nodes[0].shape or not x.ordered():
            self._rearrange_input(x, x.index.reshape(shape))
        self._settled = True
        if shape == x.node.shape and x.ordered():
            return x
        return View(self._arrange(x, x.index.reshape(shape)), numbers(x.index.shape))

    def _rearrange_input(self, x: View, wanted: Index) -> None:
        """Start again with the input laid out as `wanted`, if no layer has read it yet."""
        node, source = x.node, self.input.index.shape
        while isinstance((node := node.root).op, SampleTernary | Features):
            node = node.inputs[0]
        if self._settled or node is not self.nodes[0]:
            return
        for last in (False, True) if source[-1] == len(wanted) else (False,):
            in_order = np.moveaxis(wanted, 0, -1) if last else wanted
            if np.array_equal(in_order.ravel(), np.arange(node.size)):
                raise InputLayoutError(planar(wanted.shape), last)

    def _arrange(self, x: View, wanted: Index) -> Node:
        """Return a node that has the elements of x's whose numbers `wanted` holds."""
        require(not x.ended, AFTER_THE_END)
        if node := self._moved(x.node, wanted):
            return node
        require(
            max(x.node.size, wanted.size) <= _MOST_SCATTERED,
            "its input is a large tensor whose rows, columns and channels were mixed. Between "
            "convolutions, keep those axes apart",
        )
        node = self._moved(self._flattened(x).node, wanted)
        assert node is not None
        return node

    def _moved(self, node: Node, wanted: Index) -> Node | None:
        """Do as `_arrange` does, if picking along each axis will do, with a pixel shuffle or its
        inverse.
        """
        (_, height, width), (_, tall, wide) = node.shape, wanted.shape
        if axes := _separate(wanted, node.shape):
            return self._pick(node, axes)
        if tall % height == wide % width == 0:
            block = tall // height, wide // width
            if axes := _separate(_deepened(wanted, block), node.shape):
                picked = self._pick(node, axes)
                return self._node(DepthToSpace(block=block), (picked,), wanted.shape)
            # Whole maps that lie side by side are interleaved, and then sorted out.
            rows, columns = (numbers(n).T.ravel() for n in zip(block, node.shape[1:], strict=True))
            if axes := _separate(_deepened(wanted[:, rows][:, :, columns], block), node.shape):
                y = self._node(DepthToSpace(block=block), (self._pick(node, axes),), wanted.shape)
                return self._pick(y, [np.arange(len(wanted)), rows.argsort(), columns.argsort()])
        if height % tall == width % wide == 0 and tall * wide > 1:
            block = height // tall, width // wide
            deep = _deepened(numbers(node.shape), block)
            if axes := _separate(np.argsort(deep, axis=None)[wanted], deep.shape):
                return self._pick(self._node(SpaceToDepth(block=block), (node,), deep.shape), axes)
        for side in (2, 3, 4):  # A pixel shuffle that was then padded, cropped or upsampled.
            if node.shape[0] % side**2 == 0:
                shape = node.shape[0] // side**2, height * side, width * side
                if axes := _separate(
                    _deepened(numbers(shape), (side, side)).ravel()[wanted], shape
                ):
                    return self._pick(
                        self._node(DepthToSpace(block=(side, side)), (node,), shape), axes
                    )
        return None

    def _pick(self, node: Node, axes: Sequence[Index], fill: float = 0) -> Node:
        inputs: tuple[Node, ...] = (node,)
        shape = tuple(map(len, axes))
        op = Pick.of(axes, node.shape, column(fill))
        if op.joins:
            return node
        self._settled = True
        inner = node.op
        if isinstance(inner, Pick) and inner.joins and op.rows is op.columns is None:
            # A shuffle or a slice of a concatenation reads the parts themselves.
            owners = np.repeat(np.arange(len(node.inputs)), [x.shape[0] for x in node.inputs])
            used = np.unique(owners[axes[0][axes[0] != FILL]])
            places = np.cumsum(np.isin(owners, used)) - 1
            channels = np.where(axes[0] == FILL, FILL, places[axes[0]])
            inputs = tuple(node.inputs[owner] for owner in used)
            op = Pick.of([channels, *axes[1:]], (places[-1] + 1, *node.shape[1:]), op.fill)
            if op.joins and len(inputs) == 1:
                return inputs[0]
        return self._node(op, inputs, shape)


def _separate(wanted: Index, shape: tuple[int, ...]) -> list[Index] | None:
    """Return the channels, rows and columns whose every combination `wanted` is, if
    there are such.
    """
    edges = wanted[:, 0, 0], wanted[0, :, 0], wanted[0, 0, :]
    axes = [np.unravel_index(edge, shape)[axis] for axis, edge in enumerate(edges)]
    return axes if np.array_equal(np.ravel_multi_index(np.ix_(*axes), shape), wanted) else None


def _deepened(index: Index, block: Pair) -> Index:
    """Space to depth, in torch's order."""
    (channels, height, width), (tall, wide) = index.shape, block
    blocks = index.reshape(channels, height // tall, tall, width // wide, wide)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(-1, height // tall, width // wide)
