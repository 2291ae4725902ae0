"""A hard multiplier with its registers."""

from amaranth import ClockSignal, Instance, Module, Signal, Value

from bitmill_hw.frame import Frame
from bitmill_hw.units.pipeline import delay


def multiplier_latency(frame: Frame) -> int:
    return 1 if frame.frugal else 2


def multiply(m: Module, frame: Frame, a: Value, b: Value) -> Value:
    """Return the product, `multiplier_latency` cycles later."""
    a, b = (_operand(m, frame, x) for x in (a, b))
    return delay(m, a * b, name="product")


def _operand(m: Module, frame: Frame, value: Value) -> Value:
    # A register that fed several multipliers could lie close to only one of them.
    if frame.fabric.bare_multipliers:
        return own_register(m, value)
    return delay(m, value, multiplier_latency(frame) - 1, name="factor")


def own_register(m: Module, value: Value) -> Value:
    """Return `value` a cycle later, in flip-flops that synthesis does not merge with any others."""
    copy = Signal(value.shape(), name="factor")
    m.submodules += Instance(
        "bitmill_copy", p_WIDTH=len(value), i_clk=ClockSignal(), i_d=value, o_q=copy
    )
    return copy
