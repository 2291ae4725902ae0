"""Linking kernels into one LLVM module with one entry point, a block of constants and an arena."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen import memory
from bitmill.cpu.codegen.ir import Function
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer
from bitmill.cpu.codegen.values import Type

ENTRY = "run"


@dataclass(frozen=True)
class Program:
    """Its entry point is ``int32 run(constants, arena, passes, *arguments)``.

    Each pass runs every kernel, then moves each argument on by its size. The result is 0, or 1 if
    an input was not finite.
    """

    text: str
    isa: InstructionSet
    constants: NDArray[np.uint8]
    arena_bytes: int
    arguments: int
    kernels: tuple[str, ...]


class Linker:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.status = Buffer(0)
        self._calls: list[tuple[str, str, list[Buffer]]] = []
        self._bodies: dict[str, str] = {}
        self._declarations: set[str] = set()

    @contextmanager
    def kernel(self, name: str) -> Iterator[Function]:
        """Add a kernel, which runs after those before it. Its name stays out of the module."""
        code = Function(self.isa.pointer_bits)
        yield code
        self._calls.append((name, self._define(code), list(code.arguments)))

    def _define(self, code: Function) -> str:
        """The function's symbol. Layers of one shape share their code."""
        self._declarations |= code.declarations
        return self._bodies.setdefault(code.text(), f"@kernel{len(self._bodies)}")

    def link(self, arguments: Sequence[Buffer], timed: bool = False) -> Program:
        """If `timed`, one more argument gathers each kernel's clock ticks, as int64."""
        clock = Buffer(0)
        arguments = [*arguments, clock] if timed else arguments
        given = {self.status, *arguments}
        uses = [[b for b in buffers if b not in given] for _, _, buffers in self._calls]
        offsets, arena_bytes = memory.place(
            [[b for b in used if b.content is None] for used in uses]
        )
        fixed, constants = _gather([b for used in uses for b in used if b.content is not None])

        entry = Function(self.isa.pointer_bits)
        block, arena, passes = Buffer(0), Buffer(0), Buffer(0)
        for buffer in (block, arena, passes, self.status, *arguments):
            entry.arguments[buffer] = f"%a{len(entry.arguments)}"
        for number in entry.loop(0, entry.index(entry.load(entry.word, passes.at()))):
            pointers = {buffer: buffer.at(number * buffer.size) for buffer in given}
            pointers |= {buffer: block.at(offset) for buffer, offset in fixed.items()}
            pointers |= {buffer: arena.at(offset) for buffer, offset in offsets.items()}
            for k, (_, symbol, buffers) in enumerate(self._calls):
                operands = ", ".join(f"ptr {entry.address(pointers[b])}" for b in buffers)
                with _timing(entry, clock.at(8 * k) if timed else None):
                    entry.write(f"call void {symbol}({operands})")
        symbol = self._define(entry)

        text = "\n".join([
            *sorted(self._declarations),
            *(f"define internal void {name}{body}" for body, name in self._bodies.items()),
            _entry_point(symbol, entry.word, len(arguments)),
            'attributes #0 = { noinline nounwind "no-builtins" }',
        ])  # fmt: skip
        names = tuple(name for name, _, _ in self._calls)
        return Program(text, self.isa, constants, arena_bytes, len(arguments), names)


def _gather(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], NDArray[np.uint8]]:
    offsets, size = {}, 0
    for buffer in dict.fromkeys(buffers):
        offsets[buffer] = size
        size += memory.round_up(buffer.size, memory.ALIGNMENT)
    memory.require_addressable(size)
    block = memory.allocate(size)
    for buffer, offset in offsets.items():
        assert buffer.content is not None
        block[offset : offset + buffer.size] = buffer.content.reshape(-1).view(np.uint8)
    return offsets, block


@contextmanager
def _timing(code: Function, total: memory.Pointer | None) -> Iterator[None]:
    if total is None:
        yield
        return
    ticks, read = Type(64), "call i64 @llvm.readcyclecounter()"
    code.declarations.add("declare i64 @llvm.readcyclecounter()")
    start = code.emit(ticks, read)
    yield
    code.store(code.emit(ticks, read) - start + code.load(ticks, total), total)


def _entry_point(symbol: str, word: Type, count: int) -> str:
    rest = "".join(f", ptr %a{k}" for k in range(count))
    return f"""define i32 @{ENTRY}(ptr %constants, ptr %arena, {word} %count{rest}) #0 {{
%passes = alloca {word}
%status = alloca i32
store {word} %count, ptr %passes
store i32 0, ptr %status
call void {symbol}(ptr %constants, ptr %arena, ptr %passes, ptr %status{rest})
%result = load i32, ptr %status
ret i32 %result
}}"""
