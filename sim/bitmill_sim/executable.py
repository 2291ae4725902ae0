"""Compiling Verilog and a C++ main into an executable, cached by the hash of its inputs."""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import filelock

from bitmill.errors import BitmillError
from bitmill.support import files
from bitmill_sim import verilator

_LOG_LINES = 15
_MAKE = (
    "make", "-f", "Vtop.mk", "OPT_FAST=-O1", "OPT_GLOBAL=-O1",
    # Verilator's headers take longer to parse than a design does to compile: parse them once.
    "VM_PARALLEL_BUILDS=0",
    # Make cannot cope with spaces, which a user's folders may have, so it sees no absolute path.
    "CURDIR=.", "VERILATOR_ROOT=verilator",
)  # fmt: skip


def verilate(
    top: str,
    sources: Mapping[str, bytes],
    options: Sequence[str] = (),
    libraries: Path | None = None,
    libraries_version: str = "",
) -> Path:
    """Build an executable with Verilator, or find it in the cache, and return its path.

    C++ sees the top module as ``Vtop``, and the folder `libraries` as ``libraries``. Verilator
    is given every source but headers and C files, which are there to be included.
    """
    command = [
        "verilator", "--cc", "--exe", "--prefix", "Vtop", "--top-module", top,
        "-Mdir", ".", "-o", "simulator", "-Wno-fatal", "-Wno-lint", "-Wno-style", "-O3",
        "--x-assign", "fast", "--no-timing", "--timescale", "1ns/1ns", "--no-MMD",
        *options, *(name for name in sources if not name.endswith((".h", ".vh", ".c"))),
    ]  # fmt: skip
    digest = hashlib.sha256(repr([command, _MAKE, libraries_version]).encode())
    for content in sources.values():
        digest.update(content)
    executable = files.cache_folder("simulators") / digest.hexdigest()[:24]

    with filelock.FileLock(executable.with_suffix(".lock")):
        if files.recall(executable) is not None and os.access(executable, os.X_OK):
            return executable
        with tempfile.TemporaryDirectory(prefix="bitmill-") as name:
            folder = Path(name)
            if libraries:
                (folder / "libraries").symlink_to(libraries)
            for file, content in sources.items():
                (folder / file).write_bytes(content)
            _run(command, folder)
            _compile(folder)
            files.keep(executable, (folder / "simulator").read_bytes())
            shutil.copymode(folder / "simulator", executable)
    return executable


def _compile(folder: Path) -> None:
    """Run make. Verilator's run-time library is most of the work, so it is kept between designs."""
    root = _run(["verilator", "--getenv", "VERILATOR_ROOT"], folder).strip()
    (folder / "verilator").symlink_to(root)
    switches = re.findall(r"VM_(?:TRACE|VPI)\w* = \d", (folder / "Vtop_classes.mk").read_text())
    kind = [root, _run(["verilator", "--version"], folder), _MAKE, switches]
    kept = files.cache_folder("runtimes") / hashlib.sha256(repr(kind).encode()).hexdigest()[:24]
    whole = {path.name: code for path in kept.glob("verilated*.o") if (code := files.recall(path))}
    for name, code in whole.items():
        (folder / name).write_bytes(code)
    _run([*_MAKE, f"-j{os.cpu_count()}"], folder)
    for library in folder.glob("verilated*.o"):
        if library.name not in whole:
            files.keep(kept / library.name, library.read_bytes())


def _run(command: Sequence[str], folder: Path) -> str:
    """Run a tool in its own process group, so that an interruption ends its children too."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=verilator.environment() | {"TMPDIR": "."},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            output = process.communicate()[0]
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
    if process.returncode:
        log = "\n".join(output.splitlines()[-_LOG_LINES:])
        raise BitmillError(f"building the simulator failed in {command[0]}:\n{log}")
    return output
