"""A design folder for a board: the core's files, and the board's beside them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bitmill import files
from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill_boards import plan, pll, sources
from bitmill_boards.board import Board
from bitmill_boards.catalogue import find_board
from bitmill_hw import folder as core
from bitmill_hw.design import VERILOG_FILE, Array, Design, read_stored

FORMAT_VERSION = 1
BOARD_FILE = "board.json"

_AGAIN = "Make the design again with `bitmill generate`."


@dataclass(frozen=True)
class BoardDesign:
    """A folder that `generate` wrote for a board."""

    folder: Path
    board: Board
    design: Design

    @property
    def hash(self) -> str:
        """Ties the board's parameters to the design that they were generated with."""
        text = json.dumps([self.design.hash, self.board.model_dump()], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    @property
    def bitstream(self) -> Path:
        """Where a build leaves it."""
        return self.folder / sources.BITSTREAMS[self.board.family]

    def read(self, *names: str) -> dict[str, bytes]:
        """The accelerator's Verilog and some of the board's files, as they are in the folder."""
        for name in names:
            if not (self.folder / name).is_file():
                raise BitmillError(f"'{self.folder / name}' is missing. {_AGAIN}")
        verilog = core.read_verilog(self.design, self.folder)
        return {VERILOG_FILE: verilog} | {name: (self.folder / name).read_bytes() for name in names}

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        design, path = Design.load(folder), Path(folder, BOARD_FILE)
        if not path.is_file():
            raise BitmillError(
                f"'{folder}' holds the accelerator alone, for no board. Make a design with "
                "`bitmill generate --board BOARD`; `bitmill boards` lists them."
            )
        board, stated_hash = read_stored(
            path,
            Board,
            FORMAT_VERSION,
            unreadable="does not describe a board",
            again=_AGAIN,
            upgrade="Upgrade bitmill.",
        )
        loaded = cls(Path(folder), board, design)
        if stated_hash != loaded.hash:
            raise BitmillError(f"'{path}' was edited, or belongs to another design. {_AGAIN}")
        return loaded


@checked
def generate(
    output: str | Path,
    board: str | Path | Board,
    models: Sequence[Model] = (),
    array: Array | str | None = None,
    *,
    latency: bool = False,
    clock_mhz: float | None = None,
    baud: int | None = None,
    force: bool = False,
) -> BoardDesign:
    """Write the fastest design for `models` that fits a board, with the board's top level.

    Parameters
    ----------
    board
        A name from `boards`, a TOML file, or a `Board`.
    array
        Take this array, and size only the memories and units.
    latency
        Let the array's rows share one image, instead of taking a batch.
    clock_mhz, baud
        Instead of the board's own.
    """
    changes = {"clock_mhz": clock_mhz, "baud": baud}
    board = find_board(board).replace(**{k: v for k, v in changes.items() if v is not None})
    if board.host == "uart":
        pll.pll_verilog(board)  # refuses a clock that it cannot make, before the search begins
    check_writable(Path(output), force)
    array = Array.parse(array) if isinstance(array, str) else array
    design = plan.size_for(board, models, array, latency=latency)
    return write_design(Path(output), board, design)


def check_writable(folder: Path, force: bool) -> None:
    core.check_writable(folder, force)
    files.refuse_overwrite(*(folder / name for name in (BOARD_FILE, *sources.NAMES)), force=force)


def remove_board_files(folder: Path) -> None:
    """An earlier design's top level and bitstream must not pass for those of a new one."""
    if (folder / BOARD_FILE).exists():
        for name in (BOARD_FILE, *sources.NAMES):
            (folder / name).unlink(missing_ok=True)


def write_design(folder: Path, board: Board, design: Design) -> BoardDesign:
    written = BoardDesign(folder, board, design)
    texts = sources.board_files(board, design)
    remove_board_files(folder)
    core.write_design(design, folder)
    stored = {"version": FORMAT_VERSION, "hash": written.hash, **board.model_dump()}
    for name, text in (texts | {BOARD_FILE: json.dumps(stored, indent=2) + "\n"}).items():
        files.write(folder / name, text)
    return written
