"""The options that choose a back end, and opening it."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
    typer.Option(
        "--port", metavar="PORT", help="The board: /dev/ttyUSB1, udp://ADDRESS or ssh://USER@HOST."
    ),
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


def measured_rate(engine: "Engine") -> dict[str, Any]:
    """Return a board's frame rate, as keys of a report. Other back ends give none."""
    rate = getattr(engine, "rate", None)
    return (
        {"frames_per_second": rate.frames_per_second, "simulated": rate.simulated} if rate else {}
    )


def print_rate(rate: dict[str, Any]) -> None:
    if rate:
        clock = ", in simulated time" * rate["simulated"]
        print(f"The board gave {rate['frames_per_second']:,.1f} frames/s through its link{clock}.")
