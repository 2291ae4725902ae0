"""Reading ``INPUT`` arguments: image files, folders of them, and ``.npy`` batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import batches
from bitmill.batches import Batch, Layout
from bitmill.data import Framing, images, npz
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.support.arguments import checked

Paths = str | Path | Iterable[str | Path]

_MOST_SAMPLES = 256
_MOST_ELEMENTS = 1 << 22


def batch_size(model: Model) -> int:
    """Return how many samples to read and run at once."""
    return max(1, min(_MOST_SAMPLES, _MOST_ELEMENTS // model.input.type.size))


def framing(model: Model) -> Framing:
    """Return how images are brought to the model's input. Empty if that input is not a picture."""
    layout = Layout.of(model.input)
    if not layout.picture:
        return Framing()
    return Framing(layout.shape[:2], layout.shape[2], batches.crop_of(model))


class Inputs:
    """The samples that some paths hold, in order. Iterating reads them a batch at a time."""

    def __init__(self, model: Model, paths: Paths) -> None:
        self.model = model
        self.names: list[str] = []
        """One for each sample: a file's path, with an index if the file holds several."""
        self.files: list[str | None] = []
        """One for each sample: its image file, or None if it is from an array."""
        self._sources: list[tuple[str, bool]] = []
        """Each file, and whether it is an image."""
        for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
            if not path.exists():
                raise BitmillError(f"there is no input '{path}'.")
            if path.suffix.lower() == ".npy":
                self._add_array(path)
            else:
                self._add_images(path)
        if not self.names:
            raise BitmillError("no input was given. Give image files, a folder or an .npy.")

    def _add_array(self, path: Path) -> None:
        name, count = images.readable(str(path)), len(self._mapped(path))
        self.names += [f"{name}[{index}]" for index in range(count)] if count > 1 else [name]
        self.files += [None] * count
        self._sources.append((str(path), False))

    def _mapped(self, path: Path) -> NDArray[Any]:
        """Map an array's file. That holds it open, and only so many may be: keep none for long."""
        with npz.reading(path):
            stored = np.lib.format.open_memmap(path, "r")
        with naming(path):
            return batches.as_images(self.model, stored)

    def _add_images(self, path: Path) -> None:
        if path.suffix.lower() == ".npz":
            raise BitmillError(
                f"'{path}' is a data set. Give it to `bitmill eval --data`, or save one of its "
                "arrays as an .npy."
            )
        found = images.find(path) if path.is_dir() else [str(path)]
        if not found:
            raise BitmillError(f"the folder '{path}' holds no images. Give any .npy by its name.")
        batches.picture_shape(self.model, f"'{found[0]}'")
        batches.pixel_values(self.model)  # refuses a model without preprocessing before any work
        self.names += map(images.readable, found)
        self.files += found
        self._sources += [(name, True) for name in found]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Batch]:
        size = batch_size(self.model)
        for are_images, group in itertools.groupby(self._sources, lambda pair: pair[1]):
            if are_images:
                yield from self._decode([name for name, _ in group], size)
                continue
            for name, _ in group:
                x = self._mapped(Path(name))
                for start in range(0, len(x), size):
                    with naming(name):
                        batch = batches.from_images(self.model, x[start : start + size])
                    yield batch

    def _decode(self, paths: Sequence[str], size: int) -> Iterator[Batch]:
        shape, crop = Layout.of(self.model.input).shape, batches.crop_of(self.model)
        for start in range(0, len(paths), size):
            pixels = images.read(paths[start : start + size], shape, crop)
            yield batches.from_images(self.model, pixels)


@contextmanager
def naming(file: str | Path) -> Iterator[None]:
    """Say which file's samples were refused."""
    try:
        yield
    except BitmillError as error:
        raise BitmillError(f"'{file}': {error}") from None


@checked
def read(model: Model, paths: Paths, limit: int | None = None) -> Batch:
    """Return the samples in `paths`, or the first `limit`, as the source network takes them."""
    if limit is not None and limit < 1:
        raise BitmillError(f"cannot read {limit} samples. Ask for at least 1.")
    parts, count = [], 0
    for batch in Inputs(model, paths):
        parts.append(batch)
        count += len(batch)
        if limit is not None and count >= limit:
            break
    return np.concatenate(parts)[:limit]
