"""What the host needs to turn a detector's outputs into boxes."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from bitmill.model.arrays import FloatMatrix, FloatVector
from bitmill.support.record import Record, require

Shapes = Sequence[tuple[int, ...]]
Scale = Annotated[float, Field(ge=1 / 1024, le=16)]
Ratios = Annotated[tuple[Annotated[float, Field(ge=1 / 16, le=16)], ...], Field(max_length=16)]


class DefaultBoxes(Record):
    """SSD. The outputs are each grid's class scores, then each grid's box offsets."""

    kind: Literal["ssd"] = "ssd"
    scales: tuple[Scale, ...]
    """Each grid's box side, as a share of the image's, and one more after the last."""
    ratios: tuple[Ratios, ...] = Field(min_length=1)
    """Each grid has two square boxes, and two for each of its aspect ratios."""

    def check(self, outputs: Shapes, classes: int) -> None:
        count = len(self.ratios)
        require(len(self.scales) == count + 1, "it needs a scale for each grid, and one more")
        require(len(outputs) == 2 * count, f"its {count} grids need {2 * count} outputs")
        expected = [
            ((2 + 2 * len(ratios)) * columns, *shape[1:])
            for columns in (classes + 1, 4)
            for ratios, shape in zip(self.ratios, outputs, strict=False)
        ]
        require(list(outputs) == expected, f"its outputs must have the shapes {expected}")


class Dense(Record):
    weight: FloatMatrix
    bias: FloatVector

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(len(self.weight) == len(self.bias), "it needs one bias a row")
        require(np.isfinite(self.weight).all() and np.isfinite(self.bias).all(), "it is infinite")
        return self


class RegionHead(Record):
    """Faster R-CNN. The outputs are the features, the anchors' objectness and their offsets."""

    kind: Literal["faster-rcnn"] = "faster-rcnn"
    scales: tuple[Scale, ...] = Field(min_length=1, max_length=16)
    """The anchors' sides, as shares of the image's shorter side."""
    ratios: Ratios = Field(min_length=1)
    proposals: int = Field(ge=1, le=2000)
    """The regions of an image that the head looks at."""
    pooled: int = Field(ge=1, le=16)
    """The side of the grid that each region is pooled to."""
    layers: tuple[Dense, Dense, Dense, Dense]
    """The float32 weights of two hidden layers, the class scores and the box offsets."""

    @property
    def weights(self) -> int:
        return sum(layer.weight.size for layer in self.layers)

    def check(self, outputs: Shapes, classes: int) -> None:
        channels, *grid = outputs[0]
        anchors = len(self.scales) * len(self.ratios)
        expected = [(count, *grid) for count in (channels, anchors, 4 * anchors)]
        require(list(outputs) == expected, f"its outputs must have the shapes {expected}")
        width = len(self.layers[0].bias)
        rows = (width, classes + 1, 4 * (classes + 1))
        shapes = [(width, channels * self.pooled**2), *((count, width) for count in rows)]
        require(
            [layer.weight.shape for layer in self.layers] == shapes,
            f"its region head's weights must have the shapes {shapes}",
        )


Detector = Annotated[DefaultBoxes | RegionHead, Field(discriminator="kind")]
