"""`bitmill boards`, `build`, `deploy` and `virtual-board`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitmill_cli.common import JsonOption, ModelArgument, print_json, print_table
from bitmill_cli.engines import PortOption
from bitmill_cli.progress import steps

if TYPE_CHECKING:
    from bitmill_boards.bitstream import Build

_DESIGN = "A folder from `generate --board`."
DesignArgument = Annotated[Path, typer.Argument(metavar="DESIGN", help=_DESIGN)]


def boards(as_json: JsonOption = False) -> None:
    """List the boards that `generate` knows."""
    import bitmill_boards
    from bitmill_hw.area import FABRICS

    known = bitmill_boards.boards()
    if as_json:
        print_json({"boards": [board.model_dump() for board in known.values()]})
        return
    rows = []
    for board in known.values():
        memory = board.block_rams * FABRICS[board.family].block_bits // 8192 + board.spram_kib
        link = f"{board.baud / 1e6:g} Mbaud" if board.host == "uart" else "AXI"
        tools = "Vivado" if board.family == "xc7" else "open"
        sizes = f"{board.luts:,}", memory, f"{board.clock_mhz:g}"
        rows.append((board.name, board.family, *sizes, link, tools))
    print_table(("board", "family", ">LUTs", ">RAM, KiB", ">MHz", "link", "tools"), rows)
    print("\n`generic` is the core alone. For a board of your own, give --board FILE.toml.")


def build(design: DesignArgument, as_json: JsonOption = False) -> None:
    """Make a design's bitstream with open tools. It fails if timing is not met."""
    import bitmill_boards

    with steps() as progress:
        result = bitmill_boards.build(design, progress)
    if as_json:
        print_json(asdict(result))
    else:
        print_build(result)


def print_build(result: "Build") -> None:
    print_table(
        ("resource", ">used", ">of", ">share"),
        (
            (name, f"{n['used']:,}", f"{n['available']:,}", f"{n['used'] / n['available']:.0%}")
            for name, n in result.resources.items()
        ),
    )
    print(
        f"\nWrote {result.bitstream}{', from the cache' * result.cached}. It runs at "
        f"{result.clock_mhz:g} MHz, and could reach {result.fmax_mhz:.1f} (post-route)."
    )


def deploy(
    model_path: ModelArgument,
    design: Annotated[Path, typer.Option("--design", metavar="DESIGN", help=_DESIGN)],
    port: PortOption = None,
    as_json: JsonOption = False,
) -> None:
    """Program the FPGA if need be, load a model, and test it against the golden model."""
    import bitmill
    import bitmill_boards

    with steps() as progress:
        result = bitmill_boards.deploy(bitmill.load(model_path), design, port, progress)
    if as_json:
        print_json(asdict(result) | {"bit_exact": True})
        return
    print("Programmed the FPGA." if result.programmed else "The FPGA held the design already.")
    print("Loaded the model." if result.loaded else "It held the model already.")
    if result.retries:
        print(f"The link sent {result.retries} frames again.")
    print(f"Its outputs equal the golden model's on {result.samples} random inputs. Try:\n")
    where = ["--on", "board", "--design", str(design), *(["--port", port] if port else [])]
    print(f"  bitmill run {shlex.join([model_path, 'INPUT', *where])}")


def virtual_board(
    design: DesignArgument,
    faults: Annotated[
        float, typer.Option(metavar="SHARE", help="Lose or corrupt this share of the link's bytes.")
    ] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="For faults and power-up contents.")] = 0,
    netlist: Annotated[
        bool, typer.Option("--netlist", help="Simulate the synthesized netlist instead.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Simulate a board down to its UART pins, behind a serial port, until Ctrl-C."""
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
