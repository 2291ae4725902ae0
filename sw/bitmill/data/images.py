"""Finding image files, and turning any of them into uint8 pixels of one shape."""

import math
import os
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from bitmill.errors import BitmillError
from bitmill.model.encoding import MAX_ELEMENTS

Pixels = NDArray[np.uint8]
Box = tuple[float, float, float, float]

SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pbm", ".pgm",
    ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
)  # fmt: skip
# Pillow reads more, but hands some of them, such as EPS, to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_UNREADABLE = (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError)
_SMALLEST_SHARE = 0.08
_WIDEST_ASPECT = 4 / 3
_PIXELS_WORTH_THREADS = 96 * 96


@dataclass(frozen=True)
class Framing:
    """The shape that images are brought to. What is None stays as the data has it."""

    size: tuple[int, int] | None = None
    """Height and width."""
    channels: int | None = None
    crop: float | None = None
    """An image of another size is stretched or, given this, cut to this share of its centre."""

    def __post_init__(self) -> None:
        if self.size and not (min(self.size) >= 1 and math.prod(self.size) <= MAX_ELEMENTS):
            raise BitmillError(
                f"an image cannot be {self.size[0]}×{self.size[1]}: a model takes from 1 to 2^28 "
                "values. Check --size."
            )

    def shape(self, own: Sequence[int]) -> tuple[int, int, int]:
        """Return height, width and channels, for images whose own are `own`."""
        height, width = self.size or own[:2]
        return height, width, self.channels or own[2]


def visible(name: str) -> bool:
    """Return whether a file or folder is the user's own, not one that a system left beside it."""
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def readable(path: str) -> str:
    """Spell a path as text that can be printed and stored, whatever bytes the file system holds."""
    return os.fsencode(path).decode(errors="backslashreplace")


def file_name(path: str | Path) -> str:
    """Return a path's last part, spelt alike on every system: macOS stores an accent apart."""
    return unicodedata.normalize("NFC", readable(Path(path).name))


def find(folder: Path) -> list[str]:
    """Return the image files in and below a folder, sorted."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        seen.add(real := os.path.realpath(parent))
        folders[:] = [
            name
            for name in folders
            if visible(name) and str(Path(real, name).resolve()) not in seen
        ]
        found += [
            f"{parent}{os.sep}{name}"
            for name in names
            if visible(name) and name.lower().endswith(SUFFIXES)
        ]
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    """Open an image and turn it upright.

    A failure to decode it, in the block too, names the file.
    """
    with _stored(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        yield image


def size(path: str | Path) -> tuple[int, int]:
    """Return an upright image's height and width. A JPEG's are found without decoding it."""
    with _stored(path) as image:
        if image.format not in ("JPEG", "MPO"):
            ImageOps.exif_transpose(image, in_place=True)
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if on_its_side else (image.height, image.width)


@contextmanager
def _stored(path: str | Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image
    except _UNREADABLE as error:
        raise BitmillError(
            f"cannot read the image '{path}': {str(error).rstrip('.')}. "
            "Save it again as PNG or JPEG, or remove it."
        ) from error


def frame(
    image: Image.Image,
    shape: tuple[int, ...],
    crop: float | None = None,
    rng: np.random.Generator | None = None,
) -> Pixels:
    """Return an image as height × width × 1 or 3 channels. With `rng`, a random part of it."""
    height, width, channels = shape
    image = _eight_bits(image).convert("L" if channels == 1 else "RGB")
    if rng or image.size != (width, height):
        box = _random_box(image, rng) if rng else _centre_box(image, width / height, crop)
        image = image.resize((width, height), Image.Resampling.BILINEAR, box)
    return np.asarray(image).reshape(shape)


def from_pillow(image: Image.Image, shape: tuple[int, ...], crop: float | None) -> Pixels:
    """Do as `frame`, for an image that the user opened, and which must stay as it is."""
    try:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        return frame(ImageOps.exif_transpose(image) if turned else image, shape, crop)
    except _UNREADABLE as error:
        raise BitmillError(f"cannot read the image: {str(error).rstrip('.')}.") from error


def read(
    paths: Sequence[str | Path],
    shape: tuple[int, ...],
    crop: float | None = None,
    rng: np.random.Generator | None = None,
) -> Pixels:
    """Read image files as one NHWC batch."""
    batch = np.empty((len(paths), *shape), np.uint8)
    rngs = rng.spawn(len(paths)) if rng else [None] * len(paths)

    def fill(index: int) -> int:
        with opened(paths[index]) as image:
            batch[index] = frame(image, shape, crop, rngs[index])
            return image.width * image.height

    # Pillow decodes without the GIL, but a small image is all Python.
    if paths and fill(0) >= _PIXELS_WORTH_THREADS:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(fill, range(1, len(paths))))
    else:
        for index in range(1, len(paths)):
            fill(index)
    return batch


def _eight_bits(image: Image.Image) -> Image.Image:
    """Convert to 8 bits. Pillow would clip 16-bit values, and show what transparency hides."""
    if image.mode.startswith(("I", "F")):
        # Pillow widens a 16-bit PGM to 32 bits. Other such images have no known range.
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
            raise ValueError("its pixels are not 8-bit or 16-bit unsigned integers")
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA"))
    return image


def _centre_box(image: Image.Image, aspect: float, crop: float | None) -> Box | None:
    if crop is None:
        return None
    width = min(image.width, image.height * aspect) * crop
    return _box(image, width, width / aspect, 0.5, 0.5)


def _random_box(image: Image.Image, rng: np.random.Generator) -> Box:
    area = image.width * image.height * rng.uniform(_SMALLEST_SHARE, 1)
    aspect = _WIDEST_ASPECT ** rng.uniform(-1, 1)
    return _box(image, math.sqrt(area * aspect), math.sqrt(area / aspect), *rng.random(2))


def _box(image: Image.Image, width: float, height: float, across: float, down: float) -> Box:
    spare_x, spare_y = max(0, image.width - width), max(0, image.height - height)
    return (
        spare_x * across,
        spare_y * down,
        image.width - spare_x * (1 - across),
        image.height - spare_y * (1 - down),
    )
