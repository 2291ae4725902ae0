"""Reading the settings that users type, with errors that suggest what they meant."""

import difflib
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from bitmill.errors import BitmillError
from bitmill.support.record import Record, first_problem

R = TypeVar("R", bound=Record)


def unknown(what: str, name: str, choices: Iterable[str]) -> BitmillError:
    """Return the error for a name that is not among `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."
    return BitmillError(f"there is no {what} '{name}'. {hint}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise BitmillError(f"'{path}' is not TOML in UTF-8: {error}.") from None
    if not settings:
        raise BitmillError(f"'{path}' holds no settings.")
    return settings


def check_keys(settings: Iterable[str], known: Collection[str], what: str) -> None:
    for key in settings:
        if key not in known:
            raise unknown(f"{what} setting", key, known)


def parse(kind: type[R], settings: Mapping[str, Any], what: str) -> R:
    """Return a checked record, or an error that says which of `what`'s settings is wrong."""
    check_keys(settings, kind.model_fields, what)
    for key, value in settings.items():
        # pydantic would take `rotate = true` for one degree.
        if value is True and kind.model_fields[key].annotation in (int, float):
            raise BitmillError(f"{what}: {key} takes a number, not true.")
    try:
        return kind(**settings)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        given = f"; it is {problem['input']!r}" if problem["loc"] else ""
        raise BitmillError(f"{what}: {first_problem(error)}{given}.") from None
