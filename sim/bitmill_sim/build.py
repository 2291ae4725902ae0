"""Verilating a cocotb bench, with builds cached by the hash of what goes into them."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import filelock

from bitmill import files
from bitmill.errors import BitmillError
from bitmill_sim import verilator

_LOG_LINES = 15


def build(top: str, sources: Mapping[str, bytes], options: Sequence[str] = ()) -> Path:
    """The executable that simulates `top` under cocotb. Only its ports can be reached."""
    import cocotb_tools.config

    libraries = cocotb_tools.config.libs_dir
    main = cocotb_tools.config.share_dir / "lib" / "verilator" / "verilator.cpp"
    # Making everything public would multiply the build time, and slow the simulation.
    public = f'`verilator_config\npublic_flat_rw -module "{top}" -port "*"\n'
    sources = {"public.vlt": public.encode(), **sources, "main.cpp": main.read_bytes()}
    command = [
        "verilator", "--cc", "--exe", "--vpi", "--prefix", "Vtop", "--top-module", top,
        "-Mdir", ".", "-o", "simulator", "-Wno-fatal", "-Wno-lint", "-Wno-style", "-O3",
        "--x-assign", "fast", "--no-timing", "--timescale", "1ns/1ns",
        "-LDFLAGS", "-Llibraries -lcocotbvpi_verilator",
        *options, *sources,
    ]  # fmt: skip
    digest = hashlib.sha256(repr([command, metadata.version("cocotb")]).encode())
    for content in sources.values():
        digest.update(content)
    executable = files.cache_folder("simulators") / digest.hexdigest()[:24]

    with filelock.FileLock(executable.with_suffix(".lock")):
        if executable.exists():
            return executable
        # Verilator and make cannot cope with spaces in paths, which a user's folders may have.
        with tempfile.TemporaryDirectory(prefix="bitmill-") as name:
            folder = Path(name)
            (folder / "libraries").symlink_to(libraries)
            for file, content in sources.items():
                (folder / file).write_bytes(content)
            make = [
                "make",
                "-f",
                "Vtop.mk",
                f"-j{os.cpu_count()}",
                "OPT_FAST=-O1",
                "OPT_GLOBAL=-O1",
            ]
            for step in command, make:
                _run(step, folder)
            with files.atomic(executable) as scratch:
                shutil.copy(folder / "simulator", scratch)
    return executable


def _run(command: Sequence[str], folder: Path) -> None:
    result = subprocess.run(
        command,
        cwd=folder,
        env=verilator.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        log = "\n".join(result.stdout.splitlines()[-_LOG_LINES:])
        raise BitmillError(f"building the simulator failed in {command[0]}:\n{log}")


def cocotb_environment(top: str, module: str) -> dict[str, str]:
    """What a built simulator needs in order to run the cocotb tests of a module."""
    import cocotb_tools.config
    import find_libpython

    python = find_libpython.find_libpython()
    if python is None:
        raise BitmillError(
            "cocotb needs Python's shared library, and this Python has none. Install it "
            "(on Debian: apt install libpython3-dev), or use another Python."
        )
    search = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    libraries = [str(cocotb_tools.config.libs_dir), *filter(None, [os.environ.get(search)])]
    return os.environ | {
        search: os.pathsep.join(libraries),
        "GPI_USERS": f"{python};{cocotb_tools.config.pygpi_entry_point()}",
        "PYGPI_PYTHON_BIN": sys.executable,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
        "COCOTB_TOPLEVEL": top,
        "COCOTB_TEST_MODULES": module,
        "COCOTB_TRUST_INERTIAL_WRITES": "1",
        "COCOTB_REWRITE_ASSERTION_FILES": "",
        "TOPLEVEL_LANG": "verilog",
    }
