"""Running the open tools. They work in a folder, on relative paths."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

import filelock

from bitmill.errors import BitmillError
from bitmill.support import files
from bitmill_boards import families
from bitmill_boards.board import Board

NETLIST = "netlist.json"
REPORT = "report.json"

_LOG_LINES = 8


def synthesis_script(board: Board, verilog: Sequence[str], top: str, options: str = "") -> str:
    """Return a script for Yosys, which fails if synthesis has left a net undriven."""
    synthesize = f"{families.of(board).flow(board).synthesize} {options}".strip()
    return f"read_verilog {' '.join(verilog)}\n{synthesize} -top {top}\ncheck -assert\n"


def version(tool: str) -> str:
    return _entry_point(tool).dist.version  # type: ignore[union-attr]


def _entry_point(tool: str) -> metadata.EntryPoint:
    for entry in metadata.entry_points(group="console_scripts", name=tool):
        return entry
    raise BitmillError(f"{tool} is not installed. Install bitmill again with pip.")


def run(command: Sequence[str], folder: Path, watch: Callable[[str], None] | None = None) -> None:
    """Run a tool from this Python's environment. Its output is added to ``build.log``."""
    tool, *arguments = command
    entry = _entry_point(tool)
    code = f"import sys, {entry.module} as m; sys.argv[0] = {tool!r}; sys.exit(m.{entry.attr}())"
    launch = [sys.executable, "-P", "-c", code]
    if tool.startswith("yowasp-"):
        _prepare(tool, launch)
    lines = []
    with (
        (folder / "build.log").open("a", buffering=1) as log,
        subprocess.Popen(
            [*launch, *arguments], cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, text=True, errors="replace",
            env=os.environ | {"TMPDIR": str(folder.absolute())},  # a killed tool leaves files
        ) as process,
    ):  # fmt: skip
        try:
            for line in process.stdout or ():
                log.write(line)
                lines.append(line.rstrip())
                if watch:
                    watch(line)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        errors = [line for line in lines if "ERROR" in line] or lines
        raise BitmillError(f"{tool} failed:\n" + "\n".join(errors[-_LOG_LINES:]))


def _prepare(tool: str, launch: Sequence[str]) -> None:
    """YoWASP compiles a tool on first use, into a cache that is not safe for two processes."""
    with filelock.FileLock(files.cache_folder("tools") / f"{tool}.lock"):
        subprocess.run([*launch, "-h"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
