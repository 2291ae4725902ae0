"""What an array of labels means: class numbers, class names, or the targets of a regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.data.splits import Part, sorted_names
from bitmill.errors import BitmillError

MAX_CLASSES = 1 << 16
_FEW_CLASSES = 20


@dataclass(frozen=True)
class Targets:
    labels: dict[Part, NDArray[Any]]
    """Class numbers or, if there are no classes, a row of floats for each sample."""
    classes: tuple[str, ...]
    numbered: bool = True


def read(
    given: Mapping[Part, NDArray[Any]], name: str, names: Sequence[str] | None, sparse_classes: bool
) -> Targets:
    """Return the targets of the data set `name`.

    `names` are those of the numbered classes, if known.

    With `sparse_classes`, any whole floats number classes, even if they leave many numbers out.
    """
    places = {part: f"y_{part} in '{name}'" for part in given}
    arrays = {part: _flat(y, places[part]) for part, y in given.items()}
    if any(y.dtype.kind == "U" for y in arrays.values()):
        classes = sorted_names({str(label) for y in arrays.values() for label in np.unique(y)})
        numbers = {label: number for number, label in enumerate(classes)}
        labels = {part: np.array([numbers[str(x)] for x in y]) for part, y in arrays.items()}
        return Targets(labels, classes, numbered=False)
    if len({y.shape[1:] for y in arrays.values()}) > 1:
        raise BitmillError(f"y_train and y_test in '{name}' differ in form. Save both in one way.")
    whole = np.concatenate(list(arrays.values()))
    if not names and whole.dtype.kind == "f" and not _class_numbers(whole, sparse_classes):
        rows = {part: y.reshape(len(y), -1).astype(np.float32) for part, y in arrays.items()}
        return Targets(rows, ())
    count = len(names) if names else MAX_CLASSES
    for part, y in arrays.items():
        if (wrong := (y < 0) | (y >= count) | (y % 1 != 0)).any() or y.ndim > 1:
            raise BitmillError(
                f"{places[part]} holds {y.flat[wrong.argmax()]:g}. Classes are whole numbers from "
                f"0 to {count - 1}, and the targets of a regression are floats."
            )
    classes = tuple(names or map(str, range(1 + int(whole.max()))))
    return Targets({part: y.astype(np.int64) for part, y in arrays.items()}, classes)


def _flat(y: NDArray[Any], place: str) -> NDArray[Any]:
    """Return a vector, from that, a column or one-hot rows; or several float targets a sample."""
    if not y.size:
        raise BitmillError(f"{place} is empty.")
    if y.dtype == object and all(isinstance(label, str) for label in y.flat):
        y = y.astype(str)  # as pandas keeps names
    flags = y.ndim == 2 and y.dtype.kind in "biuf" and bool(((y == 0) | (y == 1)).all())
    one_hot = flags and bool((y.sum(1) == 1).all())
    if y.ndim == 2 and 1 in y.shape and not (len(y) == 1 and one_hot):
        y = y.ravel()
    elif one_hot:
        y = y.argmax(axis=1)
    rows = y.ndim == 2 and y.dtype.kind == "f" and not flags
    if not (y.ndim == 1 or rows) or y.dtype.kind not in "biufUS":
        raise BitmillError(
            f"{place} is {y.dtype} of shape {y.shape}. Give one class a sample, as a vector, a "
            "column or one-hot rows; or for a regression, a float or a row of floats."
        )
    if y.dtype.kind in "US":
        return np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    if (wrong := ~(np.abs(y.astype(np.float64)) <= np.finfo(np.float32).max)).any():
        raise BitmillError(f"{place} holds {y[wrong][0]:g}. Remove that sample.")
    return y.astype(np.float64 if y.dtype.kind == "f" else np.int64)


def _class_numbers(y: NDArray[Any], sparse: bool) -> bool:
    """Return whether floats number classes.

    Many whole values that leave gaps are ages or prices.
    """
    if y.ndim > 1 or (y % 1).any() or y.min() < 0 or y.max() >= MAX_CLASSES:
        return False
    distinct = len(np.unique(y))
    return sparse or y.max() <= max(distinct, _FEW_CLASSES)
