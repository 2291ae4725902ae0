"""A compiled model as files, with any driver that its board's link adds."""

from pathlib import Path

import bitmill_hw.export
from bitmill.model import Model
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill_boards.folder import host_files
from bitmill_hw.compiler.program import Program


@checked
def compile_to(
    model: Model,
    design: str | Path,
    output: str | Path,
    force: bool = False,
    *,
    name: str | None = None,
) -> tuple[Program, list[Path]]:
    """Write what `bitmill_hw.compile_to` does, and for a PYNQ board its ``bitmill_pynq.py``."""
    drivers = {Path(output, file): text for file, text in host_files(model, design).items()}
    files.refuse_overwrite(*drivers, force=force)
    program, paths = bitmill_hw.export.compile_to(model, design, output, force, name=name)
    files.write_all(drivers)
    return program, [*paths, *drivers]
