"""Linking kernels into one LLVM module with one entry point, a block of constants and an arena."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen import memory, team
from bitmill.cpu.codegen.ir import PART, WHOLE, Function
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer
from bitmill.cpu.codegen.values import I32, Type

ENTRY = "run"
TEAM_ENTRY = "run_together"


@dataclass(frozen=True)
class Program:
    """Its entry point is ``int32 run(constants, arena, passes, *arguments)``.

    Each pass runs every kernel, then moves each argument on by its size. The result is 0, or 1 if
    an input was not finite. Several threads share one run if each calls
    ``int32 run_together(constants, arena, passes, block, thread, threads, yield, *arguments)``:
    see `team`.
    """

    text: str
    isa: InstructionSet
    constants: NDArray[np.uint8]
    arena_bytes: int
    thread_bytes: int
    """What each thread needs for itself, after the arena."""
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
        given = {PART, self.status, *arguments}
        uses = [[b for b in buffers if b not in given] for _, _, buffers in self._calls]
        (shared, arena_bytes), (private, thread_bytes) = (
            memory.place(
                [[b for b in used if b.content is None and b.private == own] for used in uses]
            )
            for own in (False, True)
        )
        fixed, constants = _gather([b for used in uses for b in used if b.content is not None])

        entry = Function(self.isa.pointer_bits)
        block, arena, scratch, passes = (Buffer(0) for _ in range(4))
        for buffer in (PART, block, arena, scratch, passes, self.status, *arguments):
            entry.arguments[buffer] = f"%a{len(entry.arguments)}"
        for number in entry.loop(0, entry.index(entry.load(entry.word, passes.at()))):
            pointers = {buffer: buffer.at(number * buffer.size) for buffer in given}
            for home, offsets in (block, fixed), (arena, shared), (scratch, private):
                pointers |= {buffer: home.at(offset) for buffer, offset in offsets.items()}
            for k, (_, symbol, buffers) in enumerate(self._calls):
                with _timing(entry, clock.at(8 * k) if timed else None):
                    with entry.repeat("call i32 @next_part(ptr %a0)"):
                        _call(entry, symbol, [pointers[buffer] for buffer in buffers])
        symbol = self._define(entry)

        text = "\n".join([
            *sorted(self._declarations),
            *(f"define internal void {name}{body}" for body, name in self._bodies.items()),
            team.NEXT_PART,
            _entry_points(symbol, entry.word, len(arguments), arena_bytes, thread_bytes),
            'attributes #0 = { noinline nounwind "no-builtins" }',
        ])  # fmt: skip
        names = tuple(name for name, _, _ in self._calls)
        return Program(text, self.isa, constants, arena_bytes, thread_bytes, len(arguments), names)


def _call(code: Function, symbol: str, pointers: Sequence[memory.Pointer]) -> None:
    """A kernel that does not divide its work runs whole, as its first part."""
    divides = any(pointer.buffer is PART for pointer in pointers)
    with nullcontext() if divides else code.when(code.load(I32, PART.at()).compare("eq", 0)):
        operands = ", ".join(f"ptr {code.address(pointer)}" for pointer in pointers)
        code.write(f"call void {symbol}({operands})")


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


def _entry_points(symbol: str, word: Type, count: int, arena_bytes: int, thread_bytes: int) -> str:
    rest = "".join(f", ptr %a{k}" for k in range(count))
    common = f"ptr %constants, ptr %arena, {word} %count"
    start = f"i32 0, i32 {WHOLE}, i32 0, i32 0, i32 0, i32 0, ptr null, ptr null"
    return f"""\
define i32 @{TEAM_ENTRY}({common}, ptr %team, i32 %own, i32 %threads, ptr %yield{rest}) #0 {{
%member = alloca {team.MEMBER}
%passes = alloca {word}
%numbered = insertvalue {team.MEMBER} {{{start}}}, i32 %own, 4
%counted = insertvalue {team.MEMBER} %numbered, i32 %threads, 5
%joined = insertvalue {team.MEMBER} %counted, ptr %team, 6
%whole = insertvalue {team.MEMBER} %joined, ptr %yield, 7
store {team.MEMBER} %whole, ptr %member
store {word} %count, ptr %passes
%after = getelementptr i8, ptr %arena, {word} {arena_bytes}
%scratch = getelementptr [{thread_bytes} x i8], ptr %after, i32 %own
%status = getelementptr i8, ptr %team, i32 {team.STATUS}
call void {symbol}(ptr %member, ptr %constants, ptr %arena, ptr %scratch, ptr %passes,
  ptr %status{rest})
%result = load i32, ptr %status
ret i32 %result
}}
define i32 @{ENTRY}({common}{rest}) #0 {{
%team = alloca [{team.STATUS + 4} x i8], align 4
%status = getelementptr i8, ptr %team, i32 {team.STATUS}
store i32 0, ptr %status
%result = call i32 @{TEAM_ENTRY}({common}, ptr %team, i32 0, i32 1, ptr null{rest})
ret i32 %result
}}"""
