"""Linking kernels into one LLVM module with one entry point, a block of constants and an arena."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen import memory, team
from bitmill.cpu.codegen.ir import Function
from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.codegen.memory import Buffer, Pointer
from bitmill.cpu.codegen.shared_loops import PART, WHOLE
from bitmill.cpu.codegen.types import I32, Type

ENTRY = "run"
TEAM_ENTRY = "run_together"


@dataclass(frozen=True)
class Program:
    """Compiled kernels, entered by ``int32 run(constants, arena, passes, *arguments)``.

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


class _Call(NamedTuple):
    name: str
    symbol: str
    buffers: list[Buffer]
    prelude: bool


class Linker:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.status = Buffer(0)
        self._calls: list[_Call] = []
        self._bodies: dict[str, str] = {}
        self._declarations: set[str] = set()

    @contextmanager
    def kernel(self, name: str, prelude: bool = False) -> Iterator[Function]:
        """Add a kernel, which runs after those before it. Its name stays out of the module.

        A `prelude` fills private buffers for the next kernel that is not one. Each thread that
        takes a part of that kernel first runs the whole prelude, and so need not wait for it.
        """
        code = Function(self.isa.pointer_bits)
        yield code
        self._calls.append(_Call(name, self._define(code), list(code.arguments), prelude))

    def _define(self, code: Function) -> str:
        """Return the function's symbol. Layers of one shape share their code."""
        self._declarations |= code.declarations
        return self._bodies.setdefault(code.text(), f"@kernel{len(self._bodies)}")

    def link(self, arguments: Sequence[Buffer], timed: bool = False) -> Program:
        """Join the kernels.

        If `timed`, a last argument gathers each one's clock ticks, as int64.
        """
        clock = Buffer(0)
        arguments = [*arguments, clock] if timed else arguments
        given = {PART, self.status, *arguments}
        ends = [k + 1 for k, call in enumerate(self._calls) if not call.prelude]
        steps = [range(start, end) for start, end in pairwise([0, *ends])]
        uses = [
            [b for k in step for b in self._calls[k].buffers if b not in given] for step in steps
        ]
        whole = Buffer.holding(np.array([0, WHOLE], np.int32))
        uses[0].append(whole)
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
            for step in steps:
                with entry.repeat("call i32 @next_part(ptr %a0)"):
                    for k in step:
                        with _timing(entry, clock.at(8 * k) if timed else None):
                            _call(entry, self._calls[k], pointers, pointers[whole])
        symbol = self._define(entry)

        text = "\n".join([
            *sorted(self._declarations),
            *(f"define internal void {name}{body}" for body, name in self._bodies.items()),
            team.NEXT_PART,
            _entry_points(symbol, entry.word, len(arguments), arena_bytes, thread_bytes),
            'attributes #0 = { noinline nounwind "no-builtins" }',
        ])  # fmt: skip
        names = tuple(call.name for call in self._calls)
        return Program(text, self.isa, constants, arena_bytes, thread_bytes, len(arguments), names)


def _call(code: Function, call: _Call, pointers: Mapping[Buffer, Pointer], whole: Pointer) -> None:
    """Call a kernel. A prelude runs with each thread's first part, an undivided kernel once."""
    condition = None
    if call.prelude:
        condition = code.load(I32, PART.at(team.PARTS_RUN)).compare("eq", 1)
    elif PART not in call.buffers:
        condition = code.load(I32, PART.at()).compare("eq", 0)
    with code.when(condition) if condition else nullcontext():
        places = (whole if call.prelude and b is PART else pointers[b] for b in call.buffers)
        code.write(
            f"call void {call.symbol}({', '.join(f'ptr {code.address(p)}' for p in places)})"
        )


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
def _timing(code: Function, total: Pointer | None) -> Iterator[None]:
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
call void {symbol}(ptr %member, ptr %constants, ptr %arena, ptr %scratch, ptr %passes,
  ptr %team{rest})
%result = load i32, ptr %team
ret i32 %result
}}
define i32 @{ENTRY}({common}{rest}) #0 {{
%team = alloca i32
store i32 0, ptr %team
%result = call i32 @{TEAM_ENTRY}({common}, ptr %team, i32 0, i32 1, ptr null{rest})
ret i32 %result
}}"""
