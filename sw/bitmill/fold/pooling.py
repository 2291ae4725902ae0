"""The part of the builder that pools and scales images."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.fold import windows
from bitmill.fold.arranging import Arranger
from bitmill.fold.graph import (
    Average,
    Blend,
    Operation,
    Pick,
)
from bitmill.fold.view import Index, View, numbers, planar
from bitmill.model import WIDE, MaxPool, SumPool, TensorType
from bitmill.model.ops import Padding, Pair
from bitmill.support.record import require

_NO_PADDING = (0, 0, 0, 0)


class Pooler(Arranger):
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
        """Return an average or max pool that gives so many rows and columns, as torch's does."""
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
        """Return the mean over some axes, or else the `largest` value."""
        axes = (np.atleast_1d(batch_axes) % (x.index.ndim + 1) - 1).tolist()
        require(min(axes) >= 0, "it mixes the samples of a batch. Leave that axis out")
        x = self._planar(x) if min(axes) > 0 and x.index.ndim <= 3 else self._whole(x)
        places = np.unravel_index(x.index, x.node.shape)
        varies = [bool(np.ptp(place, axis=tuple(axes)).any()) for place in places]
        height, width = (
            size if v else 1 for size, v in zip(x.node.shape[1:], varies[1:], strict=True)
        )
        if varies[0] or height * width != math.prod(x.index.shape[a] for a in axes):
            return self._mean_across(x, axes, keep, largest)
        window: Any = {"kernel": (height, width), "stride": (height, width)}
        op = MaxPool(**window) if largest else Average(SumPool(**window))
        shape = (x.node.shape[0], x.node.shape[1] // height, x.node.shape[2] // width)
        first = tuple(place.min(axis=tuple(axes), keepdims=keep) for place in places)
        return View(self._add(op, (x,), shape), np.asarray(np.ravel_multi_index(first, shape)))

    def _mean_across(self, x: View, axes: list[int], keep: bool, largest: bool) -> View:
        """Take a `mean` over channels, say: what each result reads is put side by side in a row."""
        shape = x.index.shape
        first, *others = sorted(axes)
        lined_up, window = np.moveaxis(x.index, first, -1), (1, shape[first])
        channels = len(lined_up) if lined_up.ndim > 3 else 1
        row = x.arranged(lined_up.reshape(channels, -1, math.prod(lined_up.shape[-2:])))
        y = (self.max_pool if largest else self.average_pool)(row, window, window, _NO_PADDING)
        y = y.arranged(y.index.reshape(*shape[:first], 1, *shape[first + 1 :]))
        if others:
            y = self.mean(y, np.add(others, 1), True, largest)
        return y if keep else y.arranged(y.index.squeeze(tuple(axes)))

    def _largest_of(self, x: View, taps: list[Index]) -> View:
        """Return a max pool with any taps: each window's are put side by side, some
        more than once.
        """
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
