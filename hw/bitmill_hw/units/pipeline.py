"""Registers for fixed-latency pipelines, which need no reset and no handshake."""

from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value

from bitmill_hw.fabric import Fabric


def _name(value: Any) -> str:
    return str(getattr(Value.cast(value), "name", "stage"))


def delay(m: Module, value: Any, cycles: int = 1, *, name: str = "") -> Any:
    """Return `value`, some cycles later."""
    assert cycles >= 0
    name = name or _name(value)
    for _ in range(cycles):
        later = Signal(value.shape(), reset_less=True, name=name)
        m.d.sync += later.eq(value)
        value = later
    return value


def delay_wide(m: Module, value: Any, cycles: int, *, name: str) -> Any:
    """Like `delay`, but always in flip-flops. As a shift register, each bit would take a LUT."""
    for _ in range(cycles):
        value = delay(m, value, name=name)
        Value.cast(value).attrs["keep"] = 1
    return value


def delay_strobe(m: Module, strobe: Any, cycles: int = 1, *, name: str = "") -> Any:
    """Like `delay`, for signals that start things, and so must not outlive a reset."""
    assert cycles >= 0
    name = name or _name(strobe)
    for _ in range(cycles):
        later = Signal(strobe.shape(), name=name)
        m.d.sync += later.eq(strobe)
        strobe = later
    return strobe


def register(m: Module, shape: Any, value: Any, name: str) -> Any:
    """Return `value` a cycle later, cut or extended to a shape."""
    signal = Signal(shape, reset_less=True, name=name)
    m.d.sync += signal.eq(value)
    return signal


def register_or_zero(m: Module, value: Value, enable: Value, name: str) -> Any:
    """Return `value` or zero a cycle later, in the form that takes a flip-flop's own
    reset input.
    """
    return register(m, value.shape(), Mux(enable, value, 0), name)


def wire(m: Module, value: Any, *, name: str = "wire") -> Any:
    """Give an expression a signal, so that its users share one copy of it."""
    signal = Signal(value.shape(), name=name)
    m.d.comb += signal.eq(value)
    return signal


def kept(m: Module, value: Value, name: str) -> Signal:
    """Return a wire that synthesis must end a LUT at, and so cannot make a link of a
    longer chain.
    """
    signal: Signal = wire(m, value, name=name)
    signal.attrs["keep"] = 1
    return signal


def gate(value: Value, enable: Value) -> Value:
    """Return `value` or zero, as one word-wide AND."""
    return value & enable.replicate(len(value))


def add_to(steady: Value, late: Value, carry: Any = 0) -> Value:
    """Their sum, as wide as the wider. Synthesis can fold the gates that make `late` into it.

    For that, `steady` must be the operand that reaches the carry chain, and synthesis keeps the
    operands' order only in a subtraction.
    """
    width = max(len(steady), len(late))
    steady, late = (
        Cat(x, (x[-1] if x.shape().signed else Const(0)).replicate(width - len(x)))
        for x in (steady, late)
    )
    return (Cat(0, steady) - ~Cat(carry, late))[1:][:width]


def below(fabric: Fabric, a: Value, b: Value) -> Value:
    """Return ``a < b``.

    Unless synthesis packs a comparison, it may add a needless test for equality.
    """
    return a < b if fabric.gates_in_adders else (a - b)[-1]


def any_of(values: Iterable[Value]) -> Value:
    return reduce(or_, values)


def choose(index: Value, options: list[Any]) -> Any:
    """Return the option at an index, as a tree of two-way choices.

    Any other index gives one of them.
    """
    level = [Value.cast(option) for option in options]
    for bit in index:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [Mux(bit, odd, even) for even, odd in pairs] + level[len(level) // 2 * 2 :]
    return level[0]


def countdown(
    m: Module, name: str, count: Value, *, enable: Value, load: Value, steps: Any = 1
) -> Signal:
    """Add a loop of ``count + 1`` iterations that restarts by itself.

    The result is high in its last one.

    `load` and `steps` count only while `enable` is high. So a whole nest of loops can share one
    `enable`, which may come late in the cycle, since no logic follows it.
    """
    left = Signal(len(count), reset_less=True, name=f"{name}_left")
    last = Signal(reset_less=True, name=f"{name}_last")
    with m.If(enable):
        with m.If(load | last & steps):
            m.d.sync += [left.eq(count), last.eq(count == 0)]
        with m.Else():
            m.d.sync += [left.eq(left - steps), last.eq(left == steps)]
    return last
