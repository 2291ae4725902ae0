"""Typed scalars and vectors of LLVM IR, whose operators write instructions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from bitmill.cpu.codegen.ir import Function


class Type(NamedTuple):
    bits: int
    lanes: int = 0
    """0 for a scalar."""
    real: bool = False

    @cache  # noqa: B019
    def __str__(self) -> str:
        element = {32: "float", 64: "double"}[self.bits] if self.real else f"i{self.bits}"
        return f"<{self.lanes} x {element}>" if self.lanes else element

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell it."""
        return f"v{self.lanes}" * bool(self.lanes) + f"{'f' if self.real else 'i'}{self.bits}"


I32 = Type(32)
F32 = Type(32, real=True)
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
"""Adding it rounds a small float32 to an integer, ties to even, and leaves that in the low bits."""


def _operator(integer: str, real: str = "") -> Any:
    def apply(self: Value, other: Value | float) -> Value:
        name = real if self.type.real else integer
        return self.code.pure(self.type, f"{name} {self}, {self.like(other).name}")

    return apply


@dataclass(eq=False)
class Value:
    """A register. Integers are signed, and wrap."""

    code: Function
    type: Type
    name: str

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("sdiv", "fdiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Value | float) -> Value:
        """A number as a constant of this type."""
        return other if isinstance(other, Value) else self.code.literal(self.type, other)

    def shifted_down(self, bits: int) -> Value:
        """Shift right, filling with zeros."""
        return self.code.pure(self.type, f"lshr {self}, {self.like(bits).name}")

    def compare(self, relation: str, other: Value | float) -> Value:
        """A mask. `relation` is eq, ne, lt, le, gt or ge."""
        prefix = "fcmp o" if self.type.real else "icmp " if relation in ("eq", "ne") else "icmp s"
        text = f"{prefix}{relation} {self}, {self.like(other).name}"
        return self.code.pure(Type(1, self.type.lanes), text)

    def select(self, yes: Value, no: Value | float) -> Value:
        return self.code.pure(yes.type, f"select {self}, {yes}, {yes.like(no)}")

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """One of LLVM's overloaded intrinsics, whose operands and result share a type."""
        operands = map(self.like, others)
        return self.code.call(f"llvm.{name}.{self.type.suffix}", self.type, self, *operands)

    def reduce(self, operation: str) -> Value:
        name = f"llvm.vector.reduce.{operation}.{self.type.suffix}"
        return self.code.call(name, Type(self.type.bits), self)

    def cast(self, instruction: str, type_: Type) -> Value:
        if type_ == self.type:
            return self
        return self.code.pure(type_, f"{instruction} {self} to {type_}")

    def resize(self, bits: int, signed: bool = True) -> Value:
        """Truncate or extend each lane."""
        instruction = "trunc" if bits < self.type.bits else "sext" if signed else "zext"
        return self.cast(instruction, Type(bits, self.type.lanes))

    def view(self, bits: int) -> Value:
        """The same bits, as integer lanes of another size."""
        return self.cast("bitcast", Type(bits, self.type.bits * max(self.type.lanes, 1) // bits))

    def shuffle(self, lanes: Sequence[int | None], other: Value | None = None) -> Value:
        """Pick lanes of this vector followed by `other`. None leaves a lane undefined."""
        picks = ", ".join(f"i32 {'undef' if lane is None else lane}" for lane in lanes)
        text = f"shufflevector {self}, {other or self}, <{len(lanes)} x i32> <{picks}>"
        return self.code.pure(self.type._replace(lanes=len(lanes)), text)

    def lane(self, lane: int) -> Value:
        return self.code.pure(self.type._replace(lanes=0), f"extractelement {self}, i32 {lane}")

    def pinned(self, constraint: str) -> Value:
        """The same value, finished at this point: LLVM's own order would spill a tile's sums.

        The assembly is empty, and must stay so: llvmlite can assemble only for its own host.
        """
        return self.code.emit(
            self.type, f'call {self.type} asm sideeffect "", "={constraint},0"({self})'
        )

    def splat(self, lanes: int) -> Value:
        return self.cast("bitcast", self.type._replace(lanes=1)).shuffle([0] * lanes)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join a power of two of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = concatenate(vectors[:half]), concatenate(vectors[half:])
    return first.shuffle(range(2 * first.type.lanes), second)


class Variable:
    """A value that changes in loops and branches."""

    def __init__(self, initial: Value) -> None:
        self._code, self._type = initial.code, initial.type
        self._slot = self._code.slot(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._code.emit(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, value: Value) -> None:
        self._code.write(f"store {value}, ptr {self._slot}")
