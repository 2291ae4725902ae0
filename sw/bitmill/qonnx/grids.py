"""Recovering a layer's integer weights from the constant part of a file."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bitmill.fold.graph import Convolution
from bitmill.fold.staircase import narrowest
from bitmill.fold.steps import Quantizer, column
from bitmill.model import BIPOLAR, Encoding
from bitmill.qonnx.file import Tensors, attributes
from bitmill.qonnx.quantizers import quantizer
from bitmill.record import require

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "DebugMarker")


@dataclass(frozen=True, eq=False)
class Grid:
    """A constant's elements are whole multiples of `scale`, which has the constant's shape."""

    scale: NDArray[Any]
    encoding: Encoding | None
    """What its quantizer states, if those multiples fit in 8 bits."""


def along_axis(
    parameter: NDArray[Any], options: dict[str, Any], shape: tuple[int, ...]
) -> NDArray[np.float32]:
    """A scale or zero point of a QuantizeLinear or DequantizeLinear, made to broadcast."""
    numbers = parameter.astype(np.float32)
    if numbers.size == 1:
        return numbers.reshape(())
    axis = options.get("axis", 1) % len(shape)
    if block := options.get("block_size"):
        return numbers.take(np.arange(shape[axis]) // block, axis=axis)
    return numbers.reshape(-1, *[1] * (len(shape) - 1 - axis))


def follow(node: NodeProto, tensors: Tensors, grids: dict[str, Grid]) -> Grid | None:
    """The grid of a constant node's result, if a quantizer made it."""
    shape, options = tensors[node.output[0]].shape, attributes(node)
    operands = [tensors[name] for name in node.input if name]
    if node.op_type == "DequantizeLinear" and not operands[0].dtype.name.startswith("float"):
        return Grid(np.broadcast_to(along_axis(operands[1], options, shape), shape), None)
    if node.op_type in ("Quant", "IntQuant", "BipolarQuant"):
        step = quantizer(node.op_type, options, *operands[1:])
        if isinstance(step, Quantizer) and not step.bias.any():
            return Grid(np.broadcast_to(step.scale, shape), step.encoding)
        return Grid(np.broadcast_to(operands[1], shape), None)
    if node.op_type == "Mul" and node.input[0] not in grids:
        grid, operands = grids.get(node.input[1]), operands[::-1]
    else:
        grid = grids.get(node.input[0]) if node.input else None
    if grid is None:
        return None
    if node.op_type in RESHAPES:
        return Grid(grid.scale.reshape(shape), grid.encoding)
    if node.op_type == "Transpose":
        return Grid(grid.scale.transpose(options.get("perm")), grid.encoding)
    if node.op_type in ("Mul", "Div"):
        factor = operands[1].astype(np.float64) ** (1 if node.op_type == "Mul" else -1)
        return Grid(grid.scale * factor, grid.encoding)
    return None


def integer_weights(values: NDArray[Any], grid: Grid | None, order: list[int]) -> Convolution:
    """Weights with their axes in `order`. Those with no quantizer count only if they are whole."""
    scale = np.broadcast_to(1.0, values.shape) if grid is None else grid.scale
    values, scale = values.transpose(order), scale.transpose(order)
    require(np.isfinite(values).all(), "a weight is NaN or infinite")
    first = scale[(slice(None), *[slice(1)] * (scale.ndim - 1))]
    require(
        (scale == first).all(),
        "its weights have several scales in one filter. Use one scale for each output channel",
    )
    multiples = values / np.where(first == 0, 1, first).astype(np.float32)
    integers = np.rint(multiples)
    if grid is None and not np.array_equal(integers, multiples):
        return Convolution(values)
    encoding = grid.encoding if grid and first.all() else None
    if encoding is None:
        bipolar = (np.abs(integers) == 1).all()
        encoding = BIPOLAR if bipolar else narrowest(integers.min(), integers.max())
    require(
        encoding and np.abs(multiples - integers).max() < 1e-3,
        "its weights, less their zero point, are not integers of at most 8 bits. Use fewer bits, "
        "or a zero point of 0",
    )
    return Convolution(integers, encoding, column(first))
