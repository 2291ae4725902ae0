"""A model's float edges as tables of integers, for a host that has no floating point."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bitmill.batches import Layout, pixel_values
from bitmill.model import Model

_SCORE_BITS = 61
"""Leaves an int64 room for its sign, and for rounding up."""


@dataclass(frozen=True)
class PixelCodes:
    """A model's preprocessing and input quantizer together, for every uint8 value."""

    codes: NDArray[np.int32]
    """``[table, pixel]``, counted from the lowest code. No two tables are alike."""
    tables: NDArray[np.intp]
    """The table of each element on the stream. The list repeats until the sample ends."""
    in_order: bool
    """Whether the stream has the elements in the order of an image's rows, pixels and colours."""

    @classmethod
    def of(cls, model: Model) -> Self:
        edge, values = model.input, pixel_values(model)
        colours = values.shape[1]
        field = "levels" if edge.multiplier is None else "multiplier"
        quantizers, quantizer = np.unique(getattr(edge, field), axis=0, return_inverse=True)
        shape = len(quantizers), colours, 1
        every_pair = edge.model_copy(
            update={field: quantizers, "shape": shape, "channels_last": False}
        )
        quantized = every_pair.quantize(np.tile(values, len(quantizers))).reshape(len(values), -1)
        codes, table = np.unique(quantized.T, axis=0, return_inverse=True)
        order = stream_order(model)
        tables = table.ravel()[np.resize(quantizer, order.size) * colours + order % colours]
        periods = (x for x in range(1, order.size + 1) if order.size % x == 0)
        period = next(x for x in periods if (tables.reshape(-1, x) == tables[:x]).all())
        return cls(
            (codes - edge.encoding.low) // edge.encoding.step,
            tables[:period],
            bool((order == np.arange(order.size)).all()),
        )


def stream_order(model: Model) -> NDArray[np.intp]:
    """Return, for each element on the stream, its place in an image."""
    edge, layout = model.input, Layout.of(model.input)
    places = np.arange(edge.type.size).reshape(layout.shape)
    source = np.moveaxis(places, -1, 0) if layout.channels_first else places
    source = source.reshape(edge.source_shape)
    tensor = (np.moveaxis(source, -1, 0) if edge.channels_last else source).reshape(edge.shape)
    return np.moveaxis(tensor, 0, -1).ravel()


def score_shift(model: Model) -> int:
    """Return the fraction bits that make every output's scale and bias whole, as far as
    scores fit.
    """
    needed, largest = 0, 0.0
    for output in model.outputs:
        kind = model.types[output.layer]
        reach = max(1, abs(kind.low), abs(kind.high)) * np.abs(output.scale, dtype=np.float64)
        largest = max(largest, (reach + np.abs(output.bias)).max())
        for value in (*output.scale.tolist(), *output.bias.tolist()):
            needed = max(needed, value.as_integer_ratio()[1].bit_length() - 1)
    return min(needed, _SCORE_BITS - math.frexp(largest)[1])


def fixed_point(values: NDArray[np.float32], shift: int) -> list[int]:
    return [round(math.ldexp(value, shift)) for value in values.tolist()]
