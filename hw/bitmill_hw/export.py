"""A compiled model as files, for a host that has no Python."""

from pathlib import Path

import numpy as np

from bitmill import files
from bitmill.arguments import checked
from bitmill.model import Model
from bitmill_hw.compiler.program import STREAMS, Program
from bitmill_hw.design import Design
from bitmill_hw.folder import compile_for_folder
from bitmill_hw.header import c_header

HEADER_FILE = "bitmill_model.h"


@checked
def compile_to(
    model: Model, design: str | Path, output: str | Path, force: bool = False
) -> tuple[Program, list[Path]]:
    """Write a model's streams for a design folder: raw, for ``$readmemh``, and in a C header."""
    names = [f"{stream}{suffix}" for stream in STREAMS for suffix in (".bin", ".hex")]
    paths = [Path(output, name) for name in (*names, HEADER_FILE)]
    files.refuse_overwrite(*paths, force=force)
    program = compile_for_folder(model, Design.load(design), design)
    word_bytes = program.design.bus_bits // 8
    contents: dict[str, str | bytes] = {HEADER_FILE: c_header(model, program)}
    for name, stream in program.streams.items():
        big_endian = np.frombuffer(stream, f"<u{word_bytes}").byteswap().tobytes()
        contents |= {f"{name}.bin": stream, f"{name}.hex": big_endian.hex("\n", word_bytes) + "\n"}
    with files.reserved(Path(output)):
        files.refuse_overwrite(*paths, force=force)
        files.write_all({path: contents[path.name] for path in paths})
    return program, paths
