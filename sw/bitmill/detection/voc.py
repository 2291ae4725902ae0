"""Folders in PASCAL VOC's layout, as data sets."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.data import Dataset, Framing, Split, holdout, images
from bitmill.data.splits import PARTS, RULES, FileSplit, Indices, Part, Rules, sorted_names
from bitmill.detection import annotation
from bitmill.detection.annotation import Annotation
from bitmill.detection.boxes import Objects, Size
from bitmill.errors import BitmillError

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
"""The classes of the PASCAL VOC challenge."""


@dataclass(frozen=True)
class Photo:
    path: str
    size: Size
    objects: Objects
    """The annotated boxes, in the photo's own pixels."""


class PhotoSplit(FileSplit):
    """Photos, stretched to one shape.

    Its labels are ``[photo, object, (class, left, top, right, bottom)]``, in stretched pixels.
    Rows of class -1 are padding. Difficult objects are left out of them.
    """

    def __init__(self, photos: Sequence[Photo], shape: tuple[int, int, int]) -> None:
        most = max((len(photo.objects.labels) for photo in photos), default=0)
        table: Any = np.full((len(photos), most, 5), -1, np.float32)
        for rows, photo in zip(table, photos, strict=True):
            objects = photo.objects.stretched(photo.size, shape[:2])
            plain = np.column_stack([objects.labels, objects.corners])[~objects.difficult]
            rows[: len(plain)] = plain
        super().__init__([photo.path for photo in photos], table, shape, None)
        self.photos = photos

    def read(
        self, indices: Indices = slice(None), rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        return super().read(indices)  # A random part would leave the boxes behind.


def load(source: str | Path, size: Size, grey: bool = False, rules: Rules = RULES) -> Dataset:
    """Open a folder that holds Annotations and JPEGImages, or several such, as VOCdevkit does.

    Its splits are `PhotoSplit`s, whose images are stretched to `size` (height, width).
    """
    folder, framing = Path(source), Framing(size, 1 if grey else 3)
    inner = sorted(p for p in folder.glob("*") if images.visible(p.name))
    homes = [_Home(path) for path in ([folder] if _child(folder, "annotations") else inner)]
    homes = [home for home in homes if home.files]
    if not homes:
        raise BitmillError(
            f"'{source}' is not a folder in VOC layout. A detector's data is JPEGImages/NAME.jpg "
            "with Annotations/NAME.xml."
        )
    members, held_out = _divide(homes, rules)
    notes = {path: annotation.read(path) for part in PARTS for _, path in members[part]}
    classes = _classes(str(source), notes.values())
    numbers = {name: number for number, name in enumerate(classes)}

    def open_(part: Part) -> Split:
        photos = [home.photo(notes[path], numbers) for home, path in members[part]]
        return PhotoSplit(photos, framing.shape(()))

    # Other classes, such as road signs, may not survive a mirror.
    mirror = set(classes) <= set(CLASSES)
    parts = tuple(part for part in PARTS if members[part] or part == "test")
    reread = functools.partial(load, source, size, grey)
    return Dataset(str(source), classes, open_, parts, False, held_out, None, mirror, reread)


class _Home:
    """One folder of Annotations, JPEGImages and ImageSets."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        found = _child(folder, "annotations")
        self.files = {
            _key(path.stem): path
            for path in sorted(found.iterdir() if found else ())
            if images.visible(path.name) and path.suffix.lower() == ".xml"
        }

    def listed(self, *names: str) -> list[Path] | None:
        """Return the annotations in the first of these lists that exists and is annotated."""
        lists = _child(self.folder, "imagesets", "main")
        for path in filter(None, (lists and _child(lists, f"{name}.txt") for name in names)):
            try:
                lines = map(_key, map(str.strip, path.read_text("utf-8-sig").splitlines()))
            except UnicodeDecodeError:
                raise BitmillError(f"'{path}' is not UTF-8 text. Save it again as that.") from None
            keys = {key if key in self.files else Path(key).stem: key for key in lines if key}
            missing = [line for key, line in keys.items() if key not in self.files]
            # VOC2012 lists its test images, but keeps their annotations secret.
            if not keys or (len(missing) == len(keys) and path.stem.lower() == "test"):
                continue
            if missing:
                raise BitmillError(
                    f"'{path}' lists '{missing[0]}', which has no annotation. Add one, or remove "
                    "the line."
                )
            return [self.files[key] for key in keys]
        return None

    @functools.cached_property
    def _images(self) -> dict[str, list[str]]:
        """Return the images by their file names, with and without the extension."""
        folder = _child(self.folder, "jpegimages") or _child(self.folder, "images")
        found: dict[str, list[str]] = {}
        for path in images.find(folder) if folder else ():
            for name in Path(path).name, Path(path).stem:
                found.setdefault(_key(name), []).append(path)
        return found

    def photo(self, note: Annotation, numbers: dict[str, int]) -> Photo:
        # Renamed files keep their old <filename>, so the annotation's own name comes first.
        namesakes, named = (self._images.get(_key(x), []) for x in (note.path.stem, note.filename))
        paths = [path for path in namesakes if path in named] or namesakes or named
        if len(paths) != 1:
            raise BitmillError(
                f"'{note.path}' needs one image of its own name in '{self.folder / 'JPEGImages'}', "
                f"and has {len(paths)}. Put that right, or remove the annotation."
            )
        size = images.size(paths[0])
        note.check(paths[0], size)
        objects = Objects(
            np.array([item.corners for item in note.objects], float).reshape(-1, 4),
            np.array([numbers[item.name] for item in note.objects], np.int64),
            np.array([item.difficult for item in note.objects], bool),
        )
        return Photo(paths[0], size, objects)


def _divide(
    homes: Sequence[_Home], rules: Rules
) -> tuple[dict[Part, list[tuple[_Home, Path]]], bool]:
    """Return each part's annotations, and whether the test part had to be held out."""
    tests = [home.listed("test") for home in homes]
    if not any(tests):
        tests = [home.listed("val") for home in homes]
    test = [(home, path) for home, paths in zip(homes, tests, strict=True) for path in paths or ()]
    tested = {path for _, path in test}
    train = [
        (home, path)
        for home in homes
        for path in home.listed("trainval", "train") or home.files.values()
        if path not in tested
    ]
    if test:
        return {"train": train, "test": test}, False
    rule = holdout.by_rank if rules.ranked else holdout.by_hash
    chosen = rule(np.zeros(len(train), np.int64), [_key(path.stem) for _, path in train])
    return {part: [train[index] for index in chosen[part]] for part in PARTS}, True


def _classes(source: str, notes: Iterable[Annotation]) -> tuple[str, ...]:
    seen: dict[str, tuple[str, Path]] = {}
    for note in notes:
        for item in note.objects:
            name, path = seen.setdefault(item.name.casefold(), (item.name, note.path))
            if name != item.name:
                raise BitmillError(
                    f"'{path}' has the class '{name}', and '{note.path}' has '{item.name}'. "
                    "Spell it one way."
                )
    if not seen:
        raise BitmillError(f"no annotation in '{source}' has an <object>. Draw some boxes.")
    return sorted_names({name for name, _ in seen.values()})


def _child(folder: Path, *names: str) -> Path | None:
    """Return a path below `folder`, whatever its case."""
    found = next((p for p in sorted(folder.glob("*")) if p.name.lower() == names[0]), None)
    return _child(found, *names[1:]) if found and names[1:] else found


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", images.readable(name))
