"""Data sets that give one sample and its label at a time, as torch's do."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bitmill.data import array_sets, holdout, images, labels
from bitmill.data.images import Framing
from bitmill.data.splits import PARTS, Dataset, Indices, Labels, Part, Split
from bitmill.errors import BitmillError
from bitmill.support.torch_arrays import as_array

_PROBED = 16


@runtime_checkable
class Items(Protocol):
    """A map-style `torch.utils.data.Dataset` of ``(sample, label)`` pairs."""

    def __getitem__(self, index: int) -> Any: ...


@runtime_checkable
class Loader(Protocol):
    """A `torch.utils.data.DataLoader`. Training makes its own batches of what it draws."""

    dataset: Any
    batch_sampler: Any


class ItemSplit(Split):
    """Some `rows` of a torch data set, whose samples are in the layout that the network takes."""

    def __init__(
        self,
        items: Any,
        targets: NDArray[Any],
        rows: Labels,
        framing: Framing,
        pictures: bool | None = None,
    ) -> None:
        self._items, self._targets, self._rows, self._framing = items, targets, rows, framing
        first = _pair(items, 0)[0]
        self._decoded = isinstance(first, Image.Image)
        if self._decoded:
            channels = 1 if Image.getmodebase(first.mode) == "L" else 3
            shape = framing.shape((first.height, first.width, channels))
            super().__init__(targets[rows], shape, np.uint8)
        else:
            x = _numbers(first)
            self.pictures = array_sets.holds_pictures(x.shape) if pictures is None else pictures
            dtype = np.uint8 if self.pictures and x.dtype == np.uint8 else np.float32
            super().__init__(targets[rows], self._arranged(x).shape, dtype, self.pictures)
        probe = slice(_PROBED)
        self._random = not np.array_equal(self.read(probe), self.read(probe))

    @property
    def streams(self) -> bool:
        # Random transforms must be drawn anew in each epoch.
        return self._random or super().streams

    def digest(self) -> bytes:
        return self.labels.tobytes() if self._random else super().digest()

    def read(
        self, indices: Indices = slice(None), rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        rows = self._rows[indices].tolist()
        batch = np.empty((len(rows), *self.shape), self.dtype)
        for place, row in enumerate(rows):
            x = _pair(self._items, row)[0]
            if self._decoded:
                x = images.from_pillow(x, self.shape, self._framing.crop)
            elif (x := self._arranged(_numbers(x))).shape != self.shape:
                raise BitmillError(
                    f"samples 0 and {row} of the data set differ in shape. Resize them in its "
                    "transform."
                )
            if not np.isfinite(x).all():
                raise BitmillError(f"sample {row} of the data set holds NaN or infinity.")
            batch[place] = x
        return batch

    def arranged(self, pictures: bool) -> Split:
        return ItemSplit(self._items, self._targets, self._rows, self._framing, pictures)

    def _arranged(self, x: NDArray[Any]) -> NDArray[Any]:
        if not self.pictures:
            return x
        channels_first = x.ndim == 3 and x.dtype != np.uint8
        return np.moveaxis(x, 0, -1) if channels_first else array_sets.as_pictures(x[None])[0]


def _numbers(sample: Any) -> NDArray[Any]:
    x = np.atleast_1d(as_array(sample))
    if x.ndim > 3 or x.dtype.kind not in "biuf":
        raise BitmillError(
            f"the data set gives {x.dtype} samples of shape {x.shape}. Give numbers with 1 to 3 "
            "axes, or Pillow images."
        )
    return x


def load(given: Mapping[Part, Any], framing: Framing) -> Dataset:
    given = {part: _sampled(x) if isinstance(x, Loader) else x for part, x in given.items()}
    name = type(next(iter(given.values()))).__name__
    found = {part: _labels(items) for part, items in given.items()}
    names, *others = own_names = [_names(items) for items in given.values()]
    if all(own_names) and others not in ([], [names]):
        # Each ImageFolder numbers the classes that it has.
        found = {
            part: np.array(own)[found[part]] for part, own in zip(found, own_names, strict=True)
        }
    targets = labels.read(found, name, names, sparse_classes=False)

    def open_(part: Part) -> Split:
        source: Part = part if "test" in given else "train"
        y = targets.labels[source]
        rows = np.arange(len(y))
        if "test" not in given:
            # An ImageFolder knows its files, whose places move when others are added.
            files = getattr(given[source], "imgs", None)
            keys = [images.file_name(path) for path, _ in files] if files else range(len(y))
            rows = holdout.by_hash(y if targets.classes else rows * 0, keys)[part]
        return ItemSplit(given[source], y, rows, framing)

    parts = PARTS if "train" in given else tuple(given)
    return Dataset(name, targets.classes, open_, parts, targets.numbered, "test" not in given)


def _sampled(loader: Any) -> Any:
    """Return the items that a loader draws.

    Two loaders may share a data set, and split it by samplers.
    """
    from torch.utils.data import Subset, default_collate  # A loader shows that torch is there.

    if loader.collate_fn is not default_collate:
        raise BitmillError(
            "the DataLoader has a collate_fn of its own, and training makes its own batches. Move "
            "that work into the Dataset, and give that."
        )
    if not hasattr(loader.dataset, "__len__"):
        return loader.dataset
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if sampler is None:
        return Subset(loader.dataset, sorted({i for batch in loader.batch_sampler for i in batch}))
    if hasattr(sampler, "weights"):
        return Subset(loader.dataset, sampler.weights.nonzero().ravel().tolist())
    if hasattr(sampler, "data_source") or hasattr(sampler, "num_replicas"):
        return loader.dataset
    return Subset(loader.dataset, sorted(set(map(int, sampler))))


def _names(items: Any) -> list[str] | None:
    while not hasattr(items, "classes") and hasattr(items, "dataset"):
        items = items.dataset  # a Subset
    # A target transform may number the classes in another way.
    named = hasattr(items, "classes") and not getattr(items, "target_transform", None)
    return [str(name) for name in items.classes] if named else None


def _labels(items: Any) -> NDArray[Any]:
    """Return every label.

    A list of them spares decoding each image, if it agrees with the items.
    """
    if not hasattr(items, "__len__"):
        raise BitmillError(
            f"'{type(items).__name__}' has no length, so it cannot be shuffled. Give a map-style "
            "Dataset, or arrays."
        )
    count, listed = len(items), getattr(items, "targets", None)
    if listed is not None and len(listed) == count and not getattr(items, "target_transform", None):
        some = range(0, count, max(1, count // _PROBED))
        if all(np.array_equal(as_array(_pair(items, i)[1]), as_array(listed[i])) for i in some):
            return as_array(listed)
    return as_array([_pair(items, index)[1] for index in range(count)])


def _pair(items: Any, index: int) -> tuple[Any, Any]:
    item = items[index]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise BitmillError(
            f"item {index} of '{type(items).__name__}' is no pair. Make each (sample, label)."
        )
    return item[0], item[1]
