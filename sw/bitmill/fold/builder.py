"""Building the graph from a source whose tensors have any rank and any order of axes.

Reshapes and transposes make no nodes. They are applied to an array of element numbers, which then
says where each element of a node lies in the source's tensor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.fold.graph import (
    Average,
    Convolution,
    Features,
    Formula,
    Graph,
    Node,
    Operation,
    Result,
    SampleTernary,
    Shape,
    Source,
    Sum,
)
from bitmill.fold.steps import Column, Floats, Linear, Step, column
from bitmill.model import WIDE, MaxPool, SumPool, TensorType
from bitmill.model.ops import Padding, Pair
from bitmill.record import require

_AFTER_SOFTMAX = "it follows a softmax, which can only be a network's last step"


@dataclass(frozen=True, eq=False)
class View:
    """A source tensor: a node's elements in some arrangement."""

    node: Node
    index: NDArray[np.int64]
    """Has one sample's shape, and holds the number of the node's element at each place."""
    activation: Literal["none", "softmax", "log_softmax"] = "none"

    def gather(self, sample: NDArray[Any]) -> NDArray[Any]:
        """Put arrays that end in the source's axes into the node's order and shape."""
        leading = sample.shape[: sample.ndim - self.index.ndim]
        if self._in_order:
            return sample.reshape(*leading, *self.node.shape)
        elements = np.empty((*leading, self.index.size), sample.dtype)
        elements[..., self.index.ravel()] = sample.reshape(*leading, -1)
        return elements.reshape(*leading, *self.node.shape)

    def arranged(self, index: NDArray[np.int64]) -> "View":
        """The same elements, after a reshape or a transpose of `index`."""
        require(self.activation == "none", _AFTER_SOFTMAX)
        return View(self.node, index)

    def ordered(self, channels_last: bool = False) -> bool:
        """Whether the elements come in the node's order, or with the channel moving fastest."""
        if not channels_last:
            return self._in_order
        return np.array_equal(self.index.ravel(), _numbers(self.node.shape, channels_last).ravel())

    @cached_property
    def _in_order(self) -> bool:
        return np.array_equal(self.index.ravel(), np.arange(self.node.size))


class _InputLayoutError(Exception):
    """The first layer has shown how the input must be arranged, so building starts again."""

    def __init__(self, shape: Shape, channels_last: bool) -> None:
        self.layout = shape, channels_last


def build(noun: str, shape: Sequence[int], describe: Callable[["Builder"], list[View]]) -> Graph:
    """The graph of a network, which `describe` adds to a builder and whose outputs it returns."""
    builder = Builder(tuple(shape), _planar(shape), channels_last=False, settled=False)
    try:
        outputs = describe(builder)
    except _InputLayoutError as error:
        builder = Builder(tuple(shape), *error.layout, settled=True)
        outputs = describe(builder)
    graph = Graph(noun, builder.nodes, [builder.result(output) for output in outputs])
    graph.prune()
    return graph


