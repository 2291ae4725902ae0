"""`bitmill deploy`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitmill_cli.common import (
    BOARD_DESIGN,
    JsonOption,
    ModelArgument,
    print_json,
)
from bitmill_cli.engines import PortOption
from bitmill_cli.progress import steps

if TYPE_CHECKING:
    from bitmill_boards import BoardDesign
    from bitmill_boards.deployment import Deployment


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

    A stand-alone design and its model are written to the board's flash, which is saved first.

    JSON: programmed, loaded, samples, retries, flash_backup, memory_tested, model_backup,
    bit_exact.
    """
    import bitmill
    import bitmill_boards

    with steps() as progress:
        result = bitmill_boards.deploy(
            bitmill.load(model_path), design, port, progress, cable=cable
        )
    if as_json:
        print_json(asdict(result) | {"bit_exact": True if result.samples else None})
        return
    target = bitmill_boards.BoardDesign.load(design)
    if target.standalone:
        return _print_standalone(result, target)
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


def _print_standalone(result: "Deployment", target: "BoardDesign") -> None:
    if target.board.flash:
        for part, written in ("bitstream", result.programmed), ("model", result.loaded):
            print(
                f"Wrote the {part} to flash." if written else f"The flash held the {part} already."
            )
    else:
        print(
            "Programmed the FPGA, until power-off: bitmill cannot save what this board's flash "
            f"holds. To overwrite that, use `openFPGALoader --write-flash` on {target.bitstream}."
        )
    for backup in filter(None, (result.flash_backup, result.model_backup)):
        print(f"What the flash held before is saved in {backup}.")
    if result.samples:
        print(f"Its answers equal the golden model's on {result.samples} random frames.")
    print(f"It gives a line for each answer on its UART, at {target.board.baud:,} baud.")
