"""Turning what a step cannot do into an error that names the user's own layer."""

from collections.abc import Iterator
from contextlib import contextmanager

import pydantic

from bitmill.errors import BitmillError
from bitmill.support.record import first_problem


class NeedsCalibration(BitmillError):
    """Refuses a step that cannot be folded exactly, but could be rounded if there were samples."""


class _InexactError(ValueError):
    """What `blame` turns into `NeedsCalibration`."""


def require_exact(condition: object, message: str) -> None:
    """Call `require`, for a condition that a calibrated graph need not meet."""
    if not condition:
        raise _InexactError(message)


def cause_of(error: ValueError) -> str:
    return first_problem(error) if isinstance(error, pydantic.ValidationError) else str(error)


@contextmanager
def blame(noun: str, name: str) -> Iterator[None]:
    """Turn a failed `require` into a message about the user's own layer."""
    try:
        yield
    except ValueError as error:
        kind = NeedsCalibration if isinstance(error, _InexactError) else BitmillError
        raise kind(f"{noun} '{name}' cannot be deployed: {cause_of(error)}.") from error
