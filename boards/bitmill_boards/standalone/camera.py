"""What a camera sends, and which of its pixels make the model's."""

import re
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from bitmill.errors import BitmillError
from bitmill.support.record import Record

Shape = tuple[int, int, int]
"""Height, width, colours."""

RGB565 = (11, 5), (5, 6), (0, 5)
"""The lowest bit of each colour, and its width."""
LUMA = 0.299, 0.587, 0.114
_LONGEST_SIDE = 8192


class Axis(NamedTuple):
    """Some `length` of a camera's pixels from `start`, in `boxes` equal parts.

    Each part gives the mean of as many of its middle pixels as make a power of two.
    """

    start: int
    length: int
    boxes: int

    @property
    def pitch(self) -> int:
        """The shortest part."""
        return self.length // self.boxes

    @property
    def box(self) -> int:
        return 1 << self.pitch.bit_length() - 1

    @property
    def first(self) -> int:
        return self.start + (self.pitch - self.box) // 2

    def indices(self) -> NDArray[np.int64]:
        """Return the pixels' indices, as ``[box, pixel]``."""
        corners = self.first + np.arange(self.boxes) * self.length // self.boxes
        return corners[:, None] + np.arange(self.box)


def widened(value: NDArray[np.int64], bits: int) -> NDArray[np.int64]:
    """Return a colour of 5 or 6 bits in 8, with its top bits repeated below."""
    return value << 8 - bits | value >> 2 * bits - 8


class Camera(Record):
    """A parallel camera's frames, and the window in them that the model sees."""

    width: PositiveInt
    height: PositiveInt
    format: Literal["grey", "rgb565"]
    """One byte a pixel, or two with red in the first."""
    crop: tuple[PositiveInt, PositiveInt, NonNegativeInt, NonNegativeInt]
    """The window's width, height, left and top."""

    @classmethod
    def parse(cls, text: str, crop: str | None, shape: Shape, share: float | None = None) -> Self:
        """Parse ``WIDTHxHEIGHT:FORMAT``, and ``WIDTHxHEIGHT+LEFT+TOP``, for a model's images.

        The default window is this `share` of the largest central one with their proportions.
        """
        size = r"([1-9]\d{0,4})[x×]([1-9]\d{0,4})"
        found = re.fullmatch(rf"{size}:(grey|rgb565)", text.lower().replace("gray", "grey"))
        if not found or max(int(found[1]), int(found[2])) > _LONGEST_SIDE:
            raise BitmillError(
                f"'{text}' is not a camera. Give its size, up to {_LONGEST_SIDE} a side, and its "
                "format: 640x480:grey or 320x240:rgb565."
            )
        width, height, (rows, columns, _) = int(found[1]), int(found[2]), shape
        if crop is None:
            zoom = max(1, min(width / columns, height / rows) * (share or 1))
            across, down = round(zoom * columns), round(zoom * rows)
            window = across, down, max(0, width - across) // 2, max(0, height - down) // 2
        elif given := re.fullmatch(rf"{size}\+(\d{{1,5}})\+(\d{{1,5}})", crop.lower()):
            window = int(given[1]), int(given[2]), int(given[3]), int(given[4])
        else:
            raise BitmillError(
                f"'{crop}' is not a window. Give WIDTHxHEIGHT+LEFT+TOP: 448x448+96+16."
            )
        across, down, left, top = window
        if min(across, width) < columns or min(down, height) < rows:
            raise BitmillError(
                f"the model takes {columns}x{rows} pixels, and the front end cannot enlarge "
                f"{crop or text}. Give a larger --{'crop' if crop else 'camera'}."
            )
        if left + across > width or top + down > height:
            raise BitmillError(f"the window {crop} reaches past the camera's {width}x{height}.")
        return cls.model_validate(
            {"width": width, "height": height, "format": found[3], "crop": window}
        )

    def __str__(self) -> str:
        window = "{}x{}+{}+{}".format(*self.crop)
        return f"{self.width}x{self.height} {self.format}, cropped to {window}"

    @property
    def pixel_bytes(self) -> int:
        return 1 if self.format == "grey" else 2

    def axes(self, shape: Shape) -> tuple[Axis, Axis]:
        """Return the vertical axis and the horizontal one."""
        across, down, left, top = self.crop
        return Axis(top, down, shape[0]), Axis(left, across, shape[1])

    def encode(self, images: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return ``[frame, y, byte]`` as the camera sends NHWC images: grey ones, or RGB for
        RGB565.
        """
        if self.format == "grey":
            return images.reshape(len(images), self.height, self.width)
        parts = zip(np.moveaxis(images, -1, 0), RGB565, strict=True)
        words = sum(x.astype(np.uint16) >> 8 - bits << low for x, (low, bits) in parts)
        return np.ascontiguousarray(words, ">u2").view(np.uint8)

    def shrink(self, frames: NDArray[np.uint8], shape: Shape) -> NDArray[np.uint8]:
        """Return the NHWC pixels that the front end makes of ``[frame, y, byte]``."""
        if self.format == "grey":
            planes = [frames.astype(np.int64)] * shape[2]
        else:
            words = np.ascontiguousarray(frames).view(">u2").astype(np.int64)
            planes = [widened(words >> low & (1 << bits) - 1, bits) for low, bits in RGB565]
            if shape[2] == 1:
                planes = [np.rint(np.stack(planes, -1) * LUMA).astype(np.int64).sum(-1)]
        down, across = self.axes(shape)
        sums = np.stack(planes, -1)[:, down.indices()].sum(2)[:, :, across.indices()].sum(3)
        area = down.box * across.box
        return ((sums + area // 2) // area).astype(np.uint8)
