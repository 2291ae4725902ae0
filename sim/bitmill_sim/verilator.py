"""Finding Verilator, or installing it into the user's cache."""

import asyncio
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache
from pathlib import Path

import filelock

from bitmill.errors import BitmillError
from bitmill.support import files

OLDEST = (5, 36)
"""The first that cocotb 2.1 works with."""
_REQUIREMENT = "verilator>={}.{:03}".format(*OLDEST)


def on_path() -> str | None:
    """Return the version of a Verilator on PATH, if that is new enough."""
    if not shutil.which("verilator"):
        return None
    banner = subprocess.run(["verilator", "--version"], capture_output=True, text=True).stdout
    found = re.search(r"(\d+)\.(\d+)", banner)
    return found[0] if found and tuple(map(int, found.groups())) >= OLDEST else None


def _marker() -> Path:
    """Return the file that an install writes last."""
    return files.cache_folder("tools") / "verilator" / "complete"


def in_cache() -> bool:
    return _marker().exists() and _marker().read_text().split() == _compilers()


def _compilers() -> list[str]:
    """Return the compilers to install too.

    On Linux, Verilator's package brings one only for x86-64.
    """
    machine = platform.machine()
    return [f"gxx_impl_linux-{machine}"] if sys.platform == "linux" and machine != "x86_64" else []


def installed() -> Path:
    """Return the folder of conda-forge's Verilator, with a C++ compiler, make and perl."""
    prefix = _marker().parent
    with filelock.FileLock(prefix.with_suffix(".lock")):
        if not in_cache():
            print("Installing Verilator from conda-forge, once (250 MB)…", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                _run_to_completion(_install(prefix))
            except ModuleNotFoundError:
                raise  # a light install lacks rattler, and the command says so
            except Exception as error:  # rattler's errors have no base class of their own
                raise BitmillError(
                    f"could not install Verilator from conda-forge: {error}\n"
                    f"Check the network, or put {_REQUIREMENT} on PATH."
                ) from error
            files.write(_marker(), " ".join(_compilers()))
    return prefix


def _run_to_completion(work: Coroutine[None, None, None]) -> None:
    """Run a coroutine in a new thread, as this one may have an event loop already, in Jupyter."""
    with ThreadPoolExecutor(1) as pool, closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(work)
        running = pool.submit(loop.run_until_complete, task)
        try:
            running.result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # Ctrl-C must not wait for the download
            wait([running])


async def _install(prefix: Path) -> None:
    import rattler

    wanted, system = [_REQUIREMENT, *_compilers()], rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], wanted, virtual_packages=system)
    await rattler.install(packages, prefix, show_progress=False)
    # The compiler's settings name its folder, and would split that at a space.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        escaped = re.sub(r"([\s%|\\])", r"\\\1", str(prefix))
        files.write(specs, specs.read_text().replace(str(prefix), escaped))


@cache
def environment() -> dict[str, str]:
    """Return the environment in which to run Verilator.

    This Python comes before conda's on PATH.
    """
    folders, settings = [Path(sys.executable).parent], {}
    if not on_path():
        folders.append(installed() / "bin")
        # Verilator's launcher gives a shell its own folder unquoted. Quoted, this is found on PATH.
        settings["VERILATOR_BIN"] = "'verilator_bin'"
    search = os.pathsep.join([*map(str, folders), *os.get_exec_path()])
    return os.environ | settings | {"PATH": search}
