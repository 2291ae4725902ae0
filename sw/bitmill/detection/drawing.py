"""Pictures of photos with their boxes."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw, ImageFont

from bitmill.data import images
from bitmill.errors import BitmillError
from bitmill.inputs import Inputs
from bitmill.prediction import Prediction
from bitmill.support import files

_SUFFIXES = (".png", ".jpg", ".jpeg")
_GOLDEN_ANGLE = 137.5


class Pictures:
    """The files that will show each photo's boxes. Making it refuses any that cannot be written."""

    def __init__(self, inputs: Inputs, target: str | Path, force: bool = False) -> None:
        self.paths = _destinations(inputs, target, force)
        """The path of each photo's picture."""

    def save(self, predictions: Iterable[Prediction]) -> None:
        by_input = defaultdict(list)
        for prediction in predictions:
            by_input[prediction.input].append(prediction)
        for photo, path in self.paths.items():
            with files.atomic(path) as scratch:
                draw(photo, by_input[images.readable(photo)]).save(scratch, quality=92)


def _destinations(inputs: Inputs, target: str | Path, force: bool) -> dict[str, Path]:
    """Place each photo's picture: at `target` if that is a PNG or JPEG's name, else below it."""
    if None in inputs.files:
        raise BitmillError("boxes are drawn on image files, not on an .npy. Leave --draw out.")
    target, photos = Path(target), list(dict.fromkeys(filter(None, inputs.files)))
    if target.suffix.lower() in _SUFFIXES and not target.is_dir():
        if len(photos) > 1:
            raise BitmillError(f"'{target}' cannot hold {len(photos)} pictures. Name a folder.")
        paths = [target]
    elif target.suffix.lower() in images.SUFFIXES or target.is_file():
        raise BitmillError(f"cannot draw into '{target}'. Name a .png, a .jpg or a folder.")
    else:
        whole = [Path(os.path.abspath(photo)) for photo in photos]  # noqa: PTH100
        common = os.path.commonpath([path.parent for path in whole])
        paths = [target / path.relative_to(common) for path in whole]
        paths = [p if p.suffix.lower() in _SUFFIXES else Path(f"{p}.png") for p in paths]
    originals = {Path(photo).resolve() for photo in photos}
    for path in paths:
        if path.resolve() in originals:
            raise BitmillError(f"'{path}' is one of the inputs. Draw somewhere else.")
    files.refuse_overwrite(*paths, force=force)
    return dict(zip(photos, paths, strict=True))


def draw(photo: str | Path, predictions: Sequence[Prediction]) -> Image.Image:
    """Return the upright photo, with a frame and a caption for each box, in its class's colour."""
    with images.opened(photo) as image:
        picture = Image.fromarray(images.frame(image, (image.height, image.width, 3)))
    line = max(1, round(max(picture.size) / 300))
    font = ImageFont.load_default(max(10, 7 * line))
    pen = ImageDraw.Draw(picture)
    # The best are drawn last, on top.
    for found in sorted(predictions, key=lambda found: found.score):
        assert found.box
        left, top, right, bottom = found.box
        colour = ImageColor.getrgb(f"hsv({found.index * _GOLDEN_ANGLE % 360},65%,100%)")
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), None, colour, line)
        caption = f"{found.label} {found.score:.2f}"
        _, _, width, height = pen.textbbox((0, 0), caption, font)
        x, y = max(0, min(left, picture.width - width - 2 * line)), max(0, top - height - line)
        pen.rectangle((x, y, x + width + 2 * line, y + height + line), colour)
        pen.text((x + line, y), caption, "black", font)
    return picture
