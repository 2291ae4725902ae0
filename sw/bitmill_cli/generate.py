"""`bitmill generate`."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from bitmill.errors import BitmillError
from bitmill_cli.common import ForceOption, JsonOption, print_json
from bitmill_cli.progress import progress_bar

if TYPE_CHECKING:
    from bitmill_hw import Design
    from bitmill_hw.sizing import Alternative, Progress

_GENERIC_MHZ = 100.0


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
    """
    import bitmill
    import bitmill_boards
    import bitmill_hw
    from bitmill_boards import folder, plan
    from bitmill_hw import area
    from bitmill_hw.budget import Budget
    from bitmill_hw.budget import external_memory as axi_memory
    from bitmill_hw.folder import BOARD_FILE, cycles_a_frame
    from bitmill_hw.older import OlderDesign

    loaded = {path: bitmill.load(path) for path in models or ()}
    budget = OlderDesign(older).budget if older else Budget()
    if board is None:
        board = str(older / BOARD_FILE) if older and (older / BOARD_FILE).exists() else "generic"
    speeds: dict[str, dict[str, Any]] = {}
    alternatives: list[Alternative] = []
    with progress_bar("Sizing") as advance:

        def progress(report: "Progress") -> None:
            advance(report.done, report.total)
            alternatives[:] = report.alternatives

        if board == "generic":
            given: dict[str, Any] = {"--baud": baud, "--link": link, "--ip": ip}
            given |= {"--clock": clock} if fps is None else {}
            _refuse(given, "needs a board: `bitmill boards` lists them")
            mhz = _GENERIC_MHZ if clock is None else clock
            budget = replace(
                budget, family=family or budget.family, luts=luts, memory_kib=memory_kib
            )
            budget = budget.with_bus(bus_bits or budget.bus_bits)
            if external_memory:
                budget = replace(budget, backing=axi_memory(budget.bus_bits), needs_backing=True)
            design = bitmill_hw.generate(
                output, list(loaded.values()), array, budget, force, latency=latency, older=older,
                cycles=None if fps is None else cycles_a_frame(mhz, fps), progress=progress,
                name=name,
            )  # fmt: skip
            folder.remove_board_files(output)
            used, limit, step = area.estimate(design), "", ""
            frames = {
                k: bitmill_hw.compile_model(m, design).frame_cycles for k, m in loaded.items()
            }
        else:
            limits: dict[str, Any] = {"--family": family, "--memory-kib": memory_kib}
            limits |= {"--bus-bits": bus_bits, "--name": name}
            _refuse(
                limits | {"--external-memory": external_memory or None}, "is for --board generic"
            )
            made = bitmill_boards.generate(
                output, board, list(loaded.values()), array, latency=latency, fps=fps, luts=luts,
                older=older, clock_mhz=clock, baud=baud, link=link, ip=ip, force=force,
                progress=progress,
            )  # fmt: skip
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
    # The search counts the core alone, and --luts counts the link too.
    around = used.luts - area.estimate(design).luts
    alternatives = [x._replace(luts=x.luts + around) for x in alternatives]
    if as_json:
        print_json(
            {
                "design": output,
                "verilog": output / design.verilog_file,
                "hash": f"{design.hash:08x}",
                "board": board,
                "array": str(design.array),
                "units": list(design.units),
                "modelled_area": asdict(used),
                "modelled_cycles_per_frame": frames,
                "alternatives": [x._asdict() for x in alternatives],
                **({"clock_mhz": mhz} | speeds if speeds else {}),
            }
        )
        return
    print(f"Wrote {output / design.verilog_file}: {_description(design)}.")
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
    if alternatives:
        print("Smaller designs, roughly, which --luts or --fps can ask for:")
    for x in alternatives:
        rate = mhz * 1e6 / x.cycles_per_frame
        print(f"  {x.luts:,} LUTs, {x.multipliers} multipliers: {rate:,.0f} frames/s")
    if older and not loaded:
        print(f"It is sized after '{older}' alone. With --for, a model is sure to fit.")
    if step:
        print(f"Next: {step}")


def _description(design: "Design") -> str:
    cores = []
    if design.bit_core:
        cores.append(f"a {design.array} bit array (rows × columns × lanes)")
    if byte := design.byte_core:
        cores.append(f"a {design.rows}x{byte.columns}x{byte.lanes} byte array")
    if design.vector_core:
        cores.append(f"a {design.rows}x{design.channels} vector unit")
    return " and ".join(filter(None, [", ".join(cores[:-1]), cores[-1]]))


def _refuse(options: dict[str, object], why: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise BitmillError(f"{name} {why}.")
