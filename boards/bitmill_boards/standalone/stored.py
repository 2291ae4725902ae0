"""``standalone.json``: a stand-alone design's parameters, kept in its folder."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitmill.errors import BitmillError
from bitmill_boards import sources
from bitmill_boards.standalone.parameters import Standalone
from bitmill_hw.design import Design
from bitmill_hw.folder import STANDALONE_FILE, generate_command
from bitmill_hw.naming import DEFAULT_NAME, checked_name, renamed

FORMAT_VERSION = 1

_UNREADABLE = OSError, ValueError, TypeError, KeyError, RecursionError


def holds_one(folder: object) -> bool:
    """Return whether this is the folder of a stand-alone design."""
    return isinstance(folder, str | Path) and Path(folder, STANDALONE_FILE).is_file()


def to_json(standalone: Standalone, design: Design, asked: Mapping[str, str]) -> str:
    """Return the file's text.

    `asked` has the user's own options, for advice and ``--from`` to repeat.
    """
    fields = standalone.model_dump(mode="json")
    head = {"version": FORMAT_VERSION, "hash": _hash(design, fields), "name": design.name}
    return json.dumps(head | {"asked": asked, "parameters": fields}, indent=2) + "\n"


def read(folder: str | Path, design: Design) -> Standalone | None:
    """Return the parameters, or None if the folder's design has a host."""
    if not holds_one(folder):
        return None
    path = Path(folder, STANDALONE_FILE)
    with suppress(*_UNREADABLE):
        stored = _contents(folder)
        if stored["version"] > FORMAT_VERSION:
            raise BitmillError(
                f"'{path}' has format version {stored['version']}, and this bitmill reads up to "
                f"version {FORMAT_VERSION}. Upgrade bitmill."
            )
        if stored["hash"] == _hash(design, stored["parameters"]):
            return Standalone.model_validate(stored["parameters"])
    raise BitmillError(
        f"'{path}' is damaged, was edited, or belongs to another design. Make the design again: "
        + generate_command(folder)
    )


def asked(folder: str | Path) -> dict[str, str]:
    """Return the options with which a folder's stand-alone design was generated."""
    with suppress(*_UNREADABLE):
        return {name: str(value) for name, value in dict(_contents(folder)["asked"]).items()}
    return {}


def names(name: str = DEFAULT_NAME) -> list[str]:
    """Return all the files that a stand-alone design may add to a folder."""
    own = sources.MODULE_FILE, sources.CAMERA_FILE, sources.IMAGE_FILE
    return [STANDALONE_FILE, *(renamed(file, name) for file in own)]


def paths(folder: Path) -> list[Path]:
    """Return the paths of the stand-alone design that a folder holds."""
    name = DEFAULT_NAME
    with suppress(BitmillError, *_UNREADABLE):
        name = checked_name(_contents(folder)["name"])
    return [folder / file for file in names(name)] * holds_one(folder)


def _contents(folder: str | Path) -> Any:
    return json.loads(Path(folder, STANDALONE_FILE).read_bytes())


def _hash(design: Design, fields: Any) -> str:
    text = json.dumps([design.hash, fields], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]
