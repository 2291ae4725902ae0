"""Quantizers as steps of the fold. QONNX's are evaluated by qonnx's own functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qonnx.custom_op.general.bipolar_quant import binary_quant
from qonnx.custom_op.general.intquant import int_quant, max_int, min_int
from qonnx.custom_op.general.trunc import trunc_v1, trunc_v2

from bitmill.fold import grids
from bitmill.fold.float_steps import Column, Curve, Floats, Quantizer, Step, column
from bitmill.support.record import require


def quantizer(op_type: str, options: dict[str, Any], *parameters: NDArray[Any]) -> Step:
    """Return the step of a Quant, BipolarQuant or Trunc node, whose parameters are
    given in order.
    """
    given = [np.asarray(parameter, np.float32) for parameter in parameters]
    scale = np.asarray(parameters[0], np.float64)
    require((scale > 0).all(), "its scale must be positive")
    if op_type == "BipolarQuant":
        return on_grid(
            lambda x: binary_quant(x, given[0]), 0, 1, 2 * scale, np.full_like(scale, 0.5)
        )
    zero, bits = np.asarray(parameters[1], np.float64), given[-1].flat[0]
    require((given[-1] == bits).all() and bits in range(1, 65), "it needs one whole bit width")
    signed, narrow = options.get("signed", 1), options.get("narrow", op_type != "Trunc")
    low, high = limits(options, int(bits), narrow)
    mode = options.get("rounding_mode", "FLOOR" if op_type == "Trunc" else "ROUND")
    if op_type != "Trunc":
        if bits == 1 and signed:
            low, high, scale, zero = 0, 1, 2 * scale, (zero + 1) / 2
        return on_grid(lambda x: int_quant(x, *given, signed, narrow, mode), low, high, scale, zero)
    if len(given) == 4:
        return Quantizer(
            lambda x: np.rint(trunc_v1(x, *given, mode) / scale + zero), None, scale, -zero * scale
        )
    unit = np.asarray(parameters[3], np.float64)
    return on_grid(
        lambda x: trunc_v2(x, *given[:3], narrow, signed, *given[3:], mode),
        low,
        high,
        unit,
        zero / 2 ** np.rint(np.log2(unit / scale)),
    )


def limits(options: dict[str, Any], bits: int, narrow: bool) -> tuple[int, int]:
    """Return a QONNX quantizer's least and greatest integer.

    `narrow` is that attribute's default.
    """
    form = options.get("signed", 1), options.get("narrow", narrow), bits
    return int(min_int(*form)), int(max_int(*form))


def linear(scale: Column, zero: Column, low: int, high: int) -> Step:
    """ONNX's QuantizeLinear, with integers from `low` to `high`, and then its DequantizeLinear."""
    require((scale > 0).all(), "its scale must be positive")
    unit, origin = scale.astype(np.float32), zero.astype(np.float32)
    return on_grid(
        lambda x: ((np.rint(x / unit) + origin).clip(low, high) - origin) * unit,
        low,
        high,
        scale,
        zero,
    )


def multithreshold(levels: NDArray[Any], scale: float, bias: float) -> Step:
    """Return ``[channel, k]`` levels, of which `scale` times the number reached, plus `bias`,
    results.
    """
    require(scale > 0 and not np.isnan(levels).any(), "it needs a positive out_scale and no NaN")
    rows = np.sort(levels, axis=1)

    def apply(x: Floats) -> Floats:
        tables = np.broadcast_to(rows, (len(x), rows.shape[1]))
        reached = [
            np.searchsorted(table, row, "right") for table, row in zip(tables, x, strict=True)
        ]
        return scale * np.array(reached, np.float32) + bias

    return on_grid(apply, 0, rows.shape[1], column(scale), column(-bias / scale))


def on_grid(
    apply: Callable[[Floats], Floats], low: int, high: int, scale: Column, zero: Column
) -> Step:
    """Describe a function that gives ``(q - zero) * scale``, for whole q from `low` to `high`."""
    count = high - low + 1
    return (
        Curve(apply) if count > 256 else grids.quantizer(apply, (low - zero) * scale, scale, count)
    )