class Builder:
    """Adds nodes under the current `name`. What it refuses raises ValueError."""

    def __init__(
        self, source: tuple[int, ...], shape: Shape, channels_last: bool, settled: bool
    ) -> None:
        self.name = "input"
        self.nodes = [Node(self.name, Source(source, channels_last), (), shape)]
        index = np.arange(math.prod(shape))
        if channels_last:
            index = np.moveaxis(index.reshape(source[-1], *source[:-1]), 0, -1)
        self.input = View(self.nodes[0], index.reshape(source))
        self._settled = settled

    def columns(self, x: View, *constants: ArrayLike) -> tuple[View, list[Column]]:
        """Constants that broadcast against one sample, per channel of the view that is returned."""
        arrays = [np.asarray(constant, np.float64) for constant in constants]
        require(all(np.isfinite(a).all() for a in arrays), "a parameter is NaN or infinite")
        tables = []
        for array in arrays:
            if (array == array.flat[0]).all():
                tables.append(column(array.flat[0]))
            else:
                spread = x.gather(np.broadcast_to(array, x.index.shape))
                tables.append(spread.reshape(len(spread), -1))
        if all((table == table[:, :1]).all() for table in tables):
            return x, [table[:, :1].copy() for table in tables]
        features = self._add(Features(), (x,), (x.index.size, 1, 1))
        return View(features, x.index), [column(table) for table in tables]

    def step(self, x: View, step: Step | SampleTernary) -> View:
        return View(self._add(step, (x,), x.node.shape), x.index)

    def linear(self, x: View, scale: ArrayLike = 1, bias: ArrayLike = 0) -> View:
        x, (scale, bias) = self.columns(x, scale, bias)
        return self.step(x, Linear.of(scale, bias))

    def formula(self, function: Callable[..., Floats], *operands: View) -> View:
        """Any function that treats each element alone, on ``[channel, k]`` float32 arrays.

        The fold finds out whether it is part of a quantizer, or a clip, a line or a curve.
        """
        x = operands[0]
        require(
            all(y.node.root is x.node.root and np.array_equal(y.index, x.index) for y in operands),
            "it combines two tensors, other than by adding, multiplying or joining them",
        )
        return View(self._add(Formula(function), operands, x.node.shape), x.index)

    def multiply(self, a: View, b: View) -> View:
        return self.formula(np.multiply, a, b)

    def unknown(self, shape: Sequence[int]) -> View:
        """Stands in for the result of a refused step, so that the later ones can be judged too."""
        self._settled = True
        node = self._add(Source(tuple(shape)), (), _planar(shape))
        return View(node, np.arange(node.size).reshape(shape))

    def add(self, a: View, b: View) -> View:
        require(
            a.node.shape == b.node.shape and np.array_equal(a.index, b.index),
            f"it adds tensors of different shapes or layouts, {a.index.shape} and {b.index.shape}. "
            "Give the shortcut a pool or a 1×1 convolution",
        )
        return View(self._add(Sum(), (a, b), a.node.shape), a.index)

    def convolve(self, x: View, op: Convolution) -> View:
        """A convolution over ``(channels, y, x)``, or over ``(channels, x)`` as one row."""
        self._require_planar(x)
        _require_finite(op)
        before = x.node.op
        if isinstance(before, Average) and before.window.kernel == before.window.stride == (1, 1):
            padding: Any = tuple(np.add(op.padding, before.window.padding).tolist())
            op, x = replace(op, padding=padding), replace(x, node=x.node.inputs[0])
        sizes = zip(op.weights.shape[2:], op.dilation, strict=True)
        span: Any = tuple((size - 1) * dilation + 1 for size, dilation in sizes)
        window = SumPool(kernel=span, stride=op.stride, padding=op.padding)
        return self._slide(op, x, window, len(op.weights))

    def dense(self, x: View, op: Convolution) -> View:
        """A product with ``[filter, feature]`` weights, along the last axis."""
        _require_finite(op)
        filters, features = op.weights.shape
        if features == x.index.size:
            if self.nodes[0].shape[1:] != (1, 1):
                self._rearrange_input(x, (features, 1, 1), channels_last=False)
            weights = View(x.node, x.index.ravel()).gather(op.weights)
            shape = (filters, 1, 1)
        else:
            require(
                features == x.node.shape[0] and x.ordered(channels_last=True),
                "a dense layer must read all of a sample, or all channels of each pixel. "
                "Flatten before it",
            )
            weights, shape = op.weights[:, :, None, None], (filters, *x.node.shape[1:])
        node = self._add(replace(op, weights=weights), (x,), shape)
        return View(node, _numbers(shape, channels_last=True).reshape(*x.index.shape[:-1], filters))

    def max_pool(
        self, x: View, kernel: Pair, stride: Pair, padding: Padding, ceil: bool = False
    ) -> View:
        self._require_planar(x)
        padding = _overhang(x, kernel, stride, padding) if ceil else padding
        op = MaxPool(kernel=kernel, stride=stride, padding=padding)
        return self._slide(op, x, op, x.node.shape[0])

    def average_pool(
        self, x: View, kernel: Pair, stride: Pair, padding: Padding, ceil: bool = False
    ) -> View:
        """Padding counts as zeros."""
        self._require_planar(x)
        require(
            not ceil or _overhang(x, kernel, stride, padding) == padding,
            "its last window hangs over the edge, so its divisor varies. Turn ceil_mode off",
        )
        window = SumPool(kernel=kernel, stride=stride, padding=padding)
        return self._slide(Average(window), x, window, x.node.shape[0])

    def pad(self, x: View, margins: Sequence[Sequence[int]], zeros: bool) -> View:
        """`margins` holds the padding before and after each axis of the batch."""
        sides = np.array(margins)
        require(
            zeros and not sides[:2].any() and sides.min() >= 0,
            "only zeros can be added, and only around the image. To add channels, use a 1×1 "
            "convolution",
        )
        padding: Any = tuple(sides[-2:].T.ravel().tolist())
        return self.average_pool(x, (1, 1), (1, 1), padding)

    def mean(self, x: View, batch_axes: ArrayLike, keep: bool) -> View:
        """The mean over rows, columns or both."""
        axes = (np.atleast_1d(batch_axes) % (x.index.ndim + 1) - 1).tolist()
        require(min(axes) >= 0, "it takes a mean over the batch")
        places = np.unravel_index(x.index, x.node.shape)
        varies = [bool(np.ptp(place, axis=tuple(axes)).any()) for place in places]
        height, width = (
            size if v else 1 for size, v in zip(x.node.shape[1:], varies[1:], strict=True)
        )
        require(
            not varies[0] and height * width == math.prod(x.index.shape[a] for a in axes),
            "a mean can only be taken over whole rows and columns",
        )
        window = SumPool(kernel=(height, width), stride=(height, width))
        shape = (x.node.shape[0], x.node.shape[1] // height, x.node.shape[2] // width)
        first = tuple(place.min(axis=tuple(axes), keepdims=keep) for place in places)
        index = np.asarray(np.ravel_multi_index(first, shape))
        return View(self._add(Average(window), (x,), shape), index)

    def result(self, x: View) -> Result:
        channels_last = not x.ordered()
        require(
            x.ordered(channels_last) and x.index.ndim <= 3,
            "an output has at most three axes besides the batch, with channels first or last. "
            "Rearrange it outside the network",
        )
        return Result(x.node, x.index.shape, channels_last, x.activation)

    def _add(self, op: Operation, inputs: tuple[View, ...], shape: Shape) -> Node:
        require(all(x.activation == "none" for x in inputs), _AFTER_SOFTMAX)
        self.nodes.append(Node(self.name, op, tuple(x.node for x in inputs), shape))
        return self.nodes[-1]

    def _slide(self, op: Operation, x: View, window: SumPool | MaxPool, channels: int) -> View:
        shape = (channels, *window.result(TensorType(x.node.shape, WIDE, 0, 0)).shape[1:])
        index = _numbers(shape)
        return View(self._add(op, (x,), shape), index if x.index.ndim == 3 else index[:, 0])

    def _require_planar(self, x: View) -> None:
        require(x.index.ndim in (2, 3), "only 1-D and 2-D windows are supported")
        shape = _planar(x.index.shape)
        if shape != self.nodes[0].shape or not x.ordered():
            self._rearrange_input(x, shape, channels_last=not x.ordered())
        require(
            shape == x.node.shape and x.ordered(),
            "its input is reshaped or transposed, or was treated differently at each position. "
            "Between convolutions, keep the layout and use per-channel constants",
        )
        self._settled = True

    def _rearrange_input(self, x: View, shape: Shape, channels_last: bool) -> None:
        """Start again with another input layout, if only elementwise steps lie between."""
        node = x.node
        while isinstance((node := node.root).op, SampleTernary | Features):
            node = node.inputs[0]
        if isinstance(node.op, Source) and not self._settled:
            raise _InputLayoutError(shape, channels_last)


def _planar(shape: Sequence[int]) -> Shape:
    require(1 <= len(shape) <= 3, f"a sample has 1 to 3 axes, not {len(shape)}")
    return shape[0], shape[1] if len(shape) == 3 else 1, shape[-1] if len(shape) > 1 else 1


def _numbers(shape: Shape, channels_last: bool = False) -> NDArray[np.int64]:
    numbers = np.arange(math.prod(shape)).reshape(shape)
    return np.moveaxis(numbers, 0, -1) if channels_last else numbers


def _require_finite(op: Convolution) -> None:
    require(
        np.isfinite(op.weights).all() and np.isfinite(op.scale).all(),
        "a weight is NaN or infinite",
    )


def _overhang(x: View, kernel: Pair, stride: Pair, padding: Padding) -> Padding:
    """The padding that gives `ceil_mode`'s windows, the last of which starts inside the data."""
    ends = []
    for axis, size in enumerate(x.node.shape[1:]):
        extent = size + padding[axis]
        last = -(-(extent + padding[axis + 2] - kernel[axis]) // stride[axis]) * stride[axis]
        last -= stride[axis] if last >= extent else 0
        ends.append(max(padding[axis + 2], last + kernel[axis] - extent))
    return padding[0], padding[1], ends[0], ends[1]
