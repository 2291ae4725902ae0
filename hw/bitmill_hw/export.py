"""A compiled model as files, for a host that has no Python."""

from pathlib import Path

import numpy as np

from bitmill.model import Model
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill_hw.compiler.program import STREAMS, Program
from bitmill_hw.design import Design
from bitmill_hw.folder import compile_for_folder
from bitmill_hw.header import c_header, litex_header
from bitmill_hw.naming import DEFAULT_NAME, checked_name, renamed

HEADER_FILE = "bitmill_model.h"
LITEX_FILE = "bitmill_litex.h"


@checked
def compile_to(
    model: Model,
    design: str | Path,
    output: str | Path,
    force: bool = False,
    *,
    name: str | None = None,
) -> tuple[Program, list[Path]]:
    """Write a model's streams for a design folder: raw, for ``$readmemh``, and in C headers.

    The files and the C names begin with the design's name, or with `name`.
    """
    parameters = Design.load(design)
    name = parameters.name if name is None else checked_name(name)
    prefix = "" if name == DEFAULT_NAME else f"{name}_"
    stream_files = [f"{prefix}{x}{suffix}" for x in STREAMS for suffix in (".bin", ".hex")]
    header_file, litex_file = renamed(HEADER_FILE, name), renamed(LITEX_FILE, name)
    paths = [Path(output, file) for file in (*stream_files, header_file, litex_file)]
    files.refuse_overwrite(*paths, force=force)
    program = compile_for_folder(model, parameters, design)
    word_bytes = parameters.bus_bits // 8
    contents: dict[str, str | bytes] = {
        header_file: c_header(model, program, name),
        litex_file: litex_header(parameters.name, name),
    }
    for key, stream in program.streams.items():
        big_endian = np.frombuffer(stream, f"<u{word_bytes}").byteswap().tobytes()
        contents[f"{prefix}{key}.bin"] = stream
        contents[f"{prefix}{key}.hex"] = big_endian.hex("\n", word_bytes) + "\n"
    with files.reserved(Path(output)):
        files.refuse_overwrite(*paths, force=force)
        files.write_all({path: contents[path.name] for path in paths})
    return program, paths
