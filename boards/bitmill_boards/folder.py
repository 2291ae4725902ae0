"""A design folder for a board: the core's files, and the board's beside them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support import files
from bitmill.support.arguments import checked
from bitmill_boards import families, identity, links, plan, sources, stored
from bitmill_boards.board import Board, Host
from bitmill_boards.catalogue import find_board, names
from bitmill_boards.standalone import stored as standalone_files
from bitmill_boards.standalone.design import StandaloneDesign
from bitmill_boards.standalone.parameters import Standalone
from bitmill_boards.standalone.shell import StandaloneShell
from bitmill_boards.top import Shell
from bitmill_hw import folder as core
from bitmill_hw.design import VERILOG_FILE, Array, Design
from bitmill_hw.fabric import Area
from bitmill_hw.folder import BOARD_FILE
from bitmill_hw.older import OlderDesign
from bitmill_hw.sizing import Progress


@dataclass(frozen=True)
class BoardDesign:
    """A folder that `generate` wrote for a board."""

    folder: Path
    board: Board
    design: Design
    standalone: Standalone | None = None
    """The parameters of what replaces the link, in a design that has no host."""

    @property
    def shell(self) -> Shell:
        """What surrounds the core."""
        if self.standalone:
            return StandaloneShell(self.board, self.standalone)
        return links.of(self.board)

    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the board's files that go into the bitstream."""
        return self.shell.sources()

    @property
    def identity(self) -> int:
        """What a board reports that was built from the folder's files as they are now."""
        return identity.of(self.board, self.design, self._contents(self.sources))

    @property
    def bitstream(self) -> Path:
        """The path at which a build leaves the bitstream."""
        return self.folder / families.of(self.board).bitstream_file

    def modelled_area(self) -> Area:
        """Return the modelled area of the whole top level."""
        return plan.modelled_area(self.board, self.design, lambda _: self.shell)

    def read(self, *names: str) -> dict[str, bytes]:
        """Read the core's Verilog and some of the board's files, stamped with their identity."""
        return identity.stamped(self._contents(names), self.identity)

    def _contents(self, names: Iterable[str]) -> dict[str, bytes]:
        contents = {VERILOG_FILE: core.read_verilog(self.design, self.folder)}
        for path in (self.folder / name for name in names):
            if not path.is_file():
                raise BitmillError(f"'{path}' is missing. {stored.again(self.folder)}")
            contents[path.name] = path.read_bytes()
        return contents

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        design, path = Design.load(folder), Path(folder, BOARD_FILE)
        if not path.is_file():
            raise BitmillError(
                f"'{folder}' holds the accelerator alone, for no board. Make a design with "
                "`bitmill generate --board BOARD`; `bitmill boards` lists them."
            )
        file = stored.read_board(path)
        if not file.belongs_to(design.hash):
            raise BitmillError(
                f"'{path}' was edited, or belongs to another design. {stored.again(folder)}"
            )
        return cls(Path(folder), file.board, design, standalone_files.read(folder, design))


@checked
def generate(
    output: str | Path,
    board: str | Path | Board,
    models: Sequence[Model] = (),
    array: Array | str | None = None,
    *,
    latency: bool = False,
    fps: float | None = None,
    luts: int | None = None,
    older: str | Path | None = None,
    clock_mhz: float | None = None,
    baud: int | None = None,
    link: Host | None = None,
    ip: str | None = None,
    force: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> BoardDesign:
    """Write the fastest design for `models` that fits a board, with the board's top level.

    Parameters
    ----------
    board
        A name from `boards`, a TOML file, a design's ``board.json``, or a `Board`.
    array
        Take this array, and size only the memories and units.
    latency
        Minimize the cycles of one image alone, instead of those of a frame in a long run.
    fps
        Take the smallest design that reaches this many frames a second at the core.
    luts
        The most to use, with the link.
    older
        A design folder of any version, whose array and memory are kept where they fit. Give its
        ``board.json`` as `board` to keep the clock and the link too.
    clock_mhz, baud, link, ip
        Instead of the board's own. The link is ``uart`` or ``ethernet``.
    """
    chosen = configured(find_board(board), clock_mhz=clock_mhz, baud=baud, host=link, ip=ip)
    folder = Path(output)
    with files.reserved(folder):
        check_writable(folder, force)
        array = Array.parse(array) if isinstance(array, str) else array
        design = plan.size_for(
            chosen, models, array, latency=latency, fps=fps, luts=luts, progress=progress,
            older=None if older is None else OlderDesign(older),
        )  # fmt: skip
        return write_design(folder, chosen, design, option(board), models)


def configured(board: Board, **options: Any) -> Board:
    """Return the board with the options that were given. It is checked before any search begins."""
    changes = {name: value for name, value in options.items() if value is not None}
    host = changes.get("host", board.host)
    for name, needed in ("baud", "uart"), ("ip", "ethernet"):
        if name in changes and host != needed:
            raise BitmillError(
                f"--{name} is for --link {needed}, and this design's link is {host}."
            )
    changed = board.replace(**changes)
    changed.check_part()
    links.of(changed).check()
    return changed


def option(board: str | Path | Board) -> str | None:
    """Return what to give as ``--board`` to get this board again."""
    if isinstance(board, Board):
        return board.name if board.name in names() and find_board(board.name) == board else None
    return None if Path(board).name == BOARD_FILE else str(board)


def _board_paths(folder: Path) -> list[Path]:
    return [folder / name for name in (BOARD_FILE, *sources.NAMES)]


def check_writable(folder: Path, force: bool) -> None:
    core.check_writable(folder, force)
    files.refuse_overwrite(*_board_paths(folder), force=force)


def stale_paths(folder: Path) -> list[Path]:
    """Return what surrounds the core that a folder holds.

    It must not pass for part of a new design.
    """
    return _board_paths(folder) * (folder / BOARD_FILE).exists() + standalone_files.paths(folder)


def remove_board_files(folder: Path) -> None:
    files.write_all({}, stale=stale_paths(folder))


def write_design(
    folder: Path,
    board: Board,
    design: Design,
    asked_as: str | None = None,
    models: Sequence[Model] = (),
) -> BoardDesign:
    """Replace the design in a folder. If any file cannot be written, the old one stays whole."""
    target = BoardDesign(folder, board, design)
    write_files(target, asked_as, links.of(board).host_files(design, models))
    return target


def write_files(target: BoardDesign, asked_as: str | None, more: Mapping[str, str | bytes]) -> None:
    """Write the files of the core and of its shell, and some more."""
    folder, board, design = target.folder, target.board, target.design
    texts = {**core.design_files(design), **target.shell.files(design), **more}
    texts[BOARD_FILE] = stored.board_json(board, design.hash, asked_as)
    contents = {name: x.encode() if isinstance(x, str) else x for name, x in texts.items()}
    hardware = {name: contents[name] for name in (VERILOG_FILE, *target.sources)}
    contents = identity.stamped(contents, identity.of(board, design, hardware))
    stale = [*core.verilog_paths(folder), *stale_paths(folder)]
    files.write_all({folder / name: content for name, content in contents.items()}, stale)


def host_files(model: Model, design: str | Path) -> Mapping[str, str | bytes]:
    """Return the files that run a model without bitmill: a PYNQ's driver, or a flash image."""
    if standalone_files.holds_one(design):
        alone = StandaloneDesign.load(design)
        return {alone.image_path.name: alone.image_of(model)}
    if not Path(design, BOARD_FILE).exists():
        return {}
    target = BoardDesign.load(design)
    return links.of(target.board).host_files(target.design, [model])
