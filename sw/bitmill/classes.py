"""Matching a data set's classes to a model's, by name where that can be done."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from bitmill.data import Dataset, named
from bitmill.data.splits import Labels, sorted_names
from bitmill.errors import BitmillError
from bitmill.model import Model

_NAMES_SHOWN = 12


def class_numbers(
    model: Model, count: int, data: Dataset, used: Labels
) -> tuple[Labels, list[str]]:
    """Return the model's number for each of the data's classes, and notes on the matching."""
    known = (model.classes or ())[:count]
    names = [data.classes[label] for label in used]
    numbers = np.arange(len(data.classes))
    if known == data.classes:
        return numbers, []
    found = find_names(names, known)
    notes = []
    if None in found:
        numerals = all(name.isdecimal() for name in names)
        if data.numbered:
            guess = used.tolist()
        elif numerals:
            guess = [int(name) for name in names]
        elif not known and len(data.classes) == count:
            guess = used.tolist()
            notes.append("The model has no class names, so the data's were taken in sorted order.")
        else:
            raise _unmatched(data, names[found.index(None)], known, count)
        if _sorted_only(known):
            raise _unmatched(data, names[found.index(None)], known, count)
        for name, by_name, by_number in zip(names, found, guess, strict=True):
            if by_number >= count or by_name not in (None, by_number):
                unknown = name if by_name is None else names[found.index(None)]
                raise _unmatched(data, unknown, known, count)
        found = list(guess)
    numbers[used] = np.array(found)
    return numbers, notes


def find_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Find each name's place in `known`: as it is spelt, or else whatever its case and spacing."""
    exact = {name: number for number, name in enumerate(known)}
    loose: dict[str, int | None] = {}
    for number, name in enumerate(map(_plain, known)):
        loose[name] = None if name in loose else number
    return [exact.get(name, loose.get(_plain(name))) for name in names]


def _plain(name: str) -> str:
    if name.isdecimal():
        return str(int(name))
    return re.sub(r"[\s_/-]", "", unicodedata.normalize("NFC", name).casefold())


def _sorted_only(known: tuple[str, ...]) -> bool:
    """Return whether the classes were numbered only by sorting their names."""
    return bool(known) and known == sorted_names(set(known)) and not named.is_sorted_set(known)


def _unmatched(data: Dataset, name: str, known: tuple[str, ...], count: int) -> BitmillError:
    shown = ", ".join(known[:_NAMES_SHOWN]) + ", …" * (len(known) > _NAMES_SHOWN)
    way_out = f", or by their numbers from 0 to {count - 1}."
    if _sorted_only(known):
        way_out = (
            ": its order is only that of the sorted names, so numbers could mean other classes. An "
            ".npz can name its numbered classes in an array 'classes'."
        )
    return BitmillError(
        f"'{data.name}' has a class '{name}', which is not among the model's {count}"
        f"{f' ({shown})' if known else ''}. Name the classes as the model does{way_out}"
    )
