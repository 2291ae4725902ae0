"""A generated data set of discs, squares and triangles, for trying a detector in minutes."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from bitmill.errors import BitmillError
from bitmill.support.arguments import checked

CLASSES = ("disc", "square", "triangle")

_OBJECT = (
    "<object><name>{}</name><difficult>0</difficult><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
    "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


@checked
def write(folder: str | Path, count: int = 1000, seed: int = 0) -> None:
    """Fill a new folder, in VOC layout, with images of many sizes that hold one to three shapes."""
    folder = Path(folder)
    if folder.exists():
        raise BitmillError(f"'{folder}' already exists. Choose another folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        _fill(Path(scratch, "shapes"), count, seed)
        Path(scratch, "shapes").rename(folder)


def _fill(folder: Path, count: int, seed: int) -> None:
    for name in "JPEGImages", "Annotations":
        (folder / name).mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        image, objects = _picture(rng)
        image.save(folder / "JPEGImages" / f"{index:06}.jpg", quality=90)
        size = f"<size><width>{image.width}</width><height>{image.height}</height></size>"
        text = "\n".join(["<annotation>", size, *objects, "</annotation>\n"])
        (folder / "Annotations" / f"{index:06}.xml").write_text(text)


def _picture(rng: np.random.Generator) -> tuple[Image.Image, list[str]]:
    height, width = rng.integers(80, 121, 2).tolist()
    ground = rng.integers(0, 256, 3)
    image = Image.fromarray(rng.normal(ground, 12, (height, width, 3)).clip(0, 255).astype("u1"))
    pen = ImageDraw.Draw(image)
    taken = np.zeros((height, width), bool)
    objects = []
    for _ in range(3):
        side = int(min(height, width) * rng.uniform(0.22, 0.55))
        left, top = (int(rng.integers(0, extent - side + 1)) for extent in (width, height))
        if taken[top : top + side, left : left + side].any():
            continue
        taken[top : top + side, left : left + side] = True
        name = CLASSES[rng.integers(len(CLASSES))]
        colour = tuple(((ground + rng.integers(64, 193, 3)) % 256).tolist())
        right, bottom = left + side - 1, top + side - 1
        if name == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        else:
            (pen.ellipse if name == "disc" else pen.rectangle)((left, top, right, bottom), colour)
        objects.append(_OBJECT.format(name, left + 1, top + 1, right + 1, bottom + 1))
    return image, objects
