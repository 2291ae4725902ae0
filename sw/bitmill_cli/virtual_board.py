"""`bitmill virtual-board`."""

import shlex
from typing import Annotated

import typer

from bitmill_cli.common import (
    DesignArgument,
    JsonOption,
    print_json,
)
from bitmill_cli.progress import steps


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
    as_json: JsonOption = False,
) -> None:
    """Simulate a board behind a serial or UDP port, until Ctrl-C.

    JSON: port.
    """
    import contextlib
    import sys

    import bitmill_sim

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
