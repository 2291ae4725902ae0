"""Folders with one sub-folder of images per class."""

import functools
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from bitmill.data import holdout, images
from bitmill.data.images import Framing
from bitmill.data.splits import PARTS, RULES, Dataset, FileSplit, Part, Rules, Split, sorted_names
from bitmill.errors import BitmillError

PHOTO_SIZE = (224, 224)
_PART_NAMES: dict[Part, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
_IMAGES_SAMPLED = 64

Files = dict[str, list[str]]
"""Image paths, by class name."""


def load(folder: Path, framing: Framing, rules: Rules = RULES) -> Dataset:
    parts = _parts(folder, rules)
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
            rule = holdout.by_rank if rules.ranked else holdout.by_hash
            chosen = rule(labels["train"], map(images.file_name, paths["train"]))[part]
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
        reread=functools.partial(load, folder, framing),
    )


def _sub_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if images.visible(path.name) and path.is_dir())


def _classes(folder: Path) -> Files:
    found = {images.file_name(path): images.find(path) for path in _sub_folders(folder)}
    return {name: paths for name, paths in found.items() if paths}


def is_training_part(folder: Path) -> bool:
    """Return whether a folder is the training split of its parent, which has a test split too."""
    folder = folder.resolve()
    return folder.name.lower() in _PART_NAMES["train"] and "test" in _named_parts(folder.parent)


def _named_parts(folder: Path) -> dict[Part, Files]:
    children = {path.name.lower(): path for path in _sub_folders(folder)}
    parts: dict[Part, Files] = {}
    for part, names in _PART_NAMES.items():
        candidates = (_classes(children[name]) for name in names if name in children)
        if files := next(filter(None, candidates), None):
            parts[part] = files
    return parts


def _are_splits(folder: Path, parts: dict[Part, Files]) -> bool:
    """Return whether folders named like splits are that, and not classes: 'train' may be one."""
    if len(parts) == 2 and parts["train"].keys() & parts["test"].keys():
        return True
    children = _sub_folders(folder)
    named = [path for path in children if path.name.lower() in _every_part_name()]
    other = next((path for path in children if path not in named and images.find(path)), None)
    if other is None:
        return True
    nested = [path for path in named if _classes(path)]
    if all(any(Path(image).parent == path for image in images.find(path)) for path in nested):
        return False
    raise BitmillError(
        f"'{nested[0]}' could be a split, or a class like '{other}'. If it is a class, move all "
        f"the classes into a new folder '{folder / 'train'}'. If it is a split, move "
        f"'{other.name}' out, or name it train or test."
    )


def _parts(folder: Path, rules: Rules) -> dict[Part, Files]:
    parts = _named_parts(folder)
    if parts and (rules.first_layout or _are_splits(folder, parts)):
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
    """Return the samples' shape. What `framing` leaves open follows some of the images."""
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
