"""A design folder: the Verilog, and the parameters that it was made from."""

import json
import math
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill_hw.budget import Budget
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import Program, compile_model
from bitmill_hw.design import DESIGN_FILE, VERILOG_FILE, Array, Design, carry_over_advice
from bitmill_hw.naming import DEFAULT_NAME, checked_name, renamed
from bitmill_hw.older import OlderDesign
from bitmill_hw.sizing import Progress, size_design
from bitmill_hw.verilog import accelerator_verilog, instruction_hash, stated_hash

BOARD_FILE = "board.json"
STANDALONE_FILE = "standalone.json"


@checked
def generate(
    output: str | Path,
    models: Sequence[Model] = (),
    array: Array | str | None = None,
    budget: Budget | None = None,
    force: bool = False,
    *,
    latency: bool = False,
    cycles: float | None = None,
    older: str | Path | None = None,
    name: str | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Design:
    """Size a design for `models` or to `array`, and write it into the folder `output`.

    Parameters
    ----------
    latency, cycles, progress
        As for `size_design`.
    older
        A design folder of any version. Its array and memory are kept where they fit, and without
        a `budget` so are its family and ports.
    name
        What its Verilog modules, files and C names begin with, instead of ``bitmill`` or the
        name of `older`.
    """
    with files.reserved(Path(output)):
        old = None if older is None else OlderDesign(older)
        name = checked_name((old.name if old else DEFAULT_NAME) if name is None else name)
        check_writable(Path(output), force, name)
        array = Array.parse(array) if isinstance(array, str) else array
        design = choose_design(
            models, array, budget or (old.budget if old else Budget()), old,
            latency=latency, cycles=cycles, progress=progress,
        ).replace(name=name)  # fmt: skip
        write_design(design, Path(output))
    return design


def choose_design(
    models: Sequence[Model],
    array: Array | None,
    budget: Budget,
    older: OlderDesign | None = None,
    **goal: Any,
) -> Design:
    """Call `size_design`, or its like for an older design."""
    if goal.get("cycles") is not None and not models:
        raise BitmillError("a frame rate needs a model to reach it with: give --for MODEL.")
    return (older.size_design if older else size_design)(models, array, budget, **goal)


def cycles_a_frame(clock_mhz: float, fps: float) -> float:
    """Return the most cycles that a frame may take."""
    for name, value in ("clock", clock_mhz), ("frame rate", fps):
        if not 0 < value < math.inf:
            raise BitmillError(f"the {name} must be a number above 0, not {value:g}.")
    return clock_mhz * 1e6 / fps


def check_writable(folder: Path, force: bool, name: str = DEFAULT_NAME) -> None:
    files.refuse_overwrite(folder / DESIGN_FILE, folder / renamed(VERILOG_FILE, name), force=force)


def design_files(design: Design) -> dict[str, str | bytes]:
    """Return the contents of the core's files, by name."""
    return {design.verilog_file: accelerator_verilog(design), DESIGN_FILE: design.to_json()}


def write_design(design: Design, folder: Path) -> None:
    contents = {folder / name: text for name, text in design_files(design).items()}
    files.write_all(contents, stale=verilog_paths(folder))


def verilog_paths(folder: Path) -> list[Path]:
    """List a folder's Verilog files, which a design of another name must not leave behind."""
    with suppress(BitmillError):
        return [folder / Design.load(folder).verilog_file]
    return []


def generate_command(folder: str | Path) -> str:
    """Return the command that makes a design like the one in a folder, for use in advice."""
    path, options = Path(folder, BOARD_FILE), []
    with suppress(BitmillError):
        design = Design.load(folder)
        options += ["--bus-bits", str(design.bus_bits)] * (design.bus_bits != Budget().bus_bits)
        options += ["--name", design.name] * (design.name != DEFAULT_NAME)
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        options = ["--board", str(json.loads(path.read_bytes()).get("asked_as") or path)]
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        asked = dict(json.loads(Path(folder, STANDALONE_FILE).read_bytes())["asked"])
        options += ["--standalone", *(f"--{x.replace('_', '-')}={y}" for x, y in asked.items())]
    return shlex.join(["bitmill", "generate", *options, "--for", "MODEL", "-o", "DESIGN"])


def read_verilog(design: Design, folder: str | Path) -> bytes:
    path = Path(folder, design.verilog_file)
    verilog = path.read_bytes() if path.is_file() else b""
    if stated_hash(verilog) != design.hash:
        raise BitmillError(
            f"'{path}' is missing, or belongs to another design than {DESIGN_FILE}. "
            f"Make the design again: {generate_command(folder)}"
        )
    return verilog


def compile_for_folder(
    model: Model, design: Design, folder: str | Path, layer: str | None = None
) -> Program:
    """Call `compile_model`, with a refusal that names the user's design folder."""
    path = Path(folder, design.verilog_file)
    verilog = path.read_bytes() if path.is_file() else b""
    stated = stated_hash(verilog, "instructions")
    if stated_hash(verilog) == design.hash and stated not in (None, instruction_hash(design)):
        raise BitmillError(
            f"'{path}' has the instructions of another version of bitmill.\n"
            + carry_over_advice(folder)
        )
    try:
        return compile_model(model, design, layer)
    except DoesNotFit as error:
        raise BitmillError(
            f"{error.reason(f'design {str(folder)!r}')}\n"
            f"Generate a design for the model: {generate_command(folder)}"
        ) from error
