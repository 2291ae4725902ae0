"""The public data sets that bitmill knows by name."""

import contextlib
import functools
import http.client
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from bitmill.data import holdout
from bitmill.data.array_sets import ArraySplit
from bitmill.data.image_folders import PHOTO_SIZE
from bitmill.data.images import Framing
from bitmill.data.splits import Dataset, FileSplit, Part, Split
from bitmill.errors import BitmillError
from bitmill.support import files

_DIGITS = tuple("0123456789")
_SORTED_SETS = {(10, "airplane", "truck"), (100, "apple", "worm")}
"""CIFAR-10 and CIFAR-100 number their classes in sorted order: the count, the first, the last."""
_IMAGENET_CROP = 0.875
_UNREADABLE = (
    RuntimeError,
    OSError,
    EOFError,
    ValueError,
    AssertionError,
    http.client.HTTPException,
)


def root() -> Path:
    """Return where the data sets are kept."""
    return Path(os.environ.get("BITMILL_DATA") or files.cache_folder("data")).expanduser()


def is_sorted_set(classes: tuple[str, ...]) -> bool:
    """Return whether these sorted names are those of a named set that numbers them so."""
    return (len(classes), classes[0], classes[-1]) in _SORTED_SETS


def _digits(name: str, framing: Framing) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    y = digits.target.astype(np.int64)
    parts = holdout.by_rank(y, range(len(y)))
    return Dataset(name, _DIGITS, lambda part: ArraySplit(name, x, x, y, framing, parts[part]))


def _fetch(name: str, kind: str, part: Part) -> Any:
    from torchvision import datasets

    which = {"split": part} if kind == "SVHN" else {"train": part == "train"}
    open_ = functools.partial(getattr(datasets, kind), root(), **which)
    with contextlib.suppress(*_UNREADABLE):
        return open_()
    try:
        lock = filelock.FileLock(files.cache_folder("locks") / f"{name}.lock")
        with lock, contextlib.redirect_stdout(sys.stderr):
            # torchvision trusts whatever an interrupted unpacking of MNIST left behind.
            for archive in (root() / kind / "raw").glob("*.gz"):
                if not _is_unpacked(archive):
                    archive.with_suffix("").unlink(missing_ok=True)
            return open_(download=True)
    except _UNREADABLE as error:
        raise BitmillError(
            f"{name} is missing from '{root()}' or damaged, and its download failed "
            f"({' '.join(str(error).split())}). Set BITMILL_DATA to a folder where torchvision's "
            f"{kind} finds it, or give the data as an .npz."
        ) from error


def _is_unpacked(archive: Path) -> bool:
    """Return whether a gzip file is wholly unpacked. It ends with the size of its contents."""
    unpacked = archive.with_suffix("")
    size = int.from_bytes(archive.read_bytes()[-4:], "little")
    return unpacked.is_file() and unpacked.stat().st_size == size


def _small(kind: str, digits: bool, name: str, framing: Framing) -> Dataset:
    fetch = functools.cache(functools.partial(_fetch, name, kind))

    def open_(part: Part) -> Split:
        found = fetch(part)
        x = np.asarray(found.data)
        x, y = (np.moveaxis(x, 1, -1), found.labels) if kind == "SVHN" else (x, found.targets)
        x = x.reshape(*x.shape[:3], -1)
        return ArraySplit(name, x, x, np.asarray(y).astype(np.int64), framing)

    classes = _DIGITS if digits else tuple(fetch("test").classes)
    return Dataset(name, classes, open_, mirror=not digits)


def _imagenet(name: str, framing: Framing) -> Dataset:
    from torchvision import datasets

    folder = root() / "imagenet"
    crop = framing.crop or _IMAGENET_CROP

    @functools.cache
    def fetch(part: Part) -> Any:
        try:
            return datasets.ImageNet(folder, "val" if part == "test" else "train")
        except _UNREADABLE as error:
            raise BitmillError(
                "ImageNet cannot be downloaded without an account at image-net.org. Put "
                "ILSVRC2012_devkit_t12.tar.gz, ILSVRC2012_img_val.tar and, to train, "
                f"ILSVRC2012_img_train.tar in '{folder}', or give an unpacked copy's folder."
            ) from error

    def open_(part: Part) -> Split:
        paths, labels = zip(*fetch(part).samples, strict=True)
        return FileSplit(paths, np.array(labels), framing.shape((*PHOTO_SIZE, 3)), crop)

    classes = tuple(synonyms[0] for synonyms in fetch("test").classes)
    return Dataset(name, classes, open_, crop=crop, mirror=True)


LOADERS: dict[str, Callable[[str, Framing], Dataset]] = {
    "digits": _digits,
    "mnist": functools.partial(_small, "MNIST", True),
    "fashion-mnist": functools.partial(_small, "FashionMNIST", False),
    "cifar10": functools.partial(_small, "CIFAR10", False),
    "cifar100": functools.partial(_small, "CIFAR100", False),
    "svhn": functools.partial(_small, "SVHN", True),
    "imagenet": _imagenet,
}
