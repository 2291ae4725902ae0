"""Deciding what a ``DATA`` argument names or holds."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitmill.data import array_sets, image_folders, named, npz, torch_sets
from bitmill.data.images import Framing
from bitmill.data.splits import PARTS, RULES, Dataset, Rules
from bitmill.data.torch_sets import Items, Loader
from bitmill.errors import BitmillError
from bitmill.support.arguments import checked
from bitmill.support.torch_arrays import as_array

NAMES = tuple(named.LOADERS)

Source = str | Path | Items | Loader | tuple[Any, Any] | Mapping[str, Any]


@checked
def load(source: Source, *, size: tuple[int, int] | None = None, grey: bool = False) -> Dataset:
    """Open one of `NAMES`, an ``.npz``, a folder with a sub-folder of images per class, or objects.

    Those are a torch `Dataset`, arrays ``(x, y)``, a pair of either for training and testing, or
    a mapping with the keys of an ``.npz``. Images are stretched to `size` (height, width), and
    `grey` gives them one channel.
    """
    return load_framed(source, Framing(size, 1 if grey else None))


def load_framed(source: Source | Dataset, framing: Framing, rules: Rules = RULES) -> Dataset:
    """Do as `load`, with any framing and rules. Loaded data keeps its own framing."""
    if isinstance(source, Dataset):
        return source.under(rules)
    if not isinstance(source, str | os.PathLike):
        return _from_objects(source, framing)
    # A folder that shares a data set's name is written ./NAME.
    for name, loader in named.LOADERS.items():
        if isinstance(source, str) and re.sub("[-_]", "", source.lower()) == name.replace("-", ""):
            return loader(name, framing)
    path = Path(source)
    if path.is_dir():
        return image_folders.load(path, framing, rules)
    if path.is_file() and path.suffix.lower() == ".npz":
        return npz.load(path, framing, rules)
    raise BitmillError(
        f"'{source}' is not an .npz file, a folder of images or one of: {', '.join(NAMES)}."
    )


def _from_objects(source: Any, framing: Framing) -> Dataset:
    if isinstance(source, Mapping):
        return array_sets.load_mapping(
            {str(key): as_array(x) for key, x in source.items()}, framing
        )
    parts = [source]
    if _is_pair(source) and all(_is_arrays(part) or _is_items(part) for part in source):
        parts = list(source)
    if all(map(_is_items, parts)):
        return torch_sets.load(dict(zip(PARTS, parts, strict=False)), framing)
    if all(map(_is_arrays, parts)):
        keys = (f"{axis}_{part}" for part in PARTS for axis in "xy")
        given = (x for part in parts for x in part)
        return _from_objects(dict(zip(keys, given, strict=False)), framing)
    raise BitmillError(
        f"the data cannot be this {type(source).__name__}. Give a name, a path, a torch Dataset, "
        "arrays as (x, y), or a pair of the same kind for training and testing."
    )


def _is_pair(source: Any) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2


def _is_arrays(source: Any) -> bool:
    return _is_pair(source) and hasattr(source[0], "shape")


def _is_items(source: Any) -> bool:
    plain = isinstance(source, tuple | list | str | bytes) or hasattr(source, "shape")
    return not plain and isinstance(source, Items | Loader)
