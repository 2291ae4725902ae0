"""`bitmill generate` and `bitmill compile`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from bitmill.errors import BitmillError
from bitmill_cli.common import ForceOption, JsonOption, ModelArgument, print_json


def generate(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DESIGN", help="The folder to write.")
    ],
    board: Annotated[
        str, typer.Option(help="The board, or `generic` for the core alone.")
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
    family: Annotated[
        Literal["ecp5", "ice40", "gowin", "xc7"], typer.Option(help="The FPGA family.")
    ] = "ecp5",
    luts: Annotated[int | None, typer.Option(min=1, help="The most LUTs to use.")] = None,
    memory_kib: Annotated[
        int | None, typer.Option(min=1, help="The most block RAM to use.")
    ] = None,
    external_memory: Annotated[
        bool,
        typer.Option(
            "--external-memory", help="Add an AXI4 master, for what does not fit on chip."
        ),
    ] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write an accelerator as Verilog, sized for some models or to a given array."""
    import bitmill
    import bitmill_hw
    from bitmill_hw import area, sizing
    from bitmill_hw.design import VERILOG_FILE

    if board != "generic":
        raise BitmillError(f"there is no board '{board}'. Try: generic.")
    loaded = {path: bitmill.load(path) for path in models or ()}
    backing = sizing.external_memory() if external_memory else None
    budget = sizing.Budget(family, luts, memory_kib, backing=backing, needs_backing=external_memory)
    design = bitmill_hw.generate(output, list(loaded.values()), array, budget, force)
    used = area.estimate(design)
    frames = {
        path: bitmill_hw.compile_model(model, design).frame_cycles for path, model in loaded.items()
    }
    if as_json:
        print_json(
            {
                "design": output,
                "verilog": output / VERILOG_FILE,
                "hash": f"{design.hash:08x}",
                "array": str(design.array),
                "modelled_area": asdict(used),
                "modelled_cycles_per_frame": frames,
            }
        )
        return
    print(f"Wrote {output / VERILOG_FILE}: a {design.array} array (rows × columns × lanes).")
    print(
        f"Modelled on {family}: {used.luts:,} LUTs, {used.memory_kib:,.0f} KiB of block RAM, "
        f"{used.multipliers} multipliers."
    )
    for path, cycles in frames.items():
        print(
            f"{path}: {cycles:,.0f} cycles a frame, or {1e8 / cycles:,.0f} frames/s at 100 MHz (modelled)."
        )


def compile_(
    model_path: ModelArgument,
    design: Annotated[
        Path, typer.Option("--design", metavar="DESIGN", help="A folder from `generate`.")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")
    ],
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write the streams that load a model into a design: .bin, $readmemh files and a C header."""
    import bitmill
    import bitmill_hw

    program, paths = bitmill_hw.compile_to(bitmill.load(model_path), design, output, force)
    sizes = {name: len(stream) for name, stream in program.streams.items()}
    if as_json:
        print_json(
            {"files": paths, "bytes": sizes, "modelled_cycles_per_frame": program.frame_cycles}
        )
        return
    print(f"Wrote {', '.join(path.name for path in paths)} into {output}.")
    print("; ".join(f"{name}: {size:,} bytes" for name, size in sizes.items()))
