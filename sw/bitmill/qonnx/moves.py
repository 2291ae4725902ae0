"""The nodes that only move elements. Each is followed by running it on the elements' numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bitmill.fold import View
from bitmill.fold.following import Scrambled, batch_numbers, follow
from bitmill.qonnx.context import Context, Handlers
from bitmill.qonnx.file import attributes
from bitmill.support.record import require

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "DebugMarker")
MOVES = (
    *_RESHAPES, "Transpose", "Slice", "Split", "Gather", "GatherND", "GatherElements", "Expand",
    "Tile", "DepthToSpace", "SpaceToDepth",
)  # fmt: skip
_FLOAT_BITS = 24
_NEGLIGIBLE = 1e-5


def _move(
    context: Context, node: NodeProto, x: View | Scrambled, *_: Any
) -> list[View | Scrambled]:
    index = batch_numbers(x, context.file.batch)
    if node.op_type in _RESHAPES:
        results = [index.reshape(context.tensors[node.output[0]].shape)]
    else:
        # Every op takes float32, which holds only so many bits of a number at a time.
        function, shifts = context.executor.on_floats(node), range(0, 48, _FLOAT_BITS)
        digits = [
            [y.astype(np.int64) << shift for y in function((index >> shift) % 2**_FLOAT_BITS)]
            for shift in shifts[: 1 + (index.max() >= 2**_FLOAT_BITS)]
        ]
        results = [np.sum(parts, axis=0) for parts in zip(*digits, strict=True)]
    return [follow(x, y, context.file.batch) for y in results]


def _concat(context: Context, node: NodeProto, *operands: Any) -> View:
    """Constants count as padding, as the zeros do that widen a shortcut."""
    axis = attributes(node)["axis"]
    places = [place for place, x in enumerate(operands) if isinstance(x, View)]
    y = context.builder.concat([operands[place] for place in places], axis)
    for place in (*reversed(range(places[0])), *range(places[0], len(operands))):
        if place not in places and (x := operands[place]).size:
            require(
                not places[0] < place < places[-1] and x.min() == x.max(),
                "it joins a constant. That must come first or last, and hold one value",
            )
            margins = np.zeros((x.ndim, 2), int)
            margins[axis, int(place > places[0])] = x.shape[axis]
            y = context.builder.pad(y, margins.tolist(), float(x.min()))
    return y


def _pad(
    context: Context,
    node: NodeProto,
    x: View,
    pads: Any = None,
    value: Any = None,
    axes: Any = None,
) -> Any:
    options = attributes(node)
    if options.get("mode", "constant") != "constant":
        return _move(context, node, x)
    margins = np.zeros((2, x.index.ndim + 1), int)
    pads = options["pads"] if pads is None else pads
    margins[:, slice(None) if axes is None else axes] = np.reshape(pads, (2, -1))
    fill = value.item() if value is not None and value.size else options.get("value", 0)
    return context.builder.pad(x, margins.T.tolist(), float(fill))


def _resize(context: Context, node: NodeProto, x: View, *_: Any) -> Any:
    options = attributes(node)
    require(
        options.get("coordinate_transformation_mode") != "tf_crop_and_resize",
        "it may read outside its input. Crop with a slice, and resize that",
    )
    if options.get("mode", "nearest") == "nearest":
        return _move(context, node, x)
    before, after = (context.tensors[name].shape for name in (node.input[0], node.output[0]))
    require(
        len(before) in (3, 4) and before[:2] == after[:2],
        "it must blend rows and columns only, with the channels first",
    )
    matrices = [_blend_matrix(context, node, before, axis) for axis in range(2, len(before))]
    return context.builder.resample(x, *[np.ones((1, 1)), *matrices][-2:])


def _blend_matrix(
    context: Context, node: NodeProto, shape: tuple[int, ...], axis: int
) -> NDArray[np.float64]:
    """Return ``[result, place]`` weights: what the node makes of one lit row or column in each
    channel.
    """
    function, channels, size = context.executor.on_floats(node), shape[1], shape[axis]
    parts = []
    for start in range(0, size, channels):
        lit = np.eye(channels, size, start).reshape(channels, size, *[1] * (len(shape) - 3))
        (y,) = function(np.broadcast_to(np.moveaxis(lit, 1, axis - 1), shape))
        y = np.moveaxis(y[0], axis - 1, 1)
        parts.append(y.reshape(*y.shape[:2], -1)[:, :, 0])
    matrix = np.concatenate(parts)[:size].T.astype(np.float64)
    matrix[np.abs(matrix) < _NEGLIGIBLE] = 0
    return matrix / matrix.sum(axis=1, keepdims=True)


HANDLERS: Handlers = {
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Concat": _concat,
    "Pad": _pad,
}
