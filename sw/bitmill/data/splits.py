"""What every source of data gives: two splits of labelled samples, and class names."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bitmill.data import images
from bitmill.errors import BitmillError

Labels = NDArray[np.int64]
Indices = slice | NDArray[np.integer]
Part = Literal["train", "test"]

PARTS: tuple[Part, ...] = ("train", "test")
STREAM_ABOVE_BYTES = 2 << 30
_VALUES_AT_ONCE = 1 << 22
_FILES_HASHED = 4096


@dataclass(frozen=True)
class Rules:
    """The ways in which data is read as version 1 read it, for a run or a model from then."""

    ranked: bool = False
    """Hold samples out by `holdout.by_rank`."""
    first_layout: bool = False
    """Take every array for pictures, whole floats for classes, and 'train' for a split."""


RULES = Rules()


class Split(ABC):
    """Labelled samples. Pictures are uint8 pixels or float32, and other samples are float32."""

    def __init__(
        self, labels: NDArray[Any], shape: tuple[int, ...], dtype: Any, pictures: bool = True
    ) -> None:
        self.labels = labels
        """Class numbers or, for a regression, a row of floats for each sample."""
        self.shape = shape
        """A picture's height, width and channels. Any other sample keeps its own shape."""
        self.dtype, self.pictures = np.dtype(dtype), pictures
        self.stored_shape: tuple[int, ...] | None = None
        """The samples' shape before they were resized, if they come from one array."""

    @property
    def source_shape(self) -> tuple[int, ...]:
        """The shape in which a network takes a sample."""
        return (self.shape[2], *self.shape[:2]) if self.pictures else self.shape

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
        """Return some samples, with pictures as NHWC.

        With `rng`, an image file gives a random part.
        """

    def batches(self, size: int) -> Iterator[tuple[NDArray[Any], Labels]]:
        """Yield samples and labels, in order."""
        for start in range(0, len(self), size):
            indices = slice(start, start + size)
            yield self.read(indices), self.labels[indices]

    def saved(self, indices: Indices) -> NDArray[Any]:
        """Return some samples in their owner's layout, as an engine would take them."""
        x = self.read(indices)
        return np.moveaxis(x, -1, 1) if self.pictures and x.dtype != np.uint8 else x

    def arranged(self, pictures: bool) -> "Split":
        """Return the samples as pictures or in their own shape, if the source leaves that open."""
        return self

    def digest(self) -> bytes:
        """Return a hash that changes with any sample or label."""
        state = hashlib.sha256(self.labels.tobytes())
        size = max(1, _VALUES_AT_ONCE // math.prod(self.shape))
        for start in range(0, len(self), size):
            state.update(self.saved(slice(start, start + size)).tobytes())
        return state.digest()


class FileSplit(Split):
    def __init__(
        self, paths: Sequence[str], labels: Labels, shape: tuple[int, ...], crop: float | None
    ) -> None:
        super().__init__(labels, shape, np.dtype(np.uint8))
        self.paths = np.array(paths, object)
        self._crop = crop

    def read(
        self, indices: Indices = slice(None), rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        return images.read(list(self.paths[indices]), self.shape, self._crop, rng)

    def digest(self) -> bytes:
        """Return a hash of the data.

        For a set that streams, it covers every file's size and some files' contents.
        """
        state = hashlib.sha256(self.labels.tobytes())
        step = 1 + self.streams * (len(self) // _FILES_HASHED)
        for index, path in enumerate(map(Path, self.paths)):
            state.update(path.stat().st_size.to_bytes(8) if index % step else path.read_bytes())
        return state.digest()


class ChannelsFirstSplit(Split):
    """Vectors as signals of one channel, or signals with their two axes swapped."""

    def __init__(self, split: Split) -> None:
        self._split = split
        super().__init__(split.labels, (*split.shape, 1)[1::-1], split.dtype, pictures=False)

    @property
    def streams(self) -> bool:
        return self._split.streams

    def read(
        self, indices: Indices = slice(None), rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        return np.ascontiguousarray(np.atleast_3d(self._split.read(indices, rng)).swapaxes(1, 2))

    def digest(self) -> bytes:
        return self._split.digest()


@dataclass
class Dataset:
    """Labelled samples. Each split is opened when it is first used."""

    name: str
    classes: tuple[str, ...]
    """The classes' names. A regression has none."""
    open: Callable[[Part], Split]
    parts: tuple[Part, ...] = PARTS
    """The splits that can be opened."""
    numbered: bool = True
    """Whether the source gives the classes' numbers. Otherwise they follow the sorted names."""
    held_out: bool = False
    """Whether the source has no test split, so that `test` is about a fifth of each class."""
    crop: float | None = None
    """How photos were cut; it belongs in the model's `Preprocessing`."""
    mirror: bool = False
    """Whether a mirrored image is known to keep its class."""
    reread: Callable[[Rules], "Dataset"] | None = field(default=None, repr=False)
    """A function that reads the source by other rules, if they can make a difference."""

    @cached_property
    def train(self) -> Split:
        return self._filled("train")

    @cached_property
    def test(self) -> Split:
        return self._filled("test")

    def splits(self, part: Part | None) -> list[Split]:
        """Return one split, or with None all that there are."""
        return [getattr(self, part)] if part else [self.open(each) for each in self.parts]

    def under(self, rules: Rules) -> "Dataset":
        """Return the data as those rules split and arrange it."""
        if rules == RULES or not self.reread:
            return self
        return replace(self.reread(rules), mirror=self.mirror)

    def arranged(self, pictures: bool) -> "Dataset":
        """Return the data with `Split.arranged` splits."""
        return replace(self, open=lambda part: getattr(self, part).arranged(pictures))

    def layouts(self) -> Iterator["Dataset"]:
        """Yield the data in each layout that its shape allows, the usual one first."""
        yield self
        yield self.arranged(not self.train.pictures)
        if not self.train.pictures and len(self.train.shape) < 3:
            yield replace(self, open=lambda part: ChannelsFirstSplit(getattr(self, part)))

    def _filled(self, part: Part) -> Split:
        if part not in self.parts:
            raise BitmillError(f"'{self.name}' holds test samples only. Give training data too.")
        split = self.open(part)
        if not len(split):
            reason = " Every class has one sample, so none can be held out." * self.held_out
            raise BitmillError(f"'{self.name}' has no {part} samples.{reason}")
        return split


def sorted_names(names: set[str]) -> tuple[str, ...]:
    """Return class names in torchvision's order, but by value if all are numerals."""
    numerals = all(name.isdecimal() for name in names)
    return tuple(sorted(sorted(names), key=int) if numerals else sorted(names))
