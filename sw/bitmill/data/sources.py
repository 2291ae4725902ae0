"""Deciding what a ``DATA`` argument names."""

import re
from pathlib import Path

from bitmill.arguments import checked
from bitmill.data import folders, named, npz
from bitmill.data.images import Framing
from bitmill.data.splits import Dataset
from bitmill.errors import BitmillError

NAMES = tuple(named.LOADERS)


@checked
def load(source: str | Path, *, size: tuple[int, int] | None = None, grey: bool = False) -> Dataset:
    """Open one of `NAMES`, an ``.npz``, or a folder with one sub-folder of images per class.

    Images are stretched to `size` (height, width), and `grey` gives them one channel.
    """
    return load_framed(source, Framing(size, 1 if grey else None))


def load_framed(source: str | Path, framing: Framing) -> Dataset:
    """`load`, with any framing. A folder that shares a data set's name is written ``./NAME``."""
    for name, loader in named.LOADERS.items():
        if isinstance(source, str) and re.sub("[-_]", "", source.lower()) == name.replace("-", ""):
            return loader(name, framing)
    path = Path(source)
    if path.is_dir():
        return folders.load(path, framing)
    if path.is_file() and path.suffix.lower() == ".npz":
        return npz.load(path, framing)
    raise BitmillError(
        f"'{source}' is not an .npz file, a folder of images or one of: {', '.join(NAMES)}."
    )
