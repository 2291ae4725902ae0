"""``board.json``: a board's parameters, kept in a design folder."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from bitmill.errors import BitmillError
from bitmill.support.record import first_problem
from bitmill_boards.board import Board
from bitmill_hw.folder import generate_command

FORMAT_VERSION = 2
"""The top level beside a file of version 1 has an earlier link, which this host does not speak."""


class StoredBoard(NamedTuple):
    board: Board
    version: int
    fields: dict[str, Any]
    stated_hash: Any

    def belongs_to(self, design_hash: int) -> bool:
        """Return whether it is unedited, and was stored with the design that has this hash."""
        return bool(self.stated_hash == _hash(design_hash, self.fields))


def again(folder: str | Path) -> str:
    return f"Make the design again: {generate_command(folder)}"


def board_json(board: Board, design_hash: int, asked_as: str | None) -> str:
    """Return the file's text. `asked_as` is the user's ``--board``, for advice to repeat."""
    fields = board.model_dump(mode="json")
    head = {"version": FORMAT_VERSION, "hash": _hash(design_hash, fields), "asked_as": asked_as}
    return json.dumps(head | fields, indent=2) + "\n"


def read_board(path: Path) -> StoredBoard:
    if not path.is_file():
        raise BitmillError(f"there is no board file '{path}'.")
    try:
        fields = dict(json.loads(path.read_bytes()))
        version, stated_hash = fields.pop("version"), fields.pop("hash")
        fields.pop("asked_as", None)
        if version not in range(1, FORMAT_VERSION + 1):
            raise BitmillError(
                f"'{path}' has format version {version!r}, and this bitmill reads up to version "
                f"{FORMAT_VERSION}. Upgrade bitmill."
            )
        board = Board.model_validate(fields)
    except pydantic.ValidationError as error:
        problem = f"is damaged: {first_problem(error)}"
        raise BitmillError(f"'{path}' {problem}. {again(path.parent)}") from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        problem = f"does not describe a board ({error})"
        raise BitmillError(f"'{path}' {problem}. {again(path.parent)}") from None
    return StoredBoard(board, version, fields, stated_hash)


def _hash(design_hash: int, fields: Mapping[str, Any]) -> str:
    """Hash the fields as they are stored, so that a board may gain new ones."""
    text = json.dumps([design_hash, fields], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]
