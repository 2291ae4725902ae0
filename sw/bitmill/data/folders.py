"""Folders with one sub-folder of images per class."""

import statistics
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from bitmill.data import images
from bitmill.data.images import Framing
from bitmill.data.splits import PARTS, Dataset, FileSplit, Part, Split, hold_out, sorted_names
from bitmill.errors import BitmillError

PHOTO_SIZE = (224, 224)
_PART_NAMES: dict[Part, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
_IMAGES_SAMPLED = 64

Files = dict[str, list[str]]
"""Image paths, by class name."""


def load(folder: Path, framing: Framing) -> Dataset:
    parts = _parts(folder)
    classes = sorted_names({name for files in parts.values() for name in files})
    paths = {part: [p for group in files.values() for p in group] for part, files in parts.items()}
    numbers = {name: number for number, name in enumerate(classes)}
    labels = {
        part: np.repeat([numbers[name] for name in files], [len(group) for group in files.values()])
        for part, files in parts.items()
    }
    shape = _shape(next(iter(paths.values())), framing)

    def open_(part: Part) -> Split:
        if "test" not in parts:
            chosen = hold_out(labels["train"], [_name(Path(p)) for p in paths["train"]])[part]
            kept = [paths["train"][index] for index in chosen]
            return FileSplit(kept, labels["train"][chosen], shape, framing.crop)
        return FileSplit(paths[part], labels[part], shape, framing.crop)

    return Dataset(
        str(folder),
        classes,
        open_,
        PARTS if "train" in parts else ("test",),
        numbered=False,
        held_out="test" not in parts,
        crop=framing.crop,
    )


def _name(path: Path) -> str:
    # macOS stores an accent apart from its letter.
    return unicodedata.normalize("NFC", images.readable(path.name))


def _sub_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if images.visible(path.name) and path.is_dir())


def _classes(folder: Path) -> Files:
    found = {_name(path): images.find(path) for path in _sub_folders(folder)}
    return {name: paths for name, paths in found.items() if paths}


def _parts(folder: Path) -> dict[Part, Files]:
    """A folder named 'train' that holds no classes is itself a class: of locomotives, say."""
    children = {path.name.lower(): path for path in _sub_folders(folder)}
    parts: dict[Part, Files] = {}
    for part, names in _PART_NAMES.items():
        candidates = (_classes(children[name]) for name in names if name in children)
        if files := next(filter(None, candidates), None):
            parts[part] = files
    if parts:
        return parts
    files = _classes(folder)
    if not files or (len(files) > 1 and {*map(str.lower, files)} <= _every_part_name()):
        raise BitmillError(
            f"'{folder}' has no sub-folders of images that name classes. Lay it out as "
            "CLASS/image.png, or as train/CLASS/image.png and test/CLASS/image.png."
        )
    return {"test" if folder.resolve().name.lower() in _PART_NAMES["test"] else "train": files}


def _every_part_name() -> set[str]:
    return {name for names in _PART_NAMES.values() for name in names}


def _shape(paths: Sequence[str], framing: Framing) -> tuple[int, int, int]:
    """What `framing` leaves open follows a sample of the images."""
    if framing.size and framing.channels:
        return *framing.size, framing.channels
    sizes, grey = [], True
    for path in paths[:: max(1, len(paths) // _IMAGES_SAMPLED)]:
        with images.opened(path) as image:
            sizes.append((image.height, image.width))
            grey &= Image.getmodebase(image.mode) == "L" or _colourless(image)
    size = statistics.mode(sizes)
    return framing.shape((*(size if max(size) <= max(PHOTO_SIZE) else PHOTO_SIZE), 3 - 2 * grey))


def _colourless(image: Image.Image) -> bool:
    pixels = images.frame(image, (image.height, image.width, 3))
    return bool((pixels == pixels[..., :1]).all())
