"""Building the graph from a source whose tensors have any rank and any order of axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitmill.fold import windows
from bitmill.fold.arranging import InputLayoutError
from bitmill.fold.float_steps import Column, Floats, Linear, Step, column
from bitmill.fold.graph import (
    Activation,
    Convolution,
    Formula,
    Graph,
    Product,
    Result,
    SampleTernary,
    Sum,
)
from bitmill.fold.pooling import Pooler
from bitmill.fold.view import AFTER_THE_END, View, numbers, planar
from bitmill.model import DepthToSpace, SumPool
from bitmill.model.ops import Pair
from bitmill.support.record import require


def build(noun: str, shape: Sequence[int], describe: Callable[["Builder"], list[View]]) -> Graph:
    """Return the graph of a network, which `describe` adds to a builder and whose outputs it
    returns.
    """
    builder = Builder(tuple(shape), planar(tuple(shape)), channels_last=False, settled=False)
    try:
        outputs = describe(builder)
    except InputLayoutError as error:
        builder = Builder(tuple(shape), *error.layout, settled=True)
        outputs = describe(builder)
    graph = Graph(noun, builder.nodes, [builder.result(output) for output in outputs])
    graph.prune()
    return graph


class Builder(Pooler):
    """Adds nodes under the current `name`. What it refuses raises ValueError."""

    def columns(self, x: View, *constants: ArrayLike) -> tuple[View, list[Column]]:
        """Return constants that broadcast against one sample, per channel of the view that is
        returned.
        """
        arrays = [np.asarray(constant, np.float64) for constant in constants]
        require(all(np.isfinite(a).all() for a in arrays), "a parameter is NaN or infinite")
        x, tables = self._whole(x), []
        for array in arrays:
            if (array == array.flat[0]).all():
                tables.append(column(array.flat[0]))
            else:
                spread = x.gather(np.broadcast_to(array, x.index.shape))
                tables.append(spread.reshape(len(spread), -1))
        if all((table == table[:, :1]).all() for table in tables):
            return x, [table[:, :1].copy() for table in tables]
        return self._flattened(x), [column(table) for table in tables]

    def step(self, x: View, step: Step | SampleTernary) -> View:
        x = self._whole(x)
        return View(self._add(step, (x,), x.node.shape), x.index)

    def linear(self, x: View, scale: ArrayLike = 1, bias: ArrayLike = 0) -> View:
        x, (scale, bias) = self.columns(x, scale, bias)
        return self.step(x, Linear.of(scale, bias))

    def formula(self, function: Callable[..., Floats], *operands: View) -> View:
        """Add any function that treats each element alone, on ``[channel, k]`` float32 arrays.

        The fold finds out whether it is part of a quantizer, or a clip, a line or a curve.
        """
        x, *others = operands = tuple(map(self._whole, operands))
        require(
            all(map(x.is_akin_to, others)),
            "it combines two tensors, other than by a sum, a product, a maximum or a concatenation",
        )
        return View(self._add(Formula(function), operands, x.node.shape), x.index)

    def add(self, a: View, b: View) -> View:
        """Return the sum of two tensors that broadcast against each other."""
        return self._pairwise(Sum(), a, b)

    def multiply(self, a: View, b: View) -> View:
        return self._pairwise(Product(), a, b)

    def extreme(self, a: View, b: View, largest: bool) -> View:
        """Return the larger or the smaller of each pair of elements: a max pool, once they
        alternate.
        """
        if self._whole(a).is_akin_to(self._whole(b)):
            return self.formula(np.maximum if largest else np.minimum, a, b)
        shape = _common_shape(a, b)
        channels, height, _ = planar(shape)
        parts = [self._planar(x.arranged(np.broadcast_to(x.index, shape))) for x in (a, b)]
        pairs = self.concat([x.arranged(x.index[..., None]) for x in parts], -1)
        y = self._planar(pairs.arranged(pairs.index.reshape(channels, height, -1)))
        y = self.max_pool(y if largest else self.linear(y, -1), (1, 2), (1, 2), (0, 0, 0, 0))
        y = y.arranged(y.index.reshape(shape))
        return y if largest else self.linear(y, -1)

    def convolve(self, x: View, op: Convolution) -> View:
        """Add a convolution over ``(channels, y, x)``, or over ``(channels, x)`` as one row."""
        _require_finite(op)
        x, sizes = self._windowed(x), zip(op.weights.shape[2:], op.dilation, strict=True)
        span: Any = tuple((size - 1) * dilation + 1 for size, dilation in sizes)
        window = SumPool(kernel=span, stride=op.stride, padding=op.padding)
        return self._slide(op, x, window, len(op.weights))

    def convolve_transposed(self, x: View, op: Convolution, extra: Pair = (0, 0)) -> View:
        """Add a transposed convolution.

        `op` has ``[filter, channel, y, x]`` weights, and `extra` is the output padding.
        """
        plain, crop = windows.by_phases(op, planar(x.index.shape)[1:], extra)
        y = self.convolve(x, plain)
        _, height, width = y.node.shape
        shape = len(op.weights), height * op.stride[0], width * op.stride[1]
        node = (
            y.node if op.stride == (1, 1) else self._add(DepthToSpace(block=op.stride), (y,), shape)
        )
        index = numbers(shape)[:, crop[0], crop[1]]
        # This step moves to before the shuffle, and brings along what calibration sees here.
        return self.linear(View(node, index if x.index.ndim == 3 else index[:, 0]))

    def dense(self, x: View, op: Convolution) -> View:
        """Add a product with ``[filter, feature]`` weights, along the last axis."""
        _require_finite(op)
        (filters, features), rows = op.weights.shape, x.index.shape[:-1]
        require(x.index.shape[-1:] == (features,), "a dense layer cannot read along the batch axis")
        if features == x.index.size:
            if self.nodes[0].shape[1:] != (1, 1):
                self._rearrange_input(x, x.index.reshape(-1, 1, 1))
            x = self._whole(x)
            weights = View(x.node, x.index.ravel()).gather(op.weights)
            shape = (filters, 1, 1)
        else:
            if not (features == x.node.shape[0] and x.ordered(channels_last=True)):
                x = self._planar(x.arranged(np.moveaxis(x.index, -1, 0)))
            weights, shape = op.weights[:, :, None, None], (filters, *x.node.shape[1:])
        node = self._add(replace(op, weights=weights), (x,), shape)
        return View(node, numbers(shape, channels_last=True).reshape(*rows, filters))

    def softmax(self, x: View, activation: Activation, batch_axis: int) -> View:
        """Add a closing softmax or log-softmax."""
        axis = batch_axis % (x.index.ndim + 1) - 1
        require(not x.ended, AFTER_THE_END)
        require(axis >= 0, "it mixes the samples of a batch. Give the axis of the classes")
        return replace(x, activation=activation, axis=None if axis == x.index.ndim - 1 else axis)

    def result(self, x: View) -> Result:
        shape, y = x.index.shape, View(x.node, x.index)
        require(len(shape) <= 4, "an output has at most four axes besides the batch. Reshape it")
        if not (y.ordered() or y.ordered(channels_last=True)):
            y = self._whole(y)
        if not (y.ordered() or y.ordered(channels_last=True)):
            y = self._in_order(y)
        return Result(y.node, shape, not y.ordered(), x.activation, x.axis, x.rounding)

    def _in_order(self, x: View) -> View:
        """Return the same tensor, as a node that has its elements in order, or with the channel
        last.
        """
        shape, width = x.index.shape, x.node.shape[2]
        # A YOLO head's boxes: each anchor's map lies below the one before.
        if x.index.size % (shape[-1] * width) == 0:
            turned = np.moveaxis(x.index, -1, 0).reshape(shape[-1], -1, width)
            if node := self._moved(x.node, turned):
                return View(node, numbers(node.shape, channels_last=True).reshape(shape))
        wanted = x.index.reshape(planar(shape) if len(shape) <= 3 else (-1, *shape[-2:]))
        return View(self._arrange(x, wanted), numbers(shape))

    def _pairwise(self, op: Sum | Product, a: View, b: View) -> View:
        shape = _common_shape(a, b)
        if a.whole and a.node.shape == b.node.shape and np.array_equal(a.index, b.index):
            return View(self._add(op, (a, b), a.node.shape), a.index)
        a, b = (
            x if x.index.shape == shape else x.arranged(np.broadcast_to(x.index, shape))
            for x in (a, b)
        )
        a, b = sorted((a, b), key=lambda x: (not x.whole, -x.node.size))
        a = self._whole(a)
        wanted = a.gather(b.index)
        if isinstance(op, Product) and (wanted == wanted[:, :1, :1]).all():
            wanted = wanted[:, :1, :1]
        return View(self._node(op, (a.node, self._arrange(b, wanted)), a.node.shape), a.index)


def _common_shape(a: View, b: View) -> tuple[int, ...]:
    shapes = a.index.shape, b.index.shape
    require(
        len(shapes[0]) == len(shapes[1])
        and all(1 in pair or pair[0] == pair[1] for pair in zip(*shapes, strict=True)),
        f"its tensors have the shapes {shapes[0]} and {shapes[1]}, which do not match",
    )
    return np.broadcast_shapes(*shapes)


def _require_finite(op: Convolution) -> None:
    require(
        np.isfinite(op.weights).all() and np.isfinite(op.scale).all(),
        "a weight is NaN or infinite",
    )
