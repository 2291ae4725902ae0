"""`bitmill generate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from bitmill.errors import BitmillError
from bitmill_cli import generated
from bitmill_cli.common import ForceOption, JsonOption
from bitmill_cli.progress import progress_bar

if TYPE_CHECKING:
    from bitmill_hw.sizing import Alternative, Progress


def generate(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DESIGN", help="The folder to write.")
    ],
    board: Annotated[
        str | None,
        typer.Option(
            "--board",
            metavar="BOARD",
            help="A name from `bitmill boards`, a .toml file, or `generic` for the core alone, "
            "which is the default.",
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--for", metavar="MODEL", help="Size the design for this model. May be repeated."
        ),
    ] = None,
    older: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="OLD",
            help="Keep this design's board and ports, and its array and memory where they fit.",
        ),
    ] = None,
    fps: Annotated[
        float | None,
        typer.Option(metavar="N", help="Take the smallest design that reaches N frames/s."),
    ] = None,
    array: Annotated[
        str | None, typer.Option(metavar="RxCxL", help="Rows, columns and lanes, such as 2x16x64.")
    ] = None,
    latency: Annotated[
        bool,
        typer.Option("--latency", help="Answer one image soonest, instead of most in a second."),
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
    standalone: Annotated[
        bool,
        typer.Option(
            "--standalone", help="Hold the one model, and need no host: pixels in, answers out."
        ),
    ] = False,
    model_in: Annotated[
        Literal["flash", "bitstream"] | None,
        typer.Option(
            metavar="flash|bitstream",
            help="Where a stand-alone design keeps its model. Default: the board's flash, if any.",
        ),
    ] = None,
    camera: Annotated[
        str | None,
        typer.Option(
            metavar="WxH:FORMAT",
            help="Give a stand-alone design a camera, such as 640x480:grey or 320x240:rgb565.",
        ),
    ] = None,
    crop: Annotated[
        str | None,
        typer.Option(
            metavar="WxH+X+Y", help="The camera's window. Default: the largest, in the centre."
        ),
    ] = None,
    family: Annotated[
        Literal["ecp5", "ice40", "gowin", "xc7"] | None,
        typer.Option(
            metavar="NAME", help="For `generic`: ecp5 (the default), ice40, gowin or xc7."
        ),
    ] = None,
    luts: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most LUTs to use.")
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
    bus_bits: Annotated[
        Literal[32, 64] | None,
        typer.Option(metavar="32|64", help="For `generic`: the streams' width. Default: 64."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="For `generic`: begin Verilog modules, files and C names with this, not bitmill.",
        ),
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write an accelerator's Verilog, for a board and models.

    JSON: design, verilog, hash, board, array, units, modelled_area, modelled_cycles_per_frame,
    alternatives. A board adds clock_mhz, modelled_frames_per_second, link_frames_per_second.
    --standalone adds module, image, flash_address, camera.
    """
    import bitmill
    import bitmill_boards
    import bitmill_hw
    from bitmill_boards import folder
    from bitmill_boards.standalone import stored
    from bitmill_boards.standalone_folder import GENERIC_MHZ
    from bitmill_hw.budget import Budget
    from bitmill_hw.budget import external_memory as axi_memory
    from bitmill_hw.folder import BOARD_FILE, cycles_a_frame
    from bitmill_hw.older import OlderDesign

    loaded = {path: bitmill.load(path) for path in models or ()}
    budget = OlderDesign(older).budget if older else Budget()
    if board is None:
        board = str(older / BOARD_FILE) if older and (older / BOARD_FILE).exists() else "generic"
    standalone = standalone or stored.holds_one(older)
    if not standalone:
        _refuse({"--model-in": model_in, "--camera": camera, "--crop": crop}, "needs --standalone")
    elif len(loaded) != 1:
        raise BitmillError("a stand-alone design holds one model: give --for MODEL, once.")
    else:
        _refuse({"--link": link, "--ip": ip}, "is for a host, and --standalone has none")
    if board == "generic":
        given: dict[str, Any] = {"--baud": baud, "--link": link, "--ip": ip}
        given |= {"--clock": clock} if fps is None and not standalone else {}
        _refuse(given, "needs a board: `bitmill boards` lists them")
        budget = replace(budget, family=family or budget.family, luts=luts, memory_kib=memory_kib)
        budget = budget.with_bus(bus_bits or budget.bus_bits)
        if external_memory:
            budget = replace(budget, backing=axi_memory(budget.bus_bits), needs_backing=True)
    else:
        limits: dict[str, Any] = {"--family": family, "--memory-kib": memory_kib}
        limits |= {"--bus-bits": bus_bits, "--name": name}
        _refuse(limits | {"--external-memory": external_memory or None}, "is for --board generic")

    mhz = GENERIC_MHZ if clock is None else clock
    alternatives: list[Alternative] = []
    with progress_bar("Sizing", logged=True) as advance:

        def progress(report: "Progress") -> None:
            advance(report.done, report.total)
            alternatives[:] = report.alternatives

        goal: dict[str, Any] = {"latency": latency, "older": older, "progress": progress}
        if standalone:
            ((path, model),) = loaded.items()
            alone = bitmill_boards.generate_standalone(
                output, budget if board == "generic" else board, model, array, model_in=model_in,
                camera=camera, crop=crop, fps=fps, luts=luts, clock_mhz=clock, baud=baud, name=name,
                force=force, **goal,
            )  # fmt: skip
            summary = generated.standalone(alone, path, model)
        elif board == "generic":
            design = bitmill_hw.generate(
                output, list(loaded.values()), array, budget, force, name=name,
                cycles=None if fps is None else cycles_a_frame(mhz, fps), **goal,
            )  # fmt: skip
            folder.remove_board_files(output)
            summary = generated.core(output, design, loaded, mhz)
        else:
            made = bitmill_boards.generate(
                output, board, list(loaded.values()), array, fps=fps, luts=luts, clock_mhz=clock,
                baud=baud, link=link, ip=ip, force=force, **goal,
            )  # fmt: skip
            summary = generated.hosted(made, loaded)
    if older and not loaded:
        summary.notes.append(
            f"It is sized after '{older}' alone. With --for, a model is sure to fit."
        )
    summary.show(alternatives, as_json)


def _refuse(options: dict[str, object], why: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise BitmillError(f"{name} {why}.")
