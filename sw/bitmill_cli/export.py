"""`bitmill export`."""

from pathlib import Path
from typing import Annotated

import typer

from bitmill_cli.common import ForceOption, JsonOption, ModelArgument, print_json


def export(
    model: ModelArgument,
    to: Annotated[
        str, typer.Option(metavar="TARGET", help="qonnx, or a CPU target such as aarch64-linux.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="Where to write it.")
    ],
    force: ForceOption = False,
    json: JsonOption = False,
) -> None:
    """Write a model as QONNX, or as compiled code for a CPU.

    JSON: target, files.
    """
    import bitmill
    from bitmill.support import files

    if to == "qonnx":
        files.refuse_overwrite(output, force=force)
        bitmill.qonnx.export(bitmill.load(model), output)
        written = [output]
    elif to in bitmill.cpu.TARGETS:
        written = list(bitmill.cpu.export(bitmill.load(model), to, output, force=force))
    else:
        targets = ", ".join(["qonnx", *bitmill.cpu.TARGETS])
        raise bitmill.BitmillError(f"there is no target '{to}'. Try: {targets}.")
    if json:
        print_json({"target": to, "files": written})
    else:
        print(f"Wrote {' and '.join(map(str, written))}.")
