"""`bitmill generate`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from bitmill.errors import BitmillError
from bitmill_cli.common import ForceOption, JsonOption, print_json

_GENERIC_MHZ = 100.0


def generate(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DESIGN", help="The folder to write.")
    ],
    board: Annotated[
        str,
        typer.Option(
            "--board",
            metavar="BOARD",
            help="A name from `bitmill boards`, a .toml file, or `generic` for the core alone.",
        ),
    ] = "generic",
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--for", metavar="MODEL", help="Size the design for this model. May be repeated."
        ),
    ] = None,
    array: Annotated[
        str | None, typer.Option(metavar="RxCxL", help="Rows, columns and lanes, such as 2x16x64.")
    ] = None,
    latency: Annotated[
        bool,
        typer.Option("--latency", help="Answer one image soonest, instead of a batch of them."),
    ] = False,
    clock: Annotated[
        float | None, typer.Option(metavar="MHZ", help="Instead of the board's usual clock.")
    ] = None,
    baud: Annotated[
        int | None, typer.Option(metavar="N", help="Instead of the board's usual rate.")
    ] = None,
    link: Annotated[
        Literal["uart", "ethernet"] | None,
        typer.Option(metavar="uart|ethernet", help="Instead of the board's usual link."),
    ] = None,
    ip: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="For Ethernet. Default: 169.254.66.77.")
    ] = None,
    family: Annotated[
        Literal["ecp5", "ice40", "gowin", "xc7"] | None,
        typer.Option(
            metavar="NAME", help="For `generic`: ecp5 (the default), ice40, gowin or xc7."
        ),
    ] = None,
    luts: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For `generic`: the most LUTs to use.")
    ] = None,
    memory_kib: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="For `generic`: the most block RAM to use."),
    ] = None,
    external_memory: Annotated[
        bool,
        typer.Option(
            "--external-memory", help="For `generic`: add an AXI4 master, for what does not fit."
        ),
    ] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write an accelerator's Verilog, for a board and models.

    JSON: design, verilog, hash, board, array, modelled_area, modelled_cycles_per_frame. A board
    adds clock_mhz, modelled_frames_per_second, link_frames_per_second.
    """
    import bitmill
    import bitmill_boards
    import bitmill_hw
    from bitmill_boards import folder, plan
    from bitmill_hw import area
    from bitmill_hw.budget import Budget
    from bitmill_hw.budget import external_memory as axi_memory
    from bitmill_hw.design import VERILOG_FILE

    loaded = {path: bitmill.load(path) for path in models or ()}
    speeds: dict[str, dict[str, Any]] = {}
    if board == "generic":
        given: dict[str, Any] = {"--clock": clock, "--baud": baud, "--link": link, "--ip": ip}
        _refuse(given, "needs a board: `bitmill boards` lists them")
        backing = axi_memory() if external_memory else None
        budget = Budget(
            family or "ecp5", luts, memory_kib, backing=backing, needs_backing=external_memory
        )
        design = bitmill_hw.generate(
            output, list(loaded.values()), array, budget, force, latency=latency
        )
        folder.remove_board_files(output)
        used, mhz, limit, step = area.estimate(design), _GENERIC_MHZ, "", ""
        frames = {k: bitmill_hw.compile_model(m, design).frame_cycles for k, m in loaded.items()}
    else:
        limits = {"--family": family, "--luts": luts, "--memory-kib": memory_kib}
        _refuse(limits | {"--external-memory": external_memory or None}, "is for --board generic")
        made = bitmill_boards.generate(
            output,
            board,
            list(loaded.values()),
            array,
            latency=latency,
            clock_mhz=clock,
            baud=baud,
            link=link,
            ip=ip,
            force=force,
        )
        design, chosen = made.design, made.board
        used, mhz, board = plan.modelled_area(chosen, design), chosen.clock_mhz, chosen.name
        limit, step = f" of {chosen.luts:,}", f"bitmill build {shlex.quote(str(output))}"
        if chosen.family == "xc7":
            step = f"cd {shlex.quote(str(output))} && vivado -mode batch -source vivado.tcl"
        rates = {path: plan.rates(chosen, design, model) for path, model in loaded.items()}
        frames = {path: rate.cycles_per_frame for path, rate in rates.items()}
        speeds = {
            "modelled_frames_per_second": {k: r.frames_per_second for k, r in rates.items()},
            "link_frames_per_second": {k: r.link_frames_per_second for k, r in rates.items()},
        }
    if as_json:
        print_json(
            {
                "design": output,
                "verilog": output / VERILOG_FILE,
                "hash": f"{design.hash:08x}",
                "board": board,
                "array": str(design.array),
                "modelled_area": asdict(used),
                "modelled_cycles_per_frame": frames,
                **({"clock_mhz": mhz} | speeds if speeds else {}),
            }
        )
        return
    print(f"Wrote {output / VERILOG_FILE}: a {design.array} array (rows × columns × lanes).")
    print(
        f"Modelled on {design.family}: {used.luts:,}{limit} LUTs, {used.memory_kib:,.0f} KiB of "
        f"block RAM, {used.multipliers} multipliers."
    )
    for path, cycles in frames.items():
        print(
            f"{path}: {cycles:,.0f} cycles a frame, or {mhz * 1e6 / cycles:,.0f} frames/s at "
            f"{mhz:g} MHz (modelled)."
        )
        if speeds:
            print(f"  The host link allows {speeds['link_frames_per_second'][path]:,.0f} frames/s.")
    if step:
        print(f"Next: {step}")


def _refuse(options: dict[str, object], why: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise BitmillError(f"{name} {why}.")
