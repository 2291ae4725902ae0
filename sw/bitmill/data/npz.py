"""``.npz`` files as Keras saves them: ``x_train``, ``y_train``, ``x_test`` and ``y_test``."""

import errno
import math
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import files
from bitmill.data.images import Framing
from bitmill.data.splits import PARTS, ArraySplit, Dataset, Part, Split, hold_out, sorted_names
from bitmill.errors import BitmillError

MAX_CLASSES = 1 << 16
MAP_ABOVE_BYTES = 256 << 20
_LARGEST = float(np.finfo(np.float32).max)
_DAMAGE = (
    ValueError, KeyError, EOFError, OSError, RuntimeError, MemoryError, SyntaxError,
    tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file when NumPy cannot read it."""
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # the system's own fault, such as a full disk, not a seek that damage caused
        raise BitmillError(
            f"'{path}' is damaged, or holds Python objects, which bitmill never loads. "
            "Save plain arrays with numpy.save or numpy.savez."
        ) from error


@contextmanager
def _archive(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    with path.open("rb") as stream, reading(path), np.lib.npyio.NpzFile(stream) as file:
        yield file


def load(path: Path, framing: Framing) -> Dataset:
    with _archive(path) as file:
        parts = [part for part in PARTS if f"x_{part}" in file or f"y_{part}" in file]
        needed = [f"{axis}_{part}" for part in parts or PARTS for axis in "xy"]
        if missing := [key for key in needed if key not in file]:
            raise BitmillError(
                f"'{path}' lacks {', '.join(missing)}. It holds: {', '.join(file) or 'nothing'}."
            )
        given = {part: file[f"y_{part}"] for part in parts}
    labels = {part: _labels(y, f"y_{part} in '{path}'") for part, y in given.items()}
    named = any(y.dtype.kind == "U" for y in labels.values())
    if named:
        classes = sorted_names({str(name) for y in labels.values() for name in np.unique(y)})
        numbers = {name: number for number, name in enumerate(classes)}
        labels = {part: np.array([numbers[str(name)] for name in y]) for part, y in labels.items()}
    else:
        classes = tuple(map(str, range(1 + max(y.max() for y in labels.values()))))

    def open_(part: Part) -> Split:
        stored: Part = part if "test" in parts else "train"
        x, y, place = _array(path, f"x_{stored}"), labels[stored], f"x_{stored} in '{path}'"
        x, dtype = _as_nhwc(x, place), _dtype(x, place)
        if len(x) != len(y):
            raise BitmillError(f"'{path}' has {len(x)} {stored} samples and {len(y)} labels.")
        rows = None if "test" in parts else hold_out(y)[part]
        return ArraySplit(str(path), x, y, framing, rows, dtype)

    usable = PARTS if "train" in parts else tuple(parts)
    return Dataset(
        str(path), classes, open_, usable, numbered=not named, held_out="test" not in parts
    )


def _array(path: Path, key: str) -> NDArray[Any]:
    """A large array is unpacked into a scratch file and mapped, so that it need not fit memory."""
    with _archive(path) as file:
        assert file.zip
        member = file.zip.getinfo(f"{key}.npy")
        if member.file_size <= MAP_ABOVE_BYTES:
            return file[key]
        cache = files.cache_folder("unpacked")
        with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as folder:
            return np.lib.format.open_memmap(file.zip.extract(member, folder), "r")


def _labels(y: NDArray[Any], place: str) -> NDArray[Any]:
    """A vector of class numbers or names, from that, a column or one-hot rows."""
    if not y.size:
        raise BitmillError(f"{place} is empty.")
    if y.ndim == 2 and 1 in y.shape and not (len(y) == 1 and _one_hot(y)):
        y = y.ravel()
    elif y.ndim == 2 and _one_hot(y):
        y = y.argmax(axis=1)
    if y.ndim != 1 or y.dtype.kind not in "biufUS":
        raise BitmillError(
            f"{place} is {y.dtype} of shape {y.shape}. Give one class a sample: as a vector, "
            "a column or one-hot rows."
        )
    if y.dtype.kind in "US":
        return np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    y = y.astype(np.float64)
    if (wrong := ~((y >= 0) & (y < MAX_CLASSES) & (y == np.floor(y)))).any():
        raise BitmillError(
            f"{place} holds {y[wrong][0]:g}. Labels are whole numbers from 0 to {MAX_CLASSES - 1}."
        )
    return y.astype(np.int64)


def _one_hot(y: NDArray[Any]) -> bool:
    return bool(y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


def _dtype(x: NDArray[Any], place: str) -> type:
    """Integers that fit a byte are pixels. Anything else is the network's own input."""
    if x.dtype == np.uint8:
        return np.uint8
    low, high = float(x.min()), float(x.max())
    if not -_LARGEST <= low <= high <= _LARGEST:
        raise BitmillError(f"{place} holds NaN, infinity or a value too large for float32.")
    return np.uint8 if x.dtype.kind in "iu" and low >= 0 and high <= 255 else np.float32


def _as_nhwc(x: NDArray[Any], place: str) -> NDArray[Any]:
    if not 2 <= x.ndim <= 4 or not x.size or x.dtype.kind not in "biuf":
        raise BitmillError(
            f"{place} is {x.dtype} of shape {x.shape}. Give numbers, as N×H×W or N×H×W×C."
        )
    if x.ndim == 2:
        side = math.isqrt(x.shape[1])
        x = x.reshape(len(x), side if side * side == x.shape[1] else 1, -1)
    if x.ndim == 3:
        return x[..., None]
    return np.moveaxis(x, 1, -1) if _channels_first(*x.shape[1:]) else x


def _channels_first(first: int, middle: int, last: int) -> bool:
    return last > 4 and (first <= 4 or first != middle == last)
