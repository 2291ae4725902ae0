"""Registers for fixed-latency pipelines, which need no reset and no handshake."""

from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any

from amaranth import Module, Signal, Value


def delay(m: Module, value: Any, cycles: int = 1, *, name: str = "stage") -> Any:
    """`value`, some cycles later."""
    for _ in range(cycles):
        later = Signal(value.shape(), reset_less=True, name=name)
        m.d.sync += later.eq(value)
        value = later
    return value


def delay_strobe(m: Module, strobe: Any, cycles: int = 1) -> Any:
    """Like `delay`, for signals that start things, and so must not outlive a reset."""
    for _ in range(cycles):
        later = Signal(strobe.shape(), name="strobe")
        m.d.sync += later.eq(strobe)
        strobe = later
    return strobe


def wire(m: Module, value: Any, *, name: str = "wire") -> Any:
    """Give an expression a signal, so that its users share one copy of it."""
    signal = Signal(value.shape(), name=name)
    m.d.comb += signal.eq(value)
    return signal


def gate(value: Value, enable: Value) -> Value:
    """`value` or zero, as one word-wide AND."""
    return value & enable.replicate(len(value))


def any_of(values: Iterable[Value]) -> Value:
    return reduce(or_, values)
