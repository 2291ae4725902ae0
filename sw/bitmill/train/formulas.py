"""What the training kernels compute for each element. `g` is always the incoming gradient."""

from bitmill.cpu.codegen.ir import Value
from bitmill.cpu.codegen.types import ROUNDER


def moments(x: Value, origin: Value) -> tuple[None, Value, Value]:
    x = x - origin
    return None, x, x * x


def line(x: Value, gain: Value, bias: Value) -> tuple[Value]:
    return (x * gain + bias,)


def correlation(x: Value, g: Value, mean: Value) -> tuple[None, Value, Value]:
    return None, g, g * (x - mean)


def plane(x: Value, g: Value, gain: Value, slope: Value, bias: Value) -> tuple[Value]:
    return (g * gain + (x * slope + bias),)


def relu(x: Value) -> tuple[Value]:
    return (x.compare("lt", 0).select(x.like(0), x),)


def relu_gradient(x: Value, g: Value) -> tuple[Value]:
    return (x.compare("gt", 0).select(g, 0),)


def prelu(x: Value, slope: Value) -> tuple[Value]:
    return (x.compare("gt", 0).select(x, x * slope),)


def prelu_gradient(x: Value, g: Value, slope: Value) -> tuple[Value, Value]:
    positive = x.compare("gt", 0)
    return positive.select(g, g * slope), positive.select(x.like(0), g * x)


def sign(x: Value) -> tuple[Value]:
    return (x.compare("ge", 0).select(x.like(1), -1),)


def bireal_gradient(x: Value, g: Value) -> tuple[Value]:
    size = x.intrinsic("fabs")
    return (size.compare("lt", 1).select((size * -2 + 2) * g, 0),)


def window(x: Value, g: Value, low: Value, high: Value) -> tuple[Value]:
    return ((x.compare("gt", low) & x.compare("lt", high)).select(g, 0),)


def dorefa(x: Value, top: Value, unit: Value) -> tuple[Value]:
    return (_nearest(x * top, x.like(0), top) * unit,)


def learned_step(x: Value, step: Value, inverse: Value, low: Value, high: Value) -> tuple[Value]:
    return (_nearest(x * inverse, low, high) * step,)


def learned_step_gradient(
    x: Value, g: Value, inverse: Value, low: Value, high: Value
) -> tuple[Value, Value]:
    x = x * inverse
    return *window(x, g, low, high), g * (_nearest(x, low, high) - window(x, x, low, high)[0])


def _nearest(x: Value, low: Value, high: Value) -> Value:
    """Clip, and round to an integer with ties to even. NaN stays NaN."""
    x = x.compare("lt", low).select(low, x)
    return x.compare("gt", high).select(high, x) + ROUNDER - ROUNDER
