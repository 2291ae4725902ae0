"""What every source of data gives: two splits of labelled NHWC images, and class names."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bitmill.data import images
from bitmill.data.images import Framing
from bitmill.errors import BitmillError

Labels = NDArray[np.int64]
Indices = slice | NDArray[np.integer]
Part = Literal["train", "test"]

PARTS: tuple[Part, ...] = ("train", "test")
HELD_OUT_SHARE = 0.2
STREAM_ABOVE_BYTES = 2 << 30


class Split(ABC):
    """Labelled images: uint8 pixels, or float32 if they were given as floats."""

    def __init__(self, labels: Labels, shape: tuple[int, int, int], dtype: np.dtype[Any]) -> None:
        self.labels = labels
        self.shape = shape
        """Height, width, channels."""
        self.dtype = dtype
        self.stored_shape: tuple[int, ...] | None = None
        """The images' own shape, if they come from one array."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def streams(self) -> bool:
        """Whether it is too large to `read` whole."""
        return len(self) * int(np.prod(self.shape)) * self.dtype.itemsize > STREAM_ABOVE_BYTES

    @abstractmethod
    def read(
        self, indices: Indices = slice(None), rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        """Some images, as NHWC. With `rng`, an image file gives a random part of itself."""

    def batches(self, size: int) -> Iterator[tuple[NDArray[Any], Labels]]:
        """Images and labels, in order."""
        for start in range(0, len(self), size):
            indices = slice(start, start + size)
            yield self.read(indices), self.labels[indices]


class ArraySplit(Split):
    """Some `rows` of an NHWC array, or all of it, converted to `dtype` as they are read."""

    def __init__(
        self,
        name: str,
        x: NDArray[Any],
        labels: Labels,
        framing: Framing,
        rows: Labels | None = None,
        dtype: type = np.uint8,
    ) -> None:
        kept = labels if rows is None else labels[rows]
        super().__init__(kept, framing.shape(x.shape[1:]), np.dtype(dtype))
        self._rows = rows
        self._x, self._crop, self.stored_shape = x, framing.crop, x.shape[1:]
        pictures = dtype is np.uint8 and x.shape[1] > 1 and {x.shape[3], self.shape[2]} <= {1, 3}
        if self.shape != x.shape[1:] and not pictures:
            raise BitmillError(
                f"'{name}' holds {x.dtype} samples of shape {x.shape[1:]}, and {self.shape} is "
                "needed. Only uint8 images with 1 or 3 channels can be resized or made grey."
            )

    def read(
        self, indices: Indices = slice(None), rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        rows = indices if self._rows is None else self._rows[indices]
        x = np.require(self._x[rows], self.dtype, ["ENSUREARRAY", "WRITEABLE"])
        if x.shape[1:] == self.shape:
            return x
        batch = np.empty((len(x), *self.shape), np.uint8)
        for index, pixels in enumerate(x[..., 0] if x.shape[3] == 1 else x):
            batch[index] = images.frame(Image.fromarray(pixels), self.shape, self._crop)
        return batch


class FileSplit(Split):
    def __init__(
        self, paths: Sequence[str], labels: Labels, shape: tuple[int, int, int], crop: float | None
    ) -> None:
        super().__init__(labels, shape, np.dtype(np.uint8))
        self.paths = np.array(paths, object)
        self._crop = crop

    def read(
        self, indices: Indices = slice(None), rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        return images.read(list(self.paths[indices]), self.shape, self._crop, rng)


@dataclass
class Dataset:
    """Labelled images. Each split is opened when it is first used."""

    name: str
    classes: tuple[str, ...]
    open: Callable[[Part], Split]
    parts: tuple[Part, ...] = PARTS
    """Those that can be opened."""
    numbered: bool = True
    """Whether the source gives the classes' numbers. Otherwise they follow the sorted names."""
    held_out: bool = False
    """Whether the source has no test split, so that `test` is a fixed share of each class."""
    crop: float | None = None
    """How photos were cut; it belongs in the model's `Preprocessing`."""
    mirror: bool = False
    """Whether a mirrored image is known to keep its class."""

    @cached_property
    def train(self) -> Split:
        return self._filled("train")

    @cached_property
    def test(self) -> Split:
        return self._filled("test")

    def splits(self, part: Part | None) -> list[Split]:
        """One split, or with None all that there are."""
        return [getattr(self, part)] if part else [self.open(each) for each in self.parts]

    def _filled(self, part: Part) -> Split:
        if part not in self.parts:
            raise BitmillError(f"'{self.name}' holds test samples only. Give training data too.")
        split = self.open(part)
        if not len(split):
            reason = " Every class has one sample, so none can be held out." * self.held_out
            raise BitmillError(f"'{self.name}' has no {part} samples.{reason}")
        return split


def hold_out(labels: Labels, keys: Sequence[object] | None = None) -> dict[Part, Labels]:
    """The indices of each part, where a fifth of each class is for testing.

    Samples are ranked by a hash of their key or index, so the choice is the same on every machine,
    and few samples change sides when more are added.
    """
    classes = defaultdict(list)
    for index, (label, key) in enumerate(zip(labels, keys or range(len(labels)), strict=True)):
        classes[label].append((hashlib.sha256(ascii(key).encode()).digest(), index))
    test = np.zeros(len(labels), bool)
    for members in classes.values():
        count = min(len(members) - 1, max(1, round(len(members) * HELD_OUT_SHARE)))
        test[[index for _, index in sorted(members)[:count]]] = True
    return {"train": np.flatnonzero(~test), "test": np.flatnonzero(test)}


def sorted_names(names: set[str]) -> tuple[str, ...]:
    """Class names in torchvision's order, but by value if all are numerals."""
    numerals = all(name.isdecimal() for name in names)
    return tuple(sorted(sorted(names), key=int) if numerals else sorted(names))
