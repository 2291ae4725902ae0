"""Batches for the network, from images kept on the device or streamed from disk."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitmill.data import Dataset, Split
from bitmill.model import Preprocessing
from bitmill.train.augment import augment
from bitmill.train.recipe import Recipe

Indices = NDArray[np.int64]
Batch = tuple[Tensor, Tensor]

_READ_AHEAD = 3


def default_preprocessing(data: Dataset) -> Preprocessing | None:
    """Return a scaling of pixels that 8-bit integers hold exactly. Floats are taken as they are."""
    if data.train.dtype != np.uint8:
        return None
    # Strokes on black keep their background at 0, which is also what padding means.
    dark = data.train.read(sample(data.train, 64)).mean() < 80
    return Preprocessing(pixel_scale=1 / 64, mean=(0.0 if dark else 2.0,), crop=data.crop)


def sample(split: Split, count: int, seed: int = 0) -> Indices:
    """Return up to `count` different samples, in random order."""
    return np.random.default_rng(seed).permutation(len(split))[:count]


def in_batches(indices: Indices, size: int) -> list[Indices]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class Feed:
    """Serves one split as the network takes it: in float32, and pictures normalized and NCHW."""

    def __init__(
        self, split: Split, preprocessing: Preprocessing | None, device: torch.device
    ) -> None:
        self.split, self.device = split, device
        self._labels = torch.tensor(split.labels, device=device)
        self._images = None if split.streams else torch.tensor(split.read(), device=device)
        self._table = None
        if preprocessing and split.dtype == np.uint8:
            # A table of the model's own results, so that training sees what inference will.
            pixels = np.arange(256, dtype=np.uint8)[:, None].repeat(split.shape[2], axis=1)
            self._table = torch.tensor(preprocessing(pixels), device=device)

    def batches(self, batches: Iterable[Indices], crop_seed: int | None = None) -> Iterator[Batch]:
        """Yield images and labels.

        With `crop_seed`, a streamed photo gives a random part of itself.
        """
        if self._images is not None:
            for indices in batches:
                where = torch.tensor(indices, device=self.device)
                yield self._normalized(self._images.index_select(0, where)), self._labels[where]
            return
        rng = None if crop_seed is None else np.random.default_rng(crop_seed)
        waiting: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(1) as reader:
            for indices in batches:
                waiting.append(reader.submit(self._read, indices, rng))
                if len(waiting) > _READ_AHEAD:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()

    def images(self, indices: Indices) -> Tensor:
        return next(self.batches([indices]))[0]

    def augmented(self, images: Tensor, targets: Tensor, recipe: Recipe, scale: float) -> Batch:
        return augment(images, recipe, scale), targets

    def _read(self, indices: Indices, rng: np.random.Generator | None) -> Batch:
        images = torch.tensor(self.split.read(indices, rng), device=self.device)
        return self._normalized(images), self._labels[torch.tensor(indices, device=self.device)]

    def _normalized(self, images: Tensor) -> Tensor:
        if not self.split.pictures:
            return images
        if self._table is not None:
            pixels = images.reshape(-1, images.shape[3]).long()
            images = self._table.gather(0, pixels).view(images.shape)
        # In torch's usual layout, which any network takes. Channels-last weights change it.
        return images.permute(0, 3, 1, 2).float().clone(memory_format=torch.contiguous_format)
