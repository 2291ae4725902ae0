"""`bitmill compile`."""

from pathlib import Path
from typing import Annotated

import typer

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
    from bitmill_boards.export import compile_to

    program, paths = compile_to(bitmill.load(model_path), design, output, force, name=name)
    sizes = {name: len(stream) for name, stream in program.streams.items()}
    if as_json:
        print_json(
            {"files": paths, "bytes": sizes, "modelled_cycles_per_frame": program.frame_cycles}
        )
        return
    print(f"Wrote {', '.join(path.name for path in paths)} into {output}.")
    print("; ".join(f"{name}: {size:,} bytes" for name, size in sizes.items()))
