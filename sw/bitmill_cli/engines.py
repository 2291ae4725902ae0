"""The options that choose a back end, and opening it."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitmill.errors import BitmillError

if TYPE_CHECKING:
    from bitmill.engine import Engine
    from bitmill.model import Model


class BackEnd(StrEnum):
    CPU = "cpu"
    GOLDEN = "golden"
    SIM = "sim"
    BOARD = "board"


OnOption = Annotated[
    BackEnd,
    typer.Option(
        "--on", metavar="|".join(BackEnd), help="The back end. All give the same results."
    ),
]
DesignOption = Annotated[
    Path | None,
    typer.Option(
        "--design", metavar="DESIGN", help="A folder from `generate`. Default: one sized to fit."
    ),
]
PortOption = Annotated[
    str | None,
    typer.Option("--port", metavar="PORT", help="The board's serial port, such as /dev/ttyUSB1."),
]
ThreadsOption = Annotated[
    int, typer.Option("--threads", min=1, metavar="N", help="Threads, with --on cpu.")
]


def open_engine(
    model: "Model", on: BackEnd, design: Path | None, port: str | None, threads: int
) -> "Engine":
    if on is BackEnd.BOARD:
        if design is None:
            raise BitmillError(
                "--on board needs --design, the folder that the board was built from."
            )
        import bitmill_boards

        return bitmill_boards.Engine(model, design, port)
    if port is not None:
        raise BitmillError(f"--port has no effect with --on {on}. Add --on board, or leave it out.")
    if on is BackEnd.SIM:
        import bitmill_sim

        return bitmill_sim.Engine(model, design=design)
    if design is not None:
        raise BitmillError(f"--design has no effect with --on {on}. Add --on sim, or leave it out.")
    if on is BackEnd.GOLDEN:
        from bitmill import golden

        return golden.Engine(model)
    from bitmill import cpu

    return cpu.Engine(model, threads=threads)
