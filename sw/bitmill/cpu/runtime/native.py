"""Compiling a program with LLVM, caching its object code, and loading that into this process."""

import ctypes
import hashlib
import os
import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]
from numpy.typing import NDArray

from bitmill.cpu.codegen import memory, team
from bitmill.cpu.codegen.isa import INSTRUCTION_SETS, InstructionSet
from bitmill.cpu.codegen.program import ENTRY, TEAM_ENTRY, Program
from bitmill.cpu.runtime.helpers import Helpers
from bitmill.errors import BitmillError
from bitmill.support import files

_compiling = threading.Lock()
_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p) if os.name == "posix" else None


@cache
def supported() -> tuple[str, ...]:
    """Return the instruction sets that this processor runs, fastest first."""
    machine = llvm.get_process_triple().replace("arm64", "aarch64")
    if machine.startswith("x86_64"):
        features = llvm.get_host_cpu_features()
    else:
        # On Arm, LLVM lists few features or none. NumPy asks the system about every one here;
        # its build information names only those that its own code uses.
        found = _multiarray_umath.__cpu_features__
        features = {"neon": found["NEON"], "dotprod": found["ASIMDDP"]}
    return tuple(
        name
        for name, isa in INSTRUCTION_SETS.items()
        if machine.startswith(isa.machine) and all(map(features.get, isa.features))
    )


def instruction_set(name: str | None) -> InstructionSet:
    """Return the named instruction set, or the best that this processor has."""
    if name is not None and name not in supported():
        raise BitmillError(
            f"this processor cannot run '{name}' code. Choose from: {', '.join(supported())}."
        )
    return INSTRUCTION_SETS[name or supported()[0]]


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    # JITLink puts code beside its constants. The older linker maps them apart, and aborts if a
    # crowded address space leaves them out of each other's reach.
    return llvm.create_lljit_compiler(use_jit_link=True)


def _machine(isa: InstructionSet, triple: str) -> Any:
    # Each back end that starts brings megabytes of LLVM into memory.
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2, reloc="pic", codemodel="small"
    )


def compile_module(text: str, isa: InstructionSet, triple: str, assembly: bool = False) -> bytes:
    """Compile a module to an object file, or to its assembly."""
    with _compiling:
        machine = _machine(isa, triple)
        header = f'target triple = "{triple}"\ntarget datalayout = "{machine.target_data}"\n'
        context = llvm.create_context()
        with llvm.parse_assembly(header + text, context) as module:
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_sccp_pass()
            passes.add_simplify_cfg_pass()
            passes.add_aggressive_dce_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
            if assembly:
                return str(machine.emit_assembly(module)).encode()
            return bytes(machine.emit_object(module))


@cache
def _compiler() -> str:
    """Name what decides an object's code beside its module: LLVM, and this file's passes."""
    return f"{llvmlite.__version__} {hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}"


def _cached_object(text: str, isa: InstructionSet) -> bytes:
    """Return a module's object code. The cache's key is the whole module, so is never stale."""
    triple = llvm.get_process_triple()
    key = hashlib.sha256(f"{_compiler()} {triple} {isa.features} {text}".encode()).digest()
    with suppress(OSError):
        if (stored := files.recall(files.cache_folder("cpu") / key.hex())) is not None:
            return stored
    code = compile_module(text, isa, triple)
    with suppress(OSError, BitmillError):
        files.keep(files.cache_folder("cpu") / key.hex(), code)
    return code


def load(text: str, isa: InstructionSet, *symbols: str) -> Any:
    """Put a module's code in memory while the result lives. That maps `symbols` to addresses."""
    library = llvm.JITLibraryBuilder().add_object_img(_cached_object(text, isa))
    for symbol in symbols:
        library = library.export_symbol(symbol)
    with _compiling:
        return library.link(_linker(), uuid.uuid4().hex)


class Executable:
    """A program in memory. Any number of threads may run it at once, and none holds the GIL."""

    def __init__(self, program: Program, threads: int = 1) -> None:
        """Load the program, for `threads` threads to share each run in `run_together`."""
        self.program, self._threads = program, threads
        self._team_block = ctypes.c_char * (team.block_bytes(threads) + memory.ALIGNMENT)
        self._library = load(program.text, program.isa, ENTRY, TEAM_ENTRY)
        pointers = [ctypes.c_void_p] * (3 + program.arguments)
        self._function = ctypes.CFUNCTYPE(ctypes.c_int32, *pointers)(self._library[ENTRY])
        numbers = [ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p]
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, *pointers[:3], *numbers, *pointers[3:])
        self._together = signature(self._library[TEAM_ENTRY])
        self._constants = program.constants.ctypes.data
        self._idle_arenas: list[tuple[int, object]] = []

    def _arena(self) -> tuple[int, object]:
        try:
            return self._idle_arenas.pop()
        except IndexError:
            program = self.program
            block = memory.allocate(program.arena_bytes + self._threads * program.thread_bytes)
            return block.ctypes.data, block

    def run(self, passes: int, *addresses: int) -> bool:
        """Run so many passes, and return whether every input was finite."""
        arena = self._arena()
        status = self._function(self._constants, arena[0], passes, *addresses)
        self._idle_arenas.append(arena)
        return not status

    def run_together(self, helpers: Helpers, arrays: Sequence[NDArray[Any]]) -> bool:
        """Run one pass, shared with those of `helpers` that come in time."""
        arena, block = self._arena(), self._team_block()
        start = (
            self._constants,
            arena[0],
            1,
            memory.round_up(ctypes.addressof(block), memory.ALIGNMENT),
        )
        end = self._threads, _YIELD, *map(memory.address, arrays)

        # A helper that comes after the run has ended touches only the block. It holds the rest in
        # case Ctrl-C ends the caller first.
        def work(thread: int, held: object = (arena, block, arrays)) -> int:
            return self._together(*start, thread, *end)

        asked = helpers.ask(partial(work, thread) for thread in range(1, self._threads))
        status = work(0)
        for helper in asked:
            helper.cancel()
        self._idle_arenas.append(arena)
        return not status
