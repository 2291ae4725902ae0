"""Softmax for exported code, which cannot count on a maths library."""

import math

from bitmill.cpu.codegen.ir import Function
from bitmill.cpu.codegen.memory import Buffer, Offset
from bitmill.cpu.codegen.values import F32, Type, Value, Variable
from bitmill.model import Output

_F64 = Type(64, real=True)
_SQUARINGS = 10


def _exp(x: Value) -> Value:
    """For x ≤ 0: a short series for exp(x / 1024), squared ten times."""
    x = x.compare("gt", -128).select(x, -128) * 2.0**-_SQUARINGS
    y = x.like(1)
    for k in range(8, 0, -1):
        y = y * x * (1 / k) + 1
    for _ in range(_SQUARINGS):
        y *= y
    return y


def _log(x: Value) -> Value:
    """For x ≥ 1: Newton's method, from the estimate that a float's own bits give."""
    bits = x.cast("fptrunc", F32).view(32).lane(0)
    y = (bits.cast("sitofp", _F64) * 2.0**-23 - 127) * math.log(2)
    for _ in range(4):
        y += x * _exp(y * -1) - 1
    return y


def activate(code: Function, edge: Output, floats: Buffer) -> None:
    """Apply the output's softmax or log-softmax, in place, along its last axis."""
    length = edge.source_shape[-1] if edge.source_shape else 1
    for row in code.loop(0, floats.size, 4 * length):

        def logit(k: Offset, row: Offset = row) -> Value:
            return code.load(F32, floats.at(row + k * 4)).cast("fpext", _F64)

        largest, total = Variable(logit(0)), Variable(code.literal(_F64, 0))
        for k in code.loop(1, length):
            x, best = logit(k), largest.value
            largest.value = x.compare("gt", best).select(x, best)
        for k in code.loop(0, length):
            total.value += _exp(logit(k) - largest.value)
        log_total = _log(total.value)
        for k in code.loop(0, length):
            y = logit(k) - largest.value - log_total
            y = _exp(y) if edge.activation == "softmax" else y
            code.store(y.cast("fptrunc", F32), floats.at(row + k * 4))
