"""An output's activation and rounding for exported code, which cannot count on a maths library."""

import math
from typing import assert_never

import numpy as np

from bitmill.cpu.codegen.ir import Function, Value, Variable
from bitmill.cpu.codegen.memory import Buffer, Offset, Pointer
from bitmill.cpu.codegen.types import F32, Type
from bitmill.model import Output, Rounding

_SQUARINGS = 10
_ROUNDER = 1.5 * 2**52


def _resized(x: Value, bits: int) -> Value:
    return x.cast("fpext" if bits > x.type.bits else "fptrunc", x.type._replace(bits=bits))


def _larger(x: Value, other: Value | float) -> Value:
    return x.compare("gt", other).select(x, other)


def _exp(x: Value) -> Value:
    """Return exp(x) for x ≤ 0, from a short series for exp(x / 1024), squared ten times."""
    x = _larger(x, -128) * 2.0**-_SQUARINGS
    y = x.like(1)
    for k in range(8, 0, -1):
        y = y * x * (1 / k) + 1
    for _ in range(_SQUARINGS):
        y *= y
    return y


def _log(x: Value) -> Value:
    """Return log(x) for x ≥ 1, by Newton's method from the estimate in a float's own bits."""
    bits = _resized(x, 32).view(32)
    y = (bits.cast("sitofp", x.type) * 2.0**-23 - 127) * math.log(2)
    for _ in range(4):
        y += x * _exp(y * -1) - 1
    return y


def _sigmoid(x: Value) -> Value:
    small = _exp(_larger(x, x * -1) * -1)
    return x.compare("lt", 0).select(small, 1) / (small + 1)


def _rounded(y: Value, rounding: Rounding | None) -> Value:
    """Return a float64 result as float32, on the closing quantizer's grid if there is one."""
    y = _resized(y, 32)
    if rounding is None:
        return y
    step = float(np.float32(rounding.step))
    steps = _larger(_resized(y / step, 64), rounding.low)
    steps = steps.compare("lt", rounding.high).select(steps, rounding.high)
    return _resized(steps + _ROUNDER - _ROUNDER, 32) * step


def _apply(
    code: Function, edge: Output, start: Pointer, length: int, pitch: int, lanes: int
) -> None:
    """Finish a line of `length` elements, `pitch` bytes apart, in each of some lanes."""

    def value(k: Offset) -> Value:
        return _resized(code.load(F32._replace(lanes=lanes), start + k * pitch), 64)

    if edge.activation in ("softmax", "log_softmax"):
        largest, total = Variable(value(0)), Variable(code.literal(Type(64, lanes, True), 0))
        for k in code.loop(1, length):
            largest.value = _larger(value(k), largest.value)
        for k in code.loop(0, length):
            total.value += _exp(value(k) - largest.value)
        log_total = _log(total.value)
    for k in code.loop(0, length):
        y = value(k)
        match edge.activation:
            case "none":
                pass
            case "relu":
                y = _larger(y, 0)
            case "sigmoid":
                y = _sigmoid(y)
            case "softmax":
                y = _exp(y - largest.value - log_total)
            case "log_softmax":
                y = y - largest.value - log_total
            case _:
                assert_never(edge.activation)
        code.store(_rounded(y, edge.rounding), start + k * pitch)


def activate(code: Function, edge: Output, floats: Buffer, lanes: int) -> None:
    """Do what `Output.activate` does, in place."""
    length, inner = 1, floats.size // 4
    if edge.activation in ("softmax", "log_softmax"):
        axis = len(edge.source_shape) - 1 if edge.axis is None else edge.axis
        length, inner = edge.source_shape[axis], math.prod(edge.source_shape[axis + 1 :])
    whole, rest = divmod(inner, lanes)
    for outer in code.loop(0, floats.size, 4 * length * inner):
        for first in code.loop(0, whole * lanes, lanes):
            _apply(code, edge, floats.at(outer + first * 4), length, 4 * inner, lanes)
        for first in code.loop(inner - rest, inner):
            _apply(code, edge, floats.at(outer + first * 4), length, 4 * inner, 1)
