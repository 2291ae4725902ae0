"""Data sets in arrays with Keras's names: ``x_train``, ``y_train``, ``x_test``, ``y_test``."""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bitmill.data import holdout, images, labels
from bitmill.data.images import Framing
from bitmill.data.splits import PARTS, RULES, Dataset, Indices, Labels, Part, Rules, Split
from bitmill.errors import BitmillError

_LARGEST = float(np.finfo(np.float32).max)
_MOST_SIGNAL_CHANNELS = 16
_SIGNAL_ASPECT = 8


class ArraySplit(Split):
    """Some `rows` of an array, or all of it. `nhwc` is a view of it, if it holds pictures."""

    def __init__(
        self,
        name: str,
        x: NDArray[Any],
        nhwc: NDArray[Any] | None,
        targets: NDArray[Any],
        framing: Framing,
        rows: Labels | None = None,
    ) -> None:
        self._name, self._x, self._nhwc, self._targets = name, x, nhwc, targets
        self._framing, self._rows = framing, rows
        self._saved_type = _saved_type(x, name)
        super().__init__(
            targets if rows is None else targets[rows],
            x.shape[1:] if nhwc is None else framing.shape(nhwc.shape[1:]),
            np.dtype(np.float32 if nhwc is None else self._saved_type),
            pictures=nhwc is not None,
        )
        self.stored_shape = (x if nhwc is None else nhwc).shape[1:]

    def saved(self, indices: Indices) -> NDArray[Any]:
        return self._take(self._x, indices, self._saved_type)

    def arranged(self, pictures: bool) -> Split:
        nhwc = as_pictures(self._x) if pictures else None
        return ArraySplit(self._name, self._x, nhwc, self._targets, self._framing, self._rows)

    def read(
        self, indices: Indices = slice(None), rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        x = self._take(self._x if self._nhwc is None else self._nhwc, indices, self.dtype)
        if x.shape[1:] == self.shape:
            return x
        if self.dtype != np.uint8 or x.shape[1] == 1 or {x.shape[3], self.shape[2]} - {1, 3}:
            raise BitmillError(
                f"'{self._name}' holds {self._x.dtype} samples of shape {x.shape[1:]}, and "
                f"{self.shape} is needed. Only uint8 images with 1 or 3 channels can be resized "
                "or made grey."
            )
        batch = np.empty((len(x), *self.shape), np.uint8)
        for index, pixels in enumerate(x[..., 0] if x.shape[3] == 1 else x):
            batch[index] = images.frame(Image.fromarray(pixels), self.shape, self._framing.crop)
        return batch

    def _take(self, x: NDArray[Any], indices: Indices, dtype: Any) -> NDArray[Any]:
        rows = indices if self._rows is None else self._rows[indices]
        return np.require(x[rows], dtype, ["ENSUREARRAY", "WRITEABLE"])


def load(
    name: str,
    keys: Collection[str],
    fetch: Callable[[str], NDArray[Any]],
    framing: Framing,
    rules: Rules = RULES,
) -> Dataset:
    """Return the data set whose arrays `fetch` gives by their `keys`.

    Samples are fetched on first use.
    """
    parts = [part for part in PARTS if f"x_{part}" in keys or f"y_{part}" in keys]
    needed = [f"{axis}_{part}" for part in parts or PARTS for axis in "xy"]
    if missing := [key for key in needed if key not in keys]:
        raise BitmillError(
            f"'{name}' lacks {', '.join(missing)}. It holds: {', '.join(keys) or 'nothing'}."
        )
    names = _names(fetch("classes"), name) if "classes" in keys and not rules.first_layout else None
    targets = labels.read(
        {part: fetch(f"y_{part}") for part in parts}, name, names, rules.first_layout
    )

    @functools.cache
    def samples(part: Part) -> tuple[NDArray[Any], NDArray[Any]]:
        x, y = fetch(f"x_{part}"), targets.labels[part]
        x = x[:, None] if x.ndim == 1 else x
        if not 2 <= x.ndim <= 4 or not x.size or x.dtype.kind not in "biuf":
            raise BitmillError(
                f"x_{part} in '{name}' is {x.dtype} of shape {x.shape}. Give numbers, as N×F, "
                "N×C×L, N×H×W or N×H×W×C."
            )
        if len(x) != len(y):
            raise BitmillError(f"'{name}' has {len(x)} {part} samples and {len(y)} labels.")
        return x, y

    @functools.cache
    def held_out() -> dict[Part, Labels]:
        x, y = samples("train")
        groups = y if targets.classes else np.zeros(len(y), np.int64)
        if rules.ranked:
            return holdout.by_rank(groups, range(len(x)))
        return holdout.by_hash(groups, _contents(x))

    def open_(part: Part) -> Split:
        x, y = samples(part if "test" in parts else "train")
        pictures = rules.first_layout or framing != Framing() or holds_pictures(x.shape[1:])
        nhwc = as_pictures(x, rules) if pictures else None
        return ArraySplit(name, x, nhwc, y, framing, None if "test" in parts else held_out()[part])

    return Dataset(
        name,
        targets.classes,
        open_,
        PARTS if "train" in parts else tuple(parts),
        numbered=targets.numbered,
        held_out="test" not in parts,
        reread=functools.partial(load, name, keys, fetch, framing),
    )


def load_mapping(arrays: Mapping[str, NDArray[Any]], framing: Framing) -> Dataset:
    """Open arrays that are in memory. Version 1 took none, so its rules never apply."""
    return replace(load("the data", list(arrays), arrays.__getitem__, framing), reread=None)


def holds_pictures(shape: tuple[int, ...]) -> bool:
    """Return whether samples of this shape are pictures, and not vectors or a few long signals."""
    short, long = min(shape), max(shape)
    signal = short == 1 or (short <= _MOST_SIGNAL_CHANNELS and long >= _SIGNAL_ASPECT * short)
    return len(shape) == 3 or (len(shape) == 2 and not signal)


def as_pictures(x: NDArray[Any], rules: Rules = RULES) -> NDArray[Any]:
    """Return an NHWC view. A vector is a grey square if its length allows, or else one row."""
    if x.ndim == 2:
        side = math.isqrt(x.shape[1])
        x = x.reshape(len(x), side if side * side == x.shape[1] else 1, -1)
    if x.ndim == 3:
        return x[..., None]
    first, middle, last = x.shape[1:]
    # An engine reads a cube in the same way: pixels have their channels last, and floats first.
    cube = first == middle == last and not rules.first_layout and _saved_type(x, "") is not np.uint8
    channels_first = cube or (last > 4 and (first <= 4 or first != middle == last))
    return np.moveaxis(x, 1, -1) if channels_first else x


def _saved_type(x: NDArray[Any], name: str) -> type:
    """Choose the type to keep samples in. Only integers that fit a byte may be pixels."""
    if x.dtype == np.uint8:
        return np.uint8
    low, high = float(x.min()), float(x.max())
    if name and not -_LARGEST <= low <= high <= _LARGEST:
        raise BitmillError(f"'{name}' holds NaN, infinity or a value too large for float32.")
    return np.uint8 if x.dtype.kind in "iu" and low >= 0 and high <= 255 else np.float32


def _contents(x: NDArray[Any]) -> Iterator[tuple[str, int]]:
    """Yield a key for each row that does not depend on its place. Equal rows are numbered."""
    seen: Counter[str] = Counter()
    for row in x:
        digest = hashlib.sha256(row.astype("<f4").tobytes()).hexdigest()
        seen[digest] += 1
        yield digest, seen[digest]


def _names(given: NDArray[Any], name: str) -> list[str] | None:
    if given.dtype.kind not in "US":
        return None
    names = (np.char.decode(given, errors="replace") if given.dtype.kind == "S" else given).tolist()
    if given.ndim != 1 or len(set(names)) != len(names):
        raise BitmillError(f"classes in '{name}' must be a vector that has each name once.")
    return names
