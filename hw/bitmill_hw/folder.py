"""A design folder: the Verilog, and the parameters that it was made from."""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bitmill import files
from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill_hw.budget import Budget
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import Program, compile_model
from bitmill_hw.design import DESIGN_FILE, VERILOG_FILE, Array, Design
from bitmill_hw.sizing import size_design
from bitmill_hw.verilog import accelerator_verilog, stated_hash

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
) -> Design:
    """Size a design for `models` or to `array`, and write it into the folder `output`.

    With `latency`, the array's rows share one image, instead of taking a batch.
    """
    with files.reserved(Path(output)):
        check_writable(Path(output), force)
        array = Array.parse(array) if isinstance(array, str) else array
        design = size_design(models, array, budget, latency=latency)
        write_design(design, Path(output))
    return design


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
    try:
        return compile_model(model, design, layer)
    except DoesNotFit as error:
        raise BitmillError(
            f"{error.reason(f'design {str(folder)!r}')}\n"
            f"Generate a design for the model: {generate_command(folder)}"
        ) from error
