"""Writing a stand-alone design and its model to a board's flash, after saving what was there."""

import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from bitmill.errors import BitmillError, MismatchError
from bitmill_boards import programming
from bitmill_boards.folder import BoardDesign
from bitmill_boards.standalone.stores import FlashStore

_SYNC_WORDS = re.compile(rb"\x7e\xaa\x99\x7e|\xff\xff\xbd\xb3|\xaa\x99\x55\x66")
"""With which an iCE40's, an ECP5's and a Xilinx part's configuration begin. The loader leaves a
file's header out of the flash."""


class Outcome(NamedTuple):
    written: bool = False
    backup: Path | None = None


class _Part(NamedTuple):
    title: str
    address: int
    file: Path
    essence: bytes
    """What the flash holds once it holds the file."""


def install(
    target: BoardDesign,
    image: bytes,
    port: str | None,
    progress: Callable[[str], None],
    cable: str | None,
) -> tuple[Outcome, Outcome]:
    """Return what was done for the bitstream, and for the model. What is there already is kept."""
    board = target.board
    assert target.standalone
    if not board.flash:
        return Outcome(True, programming.program_fpga(target, port, progress, cable)), Outcome(True)
    command = programming.loader_command(target, port, progress, cable)
    bitstream, store = target.bitstream.read_bytes(), target.standalone.store
    sync = _SYNC_WORDS.search(bitstream)
    parts = [_Part("bitstream", 0, target.bitstream, bitstream[sync.start() if sync else 0 :])]

    def read(part: _Part) -> bytes:
        return programming.read_flash(board, command, part.address, part.file.stat().st_size)

    def holds(part: _Part, held: bytes) -> bool:
        return held.startswith(part.essence) if part.address else part.essence in held

    with ExitStack() as stack:
        if isinstance(store, FlashStore):
            if len(bitstream) > store.address:
                raise BitmillError(
                    f"the bitstream's {len(bitstream):,} bytes would overlap the model, which is "
                    f"{store}. Raise `flash.address` in the board's file, and generate again."
                )
            file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.bin")
            file.write_bytes(image)
            parts.append(_Part("model", store.address, file, image))
        progress("Saving what the flash holds")
        backups = {}
        for part in parts:
            if not holds(part, held := read(part)):
                backups[part] = programming.save_backup(target.folder, part.address, held)
                stack.enter_context(programming.mentioning(backups[part]))
        # The bitstream goes first: after each write, the loader waits for the FPGA to start.
        for part in backups:
            progress(f"Writing the {part.title}")
            programming.write_flash(board, command, part.address, part.file)
        # In too small a flash the model wraps round onto the bitstream, so both are read back.
        progress("Reading the flash back")
        for part in parts if backups else ():
            if not holds(part, read(part)):
                raise MismatchError(
                    f"the flash does not hold the {part.title} that was written to it. It may be "
                    f"write-protected, or too small for {len(image):,} bytes of model {store}."
                )
    outcomes = [Outcome(part in backups, backups.get(part)) for part in parts]
    return outcomes[0], outcomes[1] if parts[1:] else Outcome(outcomes[0].written)
