"""``.npz`` files as Keras saves them: ``x_train``, ``y_train``, ``x_test`` and ``y_test``."""

import errno
import functools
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

from bitmill.data import array_sets
from bitmill.data.images import Framing
from bitmill.data.splits import Dataset, Rules
from bitmill.errors import BitmillError
from bitmill.support import files

MAP_ABOVE_BYTES = 256 << 20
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


def load(path: Path, framing: Framing, rules: Rules) -> Dataset:
    with _archive(path) as file:
        keys = list(file)
    # Files that hold pickled names beside their arrays still load.
    if "classes" in keys:
        try:
            _array(path, "classes")
        except BitmillError:
            keys.remove("classes")
    return array_sets.load(str(path), keys, functools.partial(_array, path), framing, rules)


def _array(path: Path, key: str) -> NDArray[Any]:
    """Read one array. A large one is unpacked and mapped, so that it need not fit memory."""
    with _archive(path) as file:
        assert file.zip
        member = file.zip.getinfo(f"{key}.npy")
        if member.file_size <= MAP_ABOVE_BYTES:
            return file[key]
        cache = files.cache_folder("unpacked")
        with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as folder:
            return np.lib.format.open_memmap(file.zip.extract(member, folder), "r")
