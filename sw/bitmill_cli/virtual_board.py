"""`bitmill virtual-board`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from bitmill.errors import BitmillError, MismatchError
from bitmill_cli.common import (
    DesignArgument,
    JsonOption,
    print_json,
    print_table,
)
from bitmill_cli.progress import steps

_VALUES_SHOWN = 10


def virtual_board(
    design: DesignArgument,
    faults: Annotated[
        float, typer.Option(metavar="SHARE", help="Damage this share of the link's bytes.")
    ] = 0.0,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="For faults and power-up contents.")
    ] = 0,
    netlist: Annotated[
        bool, typer.Option("--netlist", help="Simulate the synthesized netlist instead.")
    ] = False,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="IMAGES", help="For a stand-alone design: an image or a folder to show it."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate a board behind a serial or UDP port, until Ctrl-C.

    A stand-alone board is powered up, and shown the --inputs in turn.

    JSON: port. A stand-alone board gives answers instead.
    """
    import contextlib
    import sys

    import bitmill_sim

    if inputs:
        if faults:
            raise BitmillError("--faults is for a host's link. Leave it out with --inputs.")
        return _show(design, inputs, seed, netlist, as_json)
    with steps() as progress:
        progress("Building the simulator")
        board = bitmill_sim.VirtualBoard(design, faults=faults, seed=seed, netlist=netlist)
    with board, contextlib.suppress(KeyboardInterrupt):
        if as_json:
            print_json({"port": board.port})
        else:
            print(f"The virtual board is on {board.port}, until Ctrl-C. In another terminal:\n")
            print(f"  bitmill deploy MODEL --design {shlex.quote(str(design))} --port {board.port}")
        sys.stdout.flush()
        board.wait()


def _show(design: Path, inputs: list[Path], seed: int, netlist: bool, as_json: bool) -> None:
    from bitmill_sim.standalone.board import frames_showing, power_up

    with steps() as progress:
        names, frames = frames_showing(design, inputs)
        progress("Simulating the board from power-up")
        watched = power_up(design, frames, seed=seed, netlist=netlist)
    if len(watched.answers) != len(names):
        lit = " Its error LED is lit: it could not load its model." * any(watched.leds[:1])
        raise MismatchError(
            f"the board answered {len(watched.answers)} of {len(names)} images.{lit}"
        )
    said = list(zip(names, watched.answers, strict=True))
    if as_json:
        answers = [
            {"input": name, "seconds": x.seconds, **vars(x.answer), "leds": x.leds}
            for name, x in said
        ]
        print_json({"answers": answers})
        return
    print_table(
        ("input", ">ms, simulated", ">class", "LEDs", "values"),
        (
            (
                name,
                f"{1000 * seconds:.1f}",
                "" if answer.best is None else answer.best,
                "".join("●" if lit else "○" for lit in leds),
                " ".join(map(str, answer.values[:_VALUES_SHOWN]))
                + " …" * (len(answer.values) > _VALUES_SHOWN),
            )
            for name, (seconds, answer, leds) in said
        ),
    )
