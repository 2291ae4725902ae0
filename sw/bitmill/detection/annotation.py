"""One PASCAL VOC annotation file, and the image that it describes."""

import math
import unicodedata
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from bitmill.detection.boxes import Size
from bitmill.errors import BitmillError
from bitmill.support.record import require

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_SIDES = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class Annotated:
    name: str
    corners: tuple[float, float, float, float]
    difficult: bool


@dataclass(frozen=True)
class Annotation:
    path: Path
    filename: str
    """The image's name, as the file gives it."""
    size: Size | None
    objects: tuple[Annotated, ...]

    def check(self, image: str, size: Size) -> None:
        """Refuse an image that these boxes were not drawn on."""
        if self.size and self.size != size:
            cause = "turned, perhaps by its EXIF tag" if self.size == size[::-1] else "resized"
            raise BitmillError(
                f"'{self.path}' describes an image {self.size[1]} wide and {self.size[0]} high, "
                f"but '{image}' is {size[1]} wide and {size[0]} high: it has been {cause}. "
                "Use the image that was annotated, or correct the size and the boxes."
            )
        for number, item in enumerate(self.objects, 1):
            left, top, right, bottom = item.corners
            if left >= size[1] or top >= size[0] or min(right, bottom) <= 0:
                raise BitmillError(
                    f"'{self.path}', object {number}: its box lies outside '{image}'. Correct it."
                )


def read(path: Path) -> Annotation:
    """Return the file's objects.

    The parts of an object, such as a person's hands, are not objects.
    """
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BitmillError(f"'{path}' is not XML: {error}. Save it again, as UTF-8.") from None
    place = ""
    try:
        tag = root.tag.rpartition("}")[2]
        require(tag == "annotation", f"it holds <{tag}>, where VOC has <annotation>")
        height, width = (
            round(_number(root, f"size/{side}")) if _text(root, f"size/{side}") else 0
            for side in ("height", "width")
        )
        objects = []
        for number, element in enumerate(root.iterfind(".//{*}object"), 1):
            place = f", object {number}"
            objects.append(_object(element))
    except ValueError as error:
        raise BitmillError(f"'{path}'{place}: {error}. Correct it, or remove it.") from None
    filename = PureWindowsPath(_text(root, "filename")).name
    return Annotation(path, filename, (height, width) if height and width else None, tuple(objects))


def _object(element: ElementTree.Element) -> Annotated:
    name = unicodedata.normalize("NFC", _text(element, "name"))
    require(name, "it has no <name>")
    require(len(element.findall("{*}bndbox")) == 1, "it must have one <bndbox>")
    left, top, right, bottom = (_number(element, f"bndbox/{side}") for side in _SIDES)
    require(left <= right and top <= bottom, "its box ends before it starts")
    shares = max(right, bottom) <= 1 and any(x % 1 for x in (left, top, right, bottom))
    require(not shares, "its box is in shares of the image, where VOC has pixels")
    flag = _text(element, "difficult")
    require(flag.lower() in _FLAGS, f"<difficult> is '{flag}', not 0 or 1")
    # VOC counts pixels from 1, and a box includes its last.
    return Annotated(name, (left - 1, top - 1, right, bottom), _FLAGS[flag.lower()])


def _text(element: ElementTree.Element, path: str) -> str:
    return " ".join(element.findtext("{*}" + path.replace("/", "/{*}"), "").split())


def _number(element: ElementTree.Element, path: str) -> float:
    text = _text(element, path)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    require(abs(value) < 1e6, f"<{path.rpartition('/')[2]}> is '{text}', not a number of pixels")
    return value
