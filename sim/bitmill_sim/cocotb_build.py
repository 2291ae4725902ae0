"""Building and starting a cocotb bench."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import cocotb_tools.config
import find_libpython

from bitmill.errors import BitmillError
from bitmill_sim.executable import verilate


def build(top: str, sources: Mapping[str, bytes], options: Sequence[str] = ()) -> Path:
    """Return the executable that simulates `top` under cocotb. Only its ports can be reached."""
    main = cocotb_tools.config.share_dir / "lib" / "verilator" / "verilator.cpp"
    # Making everything public would multiply the build time, and slow the simulation.
    public = f'`verilator_config\npublic_flat_rw -module "{top}" -port "*"\n'
    return verilate(
        top,
        {"public.vlt": public.encode(), **sources, "main.cpp": main.read_bytes()},
        ["--vpi", "-LDFLAGS", "-Llibraries -lcocotbvpi_verilator", *options],
        cocotb_tools.config.libs_dir,
        metadata.version("cocotb"),
    )


def cocotb_environment(top: str, module: str) -> dict[str, str]:
    """Return the environment in which a built simulator runs the cocotb tests of a module."""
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
