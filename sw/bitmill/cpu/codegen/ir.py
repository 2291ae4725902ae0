"""Writing a function in LLVM IR, with linear addresses and structured loops.

Equal pure expressions are written once, and address arithmetic moves out of the loops that it does
not depend on. So LLVM needs only its cheapest passes, which keeps compilation short.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from bitmill.cpu.codegen.memory import Buffer, Index, Offset, Pointer
from bitmill.cpu.codegen.values import I32, Type, Value, Variable

_FRACTION_BITS = 16
WHOLE = 1 << _FRACTION_BITS
PART = Buffer(0)
"""The start and end of the part of a kernel that a call computes, as int32 shares of `WHOLE`.

A kernel that reads it is called for each part, on any thread. Any other is called once.
"""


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
        """The definition, from the argument list on."""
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
        """The offset that leads from one pointer to another, which may be in another buffer."""
        first, second = (
            self.pure(self.word, f"ptrtoint ptr {self.address(pointer)} to {self.word}")
            for pointer in (start, end)
        )
        return second - first

    def load(self, type_: Type, pointer: Pointer, settled: bool = False) -> Value:
        """`settled` promises that this function no longer writes there, so loads can be shared."""
        text = f"load {type_}, ptr {self.address(pointer)}, align {pointer.alignment(type_.bits)}"
        settled = settled or pointer.buffer.content is not None
        return self.pure(type_, text) if settled else self.emit(type_, text)

    def gather(self, bits: int, pointer: Pointer, offsets: Value) -> Value:
        """Each lane from its own byte offset."""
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
        """Four consecutive registers, by one AArch64 instruction."""
        name, result = f"@llvm.aarch64.neon.ld1x4.{type_.suffix}.p0", ", ".join([str(type_)] * 4)
        self.declarations.add(f"declare {{{result}}} {name}(ptr)")
        four = self.emit(type_, f"call {{{result}}} {name}(ptr {self.address(pointer)})").name
        return [self.pure(type_, f"extractvalue {{{result}}} {four}, {k}") for k in range(4)]

    def store(self, value: Value, pointer: Pointer) -> None:
        alignment = pointer.alignment(value.type.bits)
        self.write(f"store {value}, ptr {self.address(pointer)}, align {alignment}")

    def prefetch(self, pointer: Pointer) -> None:
        """A hint, which never faults."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.write(f"call void @llvm.prefetch.p0(ptr {self.address(pointer)}, i32 0, i32 2, i32 1)")

    def lookup(self, table: ArrayLike) -> Lookup:
        return Lookup(self, table)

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
        """Like `range`, for a `for` whose body is written once, or up to `unroll` times."""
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

    def share(self, extent: int) -> tuple[Offset, Offset]:
        """The start and stop of this call's part of ``range(extent)``."""
        start, stop = (
            self.load(I32, PART.at(at), settled=True).intrinsic("smin", WHOLE).resize(64) * extent
            >> _FRACTION_BITS
            for at in (0, 4)
        )
        return self.index(start), self.index(stop)

    def shared_loop(self, stop: int, step: int = 1) -> Iterator[Offset]:
        """Like `loop` from 0, over this call's part."""
        first, last = self.share(-(-stop // step))
        return self.loop(first * step, last * step, step)

    def shared_rows(self, planes: int, rows: int) -> Iterator[tuple[Offset, Offset, Offset]]:
        """This call's part of a stack of planes: a plane, and the start and stop of its rows."""
        start, stop = self.share(planes * rows)
        with self.when(self.scalar(start).compare("lt", self.scalar(stop))):
            first, last = (self.index(self.scalar(end) / rows) for end in (start, stop + rows - 1))
            for plane in self.loop(first, last) if planes > 1 else [0]:
                top = plane * rows
                yield plane, self.clamp(start - top, low=0), self.clamp(stop - top, high=rows)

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
        """Where each tile starts. The last moves back to fit, and so repeats some work."""
        for start in self.loop(0, extent, size):
            yield self.clamp(start, high=extent - size) if extent % size else start


class Lookup:
    """A table of offsets. Entries that are known while writing cost no load."""

    def __init__(self, code: Function, table: ArrayLike) -> None:
        self._code, self._table = code, np.asarray(table, np.int32)
        self._buffer = Buffer.holding(self._table)
        self._uniform = bool((self._table == self._table[0]).all())

    def __getitem__(self, index: Offset) -> Offset:
        if self._uniform:
            return int(self._table[0])
        if isinstance(index, int):
            return int(self._table[index])
        return self._code.index(self._code.load(I32, self._buffer.at(index * 4)))
