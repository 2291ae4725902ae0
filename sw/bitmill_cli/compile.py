"""`bitmill compile`."""

from pathlib import Path
from typing import Annotated

import typer

from bitmill.support import files
from bitmill_cli.common import ForceOption, JsonOption, ModelArgument, print_json


def compile_(
    model_path: ModelArgument,
    design: Annotated[
        Path, typer.Option("--design", metavar="DESIGN", help="A folder from `generate`.")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")
    ],
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="Begin the files and C names with this, not with the design's name.",
        ),
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a model's streams for a design, as .bin, .hex and C.

    JSON: files, bytes, modelled_cycles_per_frame.
    """
    import bitmill
    import bitmill_hw
    from bitmill_boards.folder import host_files

    model = bitmill.load(model_path)
    drivers = {output / name: text for name, text in host_files(model, design).items()}
    files.refuse_overwrite(*drivers, force=force)
    program, paths = bitmill_hw.compile_to(model, design, output, force, name=name)
    files.write_all(drivers)
    paths += drivers
    sizes = {name: len(stream) for name, stream in program.streams.items()}
    if as_json:
        print_json(
            {"files": paths, "bytes": sizes, "modelled_cycles_per_frame": program.frame_cycles}
        )
        return
    print(f"Wrote {', '.join(path.name for path in paths)} into {output}.")
    print("; ".join(f"{name}: {size:,} bytes" for name, size in sizes.items()))
