"""The host's share of a detector: from the integer model's outputs to boxes."""

from collections.abc import Sequence
from typing import Any

import torch

from bitmill.detection.boxes import Detections
from bitmill.detection.host import SingleShot, TwoStage
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.model.detector import DefaultBoxes
from bitmill.support.arguments import checked
from bitmill.support.torch_arrays import as_array

SCORED_FROM = 0.01
"""The score above which a box counts towards average precision."""


class Decoder:
    """``decoder(engine(x))`` gives each sample's boxes, in the pixels of the model's input."""

    @checked
    def __init__(self, model: Model, min_score: float = SCORED_FROM) -> None:
        if model.detector is None:
            raise BitmillError("the model is not a detector. Train an ssd300 or a faster-rcnn.")
        if not 0 <= min_score <= 1:
            raise BitmillError(f"a box's score is from 0 to 1, so {min_score} is no limit for it.")
        self.min_score = min_score
        self._shapes = [output.source_shape for output in model.outputs]
        classes, size = len(model.classes or ()), model.input.shape[1:]
        self._stage = (
            SingleShot(model.detector, classes, size)
            if isinstance(model.detector, DefaultBoxes)
            else TwoStage.restored(model.detector, classes, size)
        )

    def __call__(self, outputs: Sequence[Any]) -> list[Detections]:
        arrays = [as_array(y) for y in outputs]
        if [y.shape[1:] for y in arrays] != self._shapes:
            raise BitmillError(
                f"the detector gives batches of the shapes {self._shapes}, and these are not such. "
                "Give the decoder what an engine of the same model returned."
            )
        return decode(self._stage, [y.astype("f4", copy=False) for y in arrays], self.min_score)


@torch.no_grad()
def decode(
    stage: SingleShot | TwoStage, outputs: Sequence[Any], min_score: float = SCORED_FROM
) -> list[Detections]:
    """Return the boxes in a batch of outputs, which are arrays or tensors."""
    tensors = [torch.as_tensor(y).contiguous() for y in outputs]
    found = []
    # One at a time, so that an image's boxes do not depend on what shares its batch.
    for sample in zip(*(y.split(1) for y in tensors), strict=True):
        parts = stage.detect(sample, min_score)[0]
        boxes, labels, scores = (parts[key].cpu().numpy() for key in ("boxes", "labels", "scores"))
        # Clipping leaves nothing of a box that lay outside the image.
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        found.append(Detections(boxes[kept], labels[kept] - 1, scores[kept]))
    return found
