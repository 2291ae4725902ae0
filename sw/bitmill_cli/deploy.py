"""`bitmill deploy`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bitmill_cli.common import (
    BOARD_DESIGN,
    JsonOption,
    ModelArgument,
    print_json,
)
from bitmill_cli.engines import PortOption
from bitmill_cli.progress import steps


def deploy(
    model_path: ModelArgument,
    design: Annotated[Path, typer.Option("--design", metavar="DESIGN", help=BOARD_DESIGN)],
    port: PortOption = None,
    cable: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="openFPGALoader's name for a separate programmer."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Put a model on a board, and test it. The FPGA is programmed if need be.

    JSON: programmed, loaded, samples, retries, flash_backup, memory_tested, bit_exact.
    """
    import bitmill
    import bitmill_boards

    with steps() as progress:
        result = bitmill_boards.deploy(
            bitmill.load(model_path), design, port, progress, cable=cable
        )
    if as_json:
        print_json(asdict(result) | {"bit_exact": True})
        return
    print("Programmed the FPGA." if result.programmed else "The FPGA held the design already.")
    if result.flash_backup:
        print(f"What its flash held before is saved in {result.flash_backup}.")
    if result.memory_tested:
        print("Its SDRAM passed the test of its data and address lines.")
    print("Loaded the model." if result.loaded else "It held the model already.")
    if result.retries:
        print(f"The link sent {result.retries} packets again.")
    print(f"Its outputs equal the golden model's on {result.samples} random inputs. Try:\n")
    where = ["--on", "board", "--design", str(design), *(["--port", port] if port else [])]
    print(f"  bitmill run {shlex.join([model_path, 'INPUT', *where])}")
