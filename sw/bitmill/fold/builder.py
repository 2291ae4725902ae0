"""Building the graph from a source whose tensors have any rank and any order of axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.fold import windows
from bitmill.fold.arranging import Arranger, InputLayoutError
from bitmill.fold.graph import (
    Activation,
    Average,
    Blend,
    Convolution,
    Formula,
    Graph,
    Operation,
    Pick,
    Product,
    Result,
    SampleTernary,
    Sum,
)
from bitmill.fold.steps import Column, Floats, Linear, Step, column
from bitmill.fold.view import AFTER_THE_END, Index, View, numbers, planar
from bitmill.model import WIDE, DepthToSpace, MaxPool, SumPool, TensorType
from bitmill.model.ops import Padding, Pair
from bitmill.record import require

_NO_PADDING = (0, 0, 0, 0)


def build(noun: str, shape: Sequence[int], describe: Callable[["Builder"], list[View]]) -> Graph:
    """The graph of a network, which `describe` adds to a builder and whose outputs it returns."""
    builder = Builder(tuple(shape), planar(tuple(shape)), channels_last=False, settled=False)
    try:
        outputs = describe(builder)
    except InputLayoutError as error:
        builder = Builder(tuple(shape), *error.layout, settled=True)
        outputs = describe(builder)
    graph = Graph(noun, builder.nodes, [builder.result(output) for output in outputs])
    graph.prune()
    return graph


class Builder(Arranger):
    """Adds nodes under the current `name`. What it refuses raises ValueError."""

    def columns(self, x: View, *constants: ArrayLike) -> tuple[View, list[Column]]:
        """Constants that broadcast against one sample, per channel of the view that is returned."""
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
        """Any function that treats each element alone, on ``[channel, k]`` float32 arrays.

        The fold finds out whether it is part of a quantizer, or a clip, a line or a curve.
        """
        x, *others = operands = tuple(map(self._whole, operands))
        require(
            all(y.node.root is x.node.root and np.array_equal(y.index, x.index) for y in others),
            "it combines two tensors, other than by adding, multiplying or joining them",
        )
        return View(self._add(Formula(function), operands, x.node.shape), x.index)

    def add(self, a: View, b: View) -> View:
        """The sum of two tensors that broadcast against each other."""
        return self._pairwise(Sum(), a, b)

    def multiply(self, a: View, b: View) -> View:
        return self._pairwise(Product(), a, b)

    def convolve(self, x: View, op: Convolution) -> View:
        """A convolution over ``(channels, y, x)``, or over ``(channels, x)`` as one row."""
        _require_finite(op)
        x, sizes = self._windowed(x), zip(op.weights.shape[2:], op.dilation, strict=True)
        span: Any = tuple((size - 1) * dilation + 1 for size, dilation in sizes)
        window = SumPool(kernel=span, stride=op.stride, padding=op.padding)
        return self._slide(op, x, window, len(op.weights))

    def convolve_transposed(self, x: View, op: Convolution, extra: Pair = (0, 0)) -> View:
        """`op` has ``[filter, channel, y, x]`` weights, and `extra` is the output padding."""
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
        """A product with ``[filter, feature]`` weights, along the last axis."""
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

    def max_pool(
        self, x: View, kernel: Pair, stride: Pair, padding: Padding, ceil: bool = False,
        dilation: Pair = (1, 1),
    ) -> View:  # fmt: skip
        x = self._windowed(x)
        span: Any = tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))
        padding = windows.overhang(x.node.shape[1:], span, stride, padding) if ceil else padding
        before = x.node.op
        if isinstance(before, Pick) and before.fill.max() == -np.inf and before.margins(x.node):
            padding = tuple(np.add(padding, before.margins(x.node)).tolist())  # type: ignore[arg-type]
            x = replace(x, node=x.node.inputs[0])
        if dilation == (1, 1):
            op = MaxPool(kernel=kernel, stride=stride, padding=padding)
            return self._slide(op, x, op, x.node.shape[0])
        axes = zip(
            x.node.shape[1:], kernel, stride, padding[:2], padding[2:], dilation, strict=True
        )
        return self._largest_of(x, [windows.taps(*axis) for axis in axes])

    def average_pool(
        self, x: View, kernel: Pair, stride: Pair, padding: Padding, ceil: bool = False,
        count_padding: bool = True,
    ) -> View:  # fmt: skip
        """Padding is zeros, which may count towards the divisor. What hangs over it does not."""
        x = self._windowed(x)
        sizes = x.node.shape[1:]
        full = windows.overhang(sizes, kernel, stride, padding) if ceil else padding
        if full == (counted := padding if count_padding else _NO_PADDING):
            window = SumPool(kernel=kernel, stride=stride, padding=padding)
            return self._slide(Average(window), x, window, x.node.shape[0])
        matrices = []
        for axis, size in enumerate(sizes):
            places = windows.taps(size, kernel[axis], stride[axis], full[axis], full[axis + 2])
            matrices.append(
                windows.averaging(places, size, (-counted[axis], size + counted[axis + 2]))
            )
        return self.resample(x, *matrices)

    def adaptive_pool(self, x: View, counts: Pair, largest: bool = False) -> View:
        """An average or max pool that gives so many rows and columns, as torch's does."""
        sizes = planar(x.index.shape)[1:]
        places = [windows.adaptive_taps(*axis) for axis in zip(sizes, counts, strict=True)]
        rows, columns = map(windows.even_windows, places, sizes)
        if rows and columns:
            kernel, stride = (rows[0], columns[0]), (rows[1], columns[1])
            pool = self.max_pool if largest else self.average_pool
            return x if counts == sizes else pool(x, kernel, stride, _NO_PADDING)
        if largest:
            return self._largest_of(self._windowed(x), places)
        axes = zip(places, sizes, strict=True)
        return self.resample(x, *(windows.averaging(p, size, (0, size)) for p, size in axes))

    def resample(self, x: View, rows: NDArray[Any], columns: NDArray[Any]) -> View:
        """Weighted sums along each axis, from ``[result, place]`` matrices. 1-D has one row."""
        rank = x.index.ndim
        for axis, matrix in (1, rows), (2, columns):
            x = self._windowed(x)
            index = numbers(x.node.shape)
            if (np.count_nonzero(matrix, axis=1) == 1).all() and (matrix.sum(axis=1) == 1).all():
                node, index = x.node, index.take(matrix.argmax(axis=1), axis)
            else:
                shape = index.take(np.zeros(len(matrix), int), axis).shape
                node, index = (
                    self._add(Blend(axis, np.float64(1) * matrix), (x,), shape),
                    numbers(shape),
                )
            x = View(node, index if rank == 3 else index[:, 0])
        return x

    def mean(self, x: View, batch_axes: ArrayLike, keep: bool, largest: bool = False) -> View:
        """The mean over rows, columns or both; or else the `largest` value."""
        axes = (np.atleast_1d(batch_axes) % (x.index.ndim + 1) - 1).tolist()
        require(min(axes) >= 0, "it mixes the samples of a batch. Leave that axis out")
        x = self._planar(x) if min(axes) > 0 and x.index.ndim <= 3 else self._whole(x)
        places = np.unravel_index(x.index, x.node.shape)
        varies = [bool(np.ptp(place, axis=tuple(axes)).any()) for place in places]
        height, width = (
            size if v else 1 for size, v in zip(x.node.shape[1:], varies[1:], strict=True)
        )
        require(
            not varies[0] and height * width == math.prod(x.index.shape[a] for a in axes),
            "it must run over whole rows and columns. To mix channels, use a 1×1 convolution",
        )
        window: Any = {"kernel": (height, width), "stride": (height, width)}
        op = MaxPool(**window) if largest else Average(SumPool(**window))
        shape = (x.node.shape[0], x.node.shape[1] // height, x.node.shape[2] // width)
        first = tuple(place.min(axis=tuple(axes), keepdims=keep) for place in places)
        return View(self._add(op, (x,), shape), np.asarray(np.ravel_multi_index(first, shape)))

    def softmax(self, x: View, activation: Activation, batch_axis: int) -> View:
        """A closing softmax or log-softmax."""
        axis = batch_axis % (x.index.ndim + 1) - 1
        require(not x.ended, AFTER_THE_END)
        require(axis >= 0, "it mixes the samples of a batch. Give the axis of the classes")
        return replace(x, activation=activation, axis=None if axis == x.index.ndim - 1 else axis)

    def result(self, x: View) -> Result:
        shape, y = x.index.shape, View(x.node, x.index)
        require(len(shape) <= 3, "an output has at most three axes besides the batch. Reshape it")
        if not (y.ordered() or y.ordered(channels_last=True)):
            y = self._whole(y)
        if not (y.ordered() or y.ordered(channels_last=True)):
            y = View(self._arrange(y, y.index.reshape(planar(shape))), numbers(shape))
        return Result(y.node, shape, not y.ordered(), x.activation, x.axis, x.rounding)

    def _pairwise(self, op: Sum | Product, a: View, b: View) -> View:
        shapes = a.index.shape, b.index.shape
        require(
            len(shapes[0]) == len(shapes[1])
            and all(1 in pair or pair[0] == pair[1] for pair in zip(*shapes, strict=True)),
            f"its tensors have the shapes {shapes[0]} and {shapes[1]}, which do not match",
        )
        if a.whole and a.node.shape == b.node.shape and np.array_equal(a.index, b.index):
            return View(self._add(op, (a, b), a.node.shape), a.index)
        shape = np.broadcast_shapes(*shapes)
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

    def _largest_of(self, x: View, taps: list[Index]) -> View:
        """A max pool with any taps: each window's are put side by side, some more than once."""
        index = numbers(x.node.shape)
        for axis, places in enumerate(taps, 1):
            inside = (places >= 0) & (places < x.node.shape[axis])
            spare = np.where(inside, places, -1).max(axis=1, keepdims=True)
            index = index.take(np.where(inside, places, spare).ravel(), axis)
        kernel = taps[0].shape[1], taps[1].shape[1]
        y = x.arranged(index if x.index.ndim == 3 else index[:, 0])
        return self.max_pool(y, kernel, kernel, _NO_PADDING)

    def _windowed(self, x: View) -> View:
        require(x.index.ndim in (2, 3), "only 1-D and 2-D windows are supported")
        return self._planar(x)

    def _slide(self, op: Operation, x: View, window: SumPool | MaxPool, channels: int) -> View:
        shape = (channels, *window.result(TensorType(x.node.shape, WIDE, 0, 0)).shape[1:])
        index = numbers(shape)
        return View(self._add(op, (x,), shape), index if x.index.ndim == 3 else index[:, 0])


def _require_finite(op: Convolution) -> None:
    require(
        np.isfinite(op.weights).all() and np.isfinite(op.scale).all(),
        "a weight is NaN or infinite",
    )
