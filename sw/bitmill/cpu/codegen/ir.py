"""Writing a function in LLVM IR, with typed values, linear addresses and structured loops.

Equal pure expressions are written once, and address arithmetic moves out of the loops that it does
not depend on. So LLVM needs only its cheapest passes, which keeps compilation short.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitmill.cpu.codegen.memory import Buffer, Index, Offset, Pointer
from bitmill.cpu.codegen.types import Type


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
        """Return a number as a constant of this type."""
        return other if isinstance(other, Value) else self.code.literal(self.type, other)

    def shifted_down(self, bits: int) -> Value:
        """Shift right, filling with zeros."""
        return self.code.pure(self.type, f"lshr {self}, {self.like(bits).name}")

    def compare(self, relation: str, other: Value | float) -> Value:
        """Return a mask of where `relation` holds, which is eq, ne, lt, le, gt or ge."""
        prefix = "fcmp o" if self.type.real else "icmp " if relation in ("eq", "ne") else "icmp s"
        text = f"{prefix}{relation} {self}, {self.like(other).name}"
        return self.code.pure(Type(1, self.type.lanes), text)

    def select(self, yes: Value, no: Value | float) -> Value:
        return self.code.pure(yes.type, f"select {self}, {yes}, {yes.like(no)}")

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Call one of LLVM's overloaded intrinsics, whose operands and result share a type."""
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
        """Return the same bits, as integer lanes of another size."""
        return self.cast("bitcast", Type(bits, self.type.bits * max(self.type.lanes, 1) // bits))

    def shuffle(self, lanes: Sequence[int | None], other: Value | None = None) -> Value:
        """Pick lanes of this vector followed by `other`. None leaves a lane undefined."""
        picks = ", ".join(f"i32 {'undef' if lane is None else lane}" for lane in lanes)
        text = f"shufflevector {self}, {other or self}, <{len(lanes)} x i32> <{picks}>"
        return self.code.pure(self.type._replace(lanes=len(lanes)), text)

    def lane(self, lane: int) -> Value:
        return self.code.pure(self.type._replace(lanes=0), f"extractelement {self}, i32 {lane}")

    def pinned(self, constraint: str) -> Value:
        """Finish the value at this point, because LLVM's own order would spill a tile's sums.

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


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[str, str] = field(default_factory=dict)


class Function:
    """A function being written. Each buffer that it touches becomes an argument."""

    def __init__(self, pointer_bits: int) -> None:
        self.word = Type(pointer_bits)
        self.arguments: dict[Buffer, str] = {}
        self.declarations: set[str] = set()
        self._scopes = [_Scope()]
        self._slots: list[str] = []
        self._depths: dict[str, int] = {}
        self._names = 0

    def text(self) -> str:
        """Return the definition, from the argument list on."""
        arguments = ", ".join(f"ptr {name}" for name in self.arguments.values())
        body = "\n".join([*self._slots, *self._scopes[0].lines, "ret void"])
        return f"({arguments}) #0 {{\n{body}\n}}"

    def _name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def write(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    def slot(self, type_: Type) -> str:
        name = self._name()
        self._slots.append(f"{name} = alloca {type_}")
        return name

    def emit(self, type_: Type, text: str) -> Value:
        name = self._name()
        self.write(f"{name} = {text}")
        self._depths[name] = len(self._scopes) - 1
        return Value(self, type_, name)

    def _once(self, text: str, depth: int) -> str:
        for scope in self._scopes:
            if text in scope.known:
                return scope.known[text]
        name = self._scopes[depth].known[text] = self._name()
        self._scopes[depth].lines.append(f"{name} = {text}")
        self._depths[name] = depth
        return name

    def pure(self, type_: Type, text: str) -> Value:
        return Value(self, type_, self._once(text, len(self._scopes) - 1))

    def _advanced(self, total: str, terms: Mapping[str, int], operation: str) -> str:
        """Add terms from the outermost in, each in the loop where it changes and no deeper."""
        for name in sorted(terms, key=lambda name: self._depths.get(name, 0)):
            depth = self._depths.get(name, 0)
            term = self._once(f"mul {self.word} {name}, {terms[name]}", depth)
            total = self._once(operation.format(total, term), depth)
        return total

    def literal(self, type_: Type, number: float) -> Value:
        if type_.real:
            text = f"0x{np.float64(np.dtype(f'f{type_.bits // 8}').type(number)).view('u8'):016X}"
        else:
            half = 1 << (type_.bits - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Value(
            self, type_, f"splat ({type_._replace(lanes=0)} {text})" if type_.lanes else text
        )

    def call(self, name: str, result: Type, *operands: Value) -> Value:
        """Call a pure intrinsic."""
        types = ", ".join(str(operand.type) for operand in operands)
        self.declarations.add(f"declare {result} @{name}({types})")
        return self.pure(result, f"call {result} @{name}({', '.join(map(str, operands))})")

    def index(self, value: Value) -> Index:
        return Index({value.resize(self.word.bits).name: 1})

    def scalar(self, offset: Offset) -> Value:
        index = Index() + offset
        total = self._advanced(str(index.constant), index.terms, f"add {self.word} {{}}, {{}}")
        return Value(self, self.word, total)

    def clamp(
        self, offset: Offset, low: Offset | None = None, high: Offset | None = None
    ) -> Offset:
        if isinstance(offset, int) and not isinstance(low, Index) and not isinstance(high, Index):
            offset = offset if low is None else max(offset, low)
            return offset if high is None else min(offset, high)
        value = self.scalar(offset)
        for name, bound in ("smax", low), ("smin", high):
            if bound is not None:
                value = value.intrinsic(name, self.scalar(bound))
        return self.index(value)

    def address(self, pointer: Pointer) -> str:
        name = self.arguments.setdefault(pointer.buffer, f"%a{len(self.arguments)}")
        operation = f"getelementptr i8, ptr {{}}, {self.word} {{}}"
        name = self._advanced(name, pointer.offset.terms, operation)
        return self._once(operation.format(name, pointer.offset.constant), len(self._scopes) - 1)

    def distance(self, start: Pointer, end: Pointer) -> Value:
        """Return the offset from one pointer to another, which may be in another buffer."""
        first, second = (
            self.pure(self.word, f"ptrtoint ptr {self.address(pointer)} to {self.word}")
            for pointer in (start, end)
        )
        return second - first

    def load(self, type_: Type, pointer: Pointer, settled: bool = False) -> Value:
        """Load a value.

        If this function no longer writes there, it is `settled` and can be shared.
        """
        text = f"load {type_}, ptr {self.address(pointer)}, align {pointer.alignment(type_.bits)}"
        settled = settled or pointer.buffer.content is not None
        return self.pure(type_, text) if settled else self.emit(type_, text)

    def gather(self, bits: int, pointer: Pointer, offsets: Value) -> Value:
        """Load each lane from its own byte offset."""
        lanes = offsets.type.lanes
        result, places, mask = (
            Type(bits, lanes),
            f"<{lanes} x ptr>",
            self.literal(Type(1, lanes), 1),
        )
        name = f"@llvm.masked.gather.{result.suffix}.v{lanes}p0"
        self.declarations.add(f"declare {result} {name}({places}, i32, {mask.type}, {result})")
        at = self.emit(result, f"getelementptr i8, ptr {self.address(pointer)}, {offsets}").name
        operands = f"{places} {at}, i32 {pointer.alignment(bits)}, {mask}, {result} undef"
        return self.emit(result, f"call {result} {name}({operands})")

    def constant(self, bits: int, numbers: Sequence[int]) -> Value:
        lanes = ", ".join(f"i{bits} {number}" for number in numbers)
        return Value(self, Type(bits, len(numbers)), f"<{lanes}>")

    def load_four(self, type_: Type, pointer: Pointer) -> list[Value]:
        """Load four consecutive registers by one AArch64 instruction."""
        name, result = f"@llvm.aarch64.neon.ld1x4.{type_.suffix}.p0", ", ".join([str(type_)] * 4)
        self.declarations.add(f"declare {{{result}}} {name}(ptr)")
        four = self.emit(type_, f"call {{{result}}} {name}(ptr {self.address(pointer)})").name
        return [self.pure(type_, f"extractvalue {{{result}}} {four}, {k}") for k in range(4)]

    def store(self, value: Value, pointer: Pointer) -> None:
        alignment = pointer.alignment(value.type.bits)
        self.write(f"store {value}, ptr {self.address(pointer)}, align {alignment}")

    def prefetch(self, pointer: Pointer) -> None:
        """Hint that an address will soon be read. This never faults."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.write(f"call void @llvm.prefetch.p0(ptr {self.address(pointer)}, i32 0, i32 2, i32 1)")

    @contextmanager
    def _nested(self) -> Iterator[list[str]]:
        """Collect a block's lines. What it hoists lands before whatever is written after it."""
        self._scopes.append(_Scope())
        yield self._scopes[-1].lines
        self._scopes.pop()

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, end = self._name(), self._name()
        with self._nested() as lines:
            yield
        branch = f"br {condition}, label {then}, label {end}"
        self._scopes[-1].lines += [branch, f"{then[1:]}:", *lines, f"br label {end}", f"{end[1:]}:"]

    def loop(self, start: Offset, stop: Offset, step: int = 1, unroll: int = 1) -> Iterator[Offset]:
        """Serve as `range` in a `for` whose body is written once, or up to `unroll` times."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= unroll * step:
            yield from range(start, stop, step)
            return
        first, limit = self.scalar(start), self.scalar(stop)
        counter = Variable(first)
        body, end = self._name(), self._name()
        enter = first.compare("lt", limit)
        with self._nested() as lines:
            current = counter.value
            yield self.index(current)
            counter.value = following = current + step
            self.write(f"br {following.compare('lt', limit)}, label {body}, label {end}")
        branch = f"br {enter}, label {body}, label {end}"
        self._scopes[-1].lines += [branch, f"{body[1:]}:", *lines, f"{end[1:]}:"]

    @contextmanager
    def repeat(self, call: str) -> Iterator[None]:
        """Repeat a block for as long as `call`, made before each turn, gives an int32 but 0."""
        head, body, end, result, going = (self._name() for _ in range(5))
        with self._nested() as lines:
            yield
        self._scopes[-1].lines += [
            f"br label {head}", f"{head[1:]}:", f"{result} = {call}",
            f"{going} = icmp ne i32 {result}, 0", f"br i1 {going}, label {body}, label {end}",
            f"{body[1:]}:", *lines, f"br label {head}", f"{end[1:]}:",
        ]  # fmt: skip

    def tiles(self, extent: int, size: int) -> Iterator[Offset]:
        """Yield where each tile starts. The last moves back to fit, and so repeats some work."""
        for start in self.loop(0, extent, size):
            yield self.clamp(start, high=extent - size) if extent % size else start
