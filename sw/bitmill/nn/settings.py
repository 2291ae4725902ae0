"""Reading the settings that users type, with errors that suggest what they meant."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import pydantic

from bitmill.errors import BitmillError
from bitmill.record import Record, first_problem

R = TypeVar("R", bound=Record)


def unknown(what: str, name: str, choices: Iterable[str]) -> BitmillError:
    """The error for a name that is not among `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."
    return BitmillError(f"there is no {what} '{name}'. {hint}")


def parse(kind: type[R], settings: Mapping[str, Any], what: str) -> R:
    """A checked record, or an error that says which of `what`'s settings is wrong."""
    for key in settings:
        if key not in kind.model_fields:
            raise unknown(f"{what} setting", key, kind.model_fields)
    try:
        return kind(**settings)
    except pydantic.ValidationError as error:
        raise BitmillError(f"{what}: {first_problem(error)}.") from None
