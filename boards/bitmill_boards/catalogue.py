"""The boards that come with bitmill, and reading a user's own."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import pydantic

from bitmill.errors import BitmillError
from bitmill.support.arguments import checked
from bitmill.support.record import first_problem
from bitmill.support.settings import check_keys, read_toml, unknown
from bitmill_boards import families, parts, platforms, stored
from bitmill_boards.board import Board, fastest_baud
from bitmill_boards.bridges import Bridge
from bitmill_hw.folder import BOARD_FILE

_ADAPTER_BAUD = 921_600
"""The rate for a UART on a pin header. The common USB adapters can all make it, even a CP2102."""
_SINCE_VERSION_2 = "bridge", "held_high", "sdram", "flash", "camera", "leds"


@cache
def _entries() -> dict[str, dict[str, Any]]:
    return tomllib.loads(resources.files("bitmill_boards").joinpath("boards.toml").read_text())


def boards() -> dict[str, Board]:
    """Return the built-in boards by name, family by family."""
    return {name: _built_in(name) for name in _entries()}


def names() -> list[str]:
    """Return the names of the built-in boards."""
    return list(_entries())


def marks() -> set[str]:
    """Return the names by which built-in boards make themselves known on USB."""
    return {mark for x in _entries().values() if (mark := x.get("bridge", {}).get("mark"))}


@checked
def find_board(board: str | Path | Board) -> Board:
    """Find a built-in board by name, or a user's own in its TOML file or a ``board.json``."""
    if isinstance(board, Board):
        return board
    if Path(board).suffix.lower() == ".toml":
        return _read(Path(board))
    if Path(board).name == BOARD_FILE:
        return _upgraded(stored.read_board(Path(board)))
    return _built_in(str(board).lower())


@cache
def _built_in(name: str) -> Board:
    if name not in _entries():
        raise BitmillError(
            f"{unknown('board', name, _entries())} `bitmill boards` lists them, and a .toml file "
            "can describe your own."
        )
    entry = _entry(name)
    fields = _merged(
        platforms.describe(entry.pop("platform")) if "platform" in entry else {}, entry
    )
    fields = families.FAMILIES[fields["family"]].defaults | fields
    limit = Bridge(**fields["bridge"]).fastest_baud if "bridge" in fields else _ADAPTER_BAUD
    return Board(name=name, **{"baud": fastest_baud(fields["clock_mhz"], limit)} | fields)


def _entry(name: str) -> dict[str, Any]:
    entry = dict(_entries()[name])
    base = _entry(entry.pop("extends")) if "extends" in entry else {}
    return _merged(base, entry, removing=False)


def _merged(
    base: Mapping[str, Any], changes: Mapping[str, Any], removing: bool = True
) -> dict[str, Any]:
    """Merge tables key by key. TOML has no null, so ``false`` takes a key's value away."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value, removing)
        elif value is False and removing and not isinstance(merged.get(key, False), bool):
            del merged[key]
        else:
            merged[key] = value
    return merged


def _read(path: Path) -> Board:
    if not path.is_file():
        raise BitmillError(f"there is no board file '{path}'.")
    fields = read_toml(path)
    check_keys(fields, [*Board.model_fields, "extends"], "board")
    if "extends" in fields:
        base = _built_in(str(fields.pop("extends")).lower())
        inherited = base.model_dump(exclude=set(parts.RESOURCES) if "device" in fields else None)
        if isinstance(mhz := fields.get("clock_mhz"), int | float):
            inherited["baud"] = fastest_baud(mhz, base.baud)
        fields = _merged(inherited, fields)
    try:
        board = Board.model_validate(fields)
    except pydantic.ValidationError as error:
        raise BitmillError(f"'{path}' does not describe a board: {first_problem(error)}.") from None
    board.check_part()
    return board


def _upgraded(file: stored.StoredBoard) -> Board:
    """Read a ``board.json``. An old one of a built-in board gains the fields that it lacks."""
    board = file.board
    if file.version > 1 or board.name not in _entries():
        return board
    known = _built_in(board.name)
    if (known.device, known.pins) != (board.device, board.pins):
        return board
    return board.replace(**{name: getattr(known, name) for name in _SINCE_VERSION_2})
