"""The geometry of pools and transposed convolutions, as plain arrays."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.fold.graph import Convolution
from bitmill.fold.staircase import narrowest
from bitmill.fold.view import Index
from bitmill.model.ops import Padding, Pair
from bitmill.support.record import require


def overhang(sizes: tuple[int, ...], span: Pair, stride: Pair, padding: Padding) -> Padding:
    """Return the padding that gives `ceil_mode`'s windows, the last of which starts inside the
    data.
    """
    ends = []
    for axis, size in enumerate(sizes):
        extent = size + padding[axis]
        last = -(-(extent + padding[axis + 2] - span[axis]) // stride[axis]) * stride[axis]
        last -= stride[axis] if last >= extent else 0
        ends.append(max(padding[axis + 2], last + span[axis] - extent))
    return padding[0], padding[1], ends[0], ends[1]


def taps(size: int, kernel: int, stride: int, before: int, after: int, dilation: int = 1) -> Index:
    """Return ``[window, tap]``: the places along one axis that a window covers, some perhaps
    outside.
    """
    starts = np.arange(-before, size + after - (kernel - 1) * dilation, stride)
    require(len(starts), f"a window of {kernel} does not fit its input of {size}")
    return starts[:, None] + dilation * np.arange(kernel)


def adaptive_taps(size: int, count: int) -> Index:
    """Return the `taps` of an adaptive pool. A shorter window is filled out with places outside."""
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    places = starts[:, None] + np.arange((ends - starts).max())
    return np.where(places < ends[:, None], places, -1)


def even_windows(places: Index, size: int) -> tuple[int, int] | None:
    """Return the kernel and stride of an unpadded pool, if one has just these taps."""
    kernel, stride = places.shape[1], int(places[1, 0]) if len(places) > 1 else size
    regular = stride > 0 and np.array_equal(places, taps(size, kernel, stride, 0, 0))
    return (kernel, stride) if regular else None


def averaging(places: Index, size: int, counted: tuple[int, int]) -> NDArray[np.float64]:
    """Return ``[window, place]`` weights.

    Each divisor is the number of taps in the range `counted`.
    """
    divisors = ((counted[0] <= places) & (places < counted[1])).sum(axis=1, keepdims=True)
    return (places[:, :, None] == np.arange(size)).sum(axis=1) / divisors


def by_phases(
    op: Convolution, sizes: tuple[int, ...], extra: Pair
) -> tuple[Convolution, tuple[slice, slice]]:
    """Return a transposed convolution as a plain one, with a filter for each place in a stride's
    block.

    After depth-to-space, the slices give its result. `extra` is the output padding.
    """
    stride, kernel = np.array(op.stride), np.array(op.weights.shape[2:])
    span, crop = (kernel - 1) * op.dilation + 1, np.array(op.padding[:2])
    wanted = (np.array(sizes) - 1) * stride + span - crop - op.padding[2:] + extra
    require(wanted.min() > 0 and crop.min() >= 0, "its padding leaves no result")
    count = -(-span // stride)
    spread = np.zeros((*op.weights.shape[:2], *(count * stride)), op.weights.dtype)
    spread[:, :, : span[0] : op.dilation[0], : span[1] : op.dilation[1]] = op.weights
    phases = spread.reshape(*spread.shape[:2], count[0], stride[0], count[1], stride[1])
    weights = phases[:, :, ::-1, :, ::-1].transpose(0, 3, 5, 1, 2, 4)
    first, last = np.minimum(crop // stride, count - 1), (crop + wanted - 1) // stride
    padding: Any = (*(count - 1 - first).tolist(), *(last + 1 - sizes).clip(0).tolist())
    plain = replace(
        op,
        weights=weights.reshape(-1, *weights.shape[3:]),
        stride=(1, 1),
        padding=padding,
        dilation=(1, 1),
    )
    if len(op.scale) > 1:
        plain = replace(plain, scale=op.scale.repeat(stride.prod(), axis=0))
    if op.encoding and op.encoding.step == 2 and spread.size > op.weights.size:
        plain = replace(plain, encoding=narrowest(op.encoding.low, op.encoding.high))
        if plain.encoding is None:  # With the zeros, 8-bit odd weights would need a ninth bit.
            floats = plain.weights * plain.scale[:, :, None, None].astype(np.float32)
            plain = replace(plain, weights=floats, scale=np.ones((1, 1)))
    (top, left), (rows, columns) = crop - first * stride, wanted
    return plain, (slice(top, top + rows), slice(left, left + columns))
