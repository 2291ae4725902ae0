"""Compiling a program with LLVM, caching its object code, and loading that into this process."""

import ctypes
import hashlib
import threading
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from bitmill import files
from bitmill.cpu.codegen import memory
from bitmill.cpu.codegen.isa import INSTRUCTION_SETS, InstructionSet
from bitmill.cpu.codegen.program import ENTRY, Program
from bitmill.errors import BitmillError

_compiling = threading.Lock()


@cache
def supported() -> tuple[str, ...]:
    """The instruction sets that this processor runs, fastest first."""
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
    """The named instruction set, or the best that this processor has."""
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
    """An object file, or its assembly."""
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
    """What decides an object's code beside its module: LLVM, and the passes that this file runs."""
    return f"{llvmlite.__version__} {hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}"


def _cached_object(program: Program) -> bytes:
    """The key is the whole module, so an entry is never stale. A damaged one is made again."""
    triple, isa = llvm.get_process_triple(), program.isa
    key = hashlib.sha256(f"{_compiler()} {triple} {isa.features} {program.text}".encode()).digest()
    with suppress(OSError):
        if (stored := files.recall(files.cache_folder("cpu") / key.hex())) is not None:
            return stored
    code = compile_module(program.text, isa, triple)
    with suppress(OSError, BitmillError):
        files.keep(files.cache_folder("cpu") / key.hex(), code)
    return code


class Executable:
    """A program in memory. Any number of threads may run it at once, and none holds the GIL."""

    def __init__(self, program: Program) -> None:
        self.program = program
        code = _cached_object(program)
        with _compiling:
            library = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(ENTRY)
            self._library = library.link(_linker(), uuid.uuid4().hex)
        pointers = [ctypes.c_void_p] * (3 + program.arguments)
        self._function = ctypes.CFUNCTYPE(ctypes.c_int32, *pointers)(self._library[ENTRY])
        self._constants = program.constants.ctypes.data
        self._idle_arenas: list[tuple[int, object]] = []

    def run(self, passes: int, *addresses: int) -> bool:
        """Returns whether every input was finite."""
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            block = memory.allocate(self.program.arena_bytes)
            arena = block.ctypes.data, block
        status = self._function(self._constants, arena[0], passes, *addresses)
        self._idle_arenas.append(arena)
        return not status
