"""A design folder: the Verilog, and the parameters that it was made from."""

import json
import math
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitmill import files
from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill_hw.budget import Budget
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import Program, compile_model
from bitmill_hw.design import DESIGN_FILE, VERILOG_FILE, Array, Design, carry_over_advice
from bitmill_hw.older import OlderDesign
from bitmill_hw.sizing import Progress, size_design
from bitmill_hw.verilog import accelerator_verilog, instruction_hash, stated_hash

BOARD_FILE = "board.json"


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
    """
    with files.reserved(Path(output)):
        check_writable(Path(output), force)
        array = Array.parse(array) if isinstance(array, str) else array
        old = None if older is None else OlderDesign(older)
        design = choose_design(
            models, array, budget or (old.budget if old else Budget()), old,
            latency=latency, cycles=cycles, progress=progress,
        )  # fmt: skip
        write_design(design, Path(output))
    return design


def choose_design(
    models: Sequence[Model],
    array: Array | None,
    budget: Budget,
    older: OlderDesign | None = None,
    **goal: Any,
) -> Design:
    """`size_design`, or its like for an older design."""
    if goal.get("cycles") is not None and not models:
        raise BitmillError("a frame rate needs a model to reach it with: give --for MODEL.")
    return (older.size_design if older else size_design)(models, array, budget, **goal)


def cycles_a_frame(clock_mhz: float, fps: float) -> float:
    """The most that a frame may take."""
    for name, value in ("clock", clock_mhz), ("frame rate", fps):
        if not 0 < value < math.inf:
            raise BitmillError(f"the {name} must be a number above 0, not {value:g}.")
    return clock_mhz * 1e6 / fps


def check_writable(folder: Path, force: bool) -> None:
    files.refuse_overwrite(folder / DESIGN_FILE, folder / VERILOG_FILE, force=force)


def design_files(design: Design) -> dict[str, str | bytes]:
    """The contents of the core's files, by name."""
    return {VERILOG_FILE: accelerator_verilog(design), DESIGN_FILE: design.to_json()}


def write_design(design: Design, folder: Path) -> None:
    files.write_all({folder / name: text for name, text in design_files(design).items()})


def generate_command(folder: str | Path) -> str:
    """The command that makes a design like the one in a folder, for use in advice."""
    path, board = Path(folder, BOARD_FILE), []
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        board = ["--board", str(json.loads(path.read_bytes()).get("asked_as") or path)]
    return shlex.join(["bitmill", "generate", *board, "--for", "MODEL", "-o", "DESIGN"])


def read_verilog(design: Design, folder: str | Path) -> bytes:
    path = Path(folder, VERILOG_FILE)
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
    """`compile_model`, with a refusal that names the user's design folder."""
    path = Path(folder, VERILOG_FILE)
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
