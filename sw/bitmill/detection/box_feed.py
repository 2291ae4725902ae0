"""Boxes as the trainer's targets: moving them with their images, and the loss."""

import torch
from torch import Tensor, nn

from bitmill.detection.host import SingleShot, TwoStage
from bitmill.train.augment import warp
from bitmill.train.feed import Batch, Feed
from bitmill.train.recipe import Recipe

# The corners of a box, as places in its left, top, right and bottom.
_CORNERS = [[0, 1], [2, 1], [0, 3], [2, 3]]


class BoxFeed(Feed):
    """Serves a `PhotoSplit`, whose labels are rows of a class and a box."""

    def augmented(self, images: Tensor, targets: Tensor, recipe: Recipe, scale: float) -> Batch:
        images, matrices = warp(images, recipe, scale)
        return images, targets if matrices is None else moved(targets, matrices, images.shape[2:])


def moved(targets: Tensor, matrices: Tensor, size: torch.Size) -> Tensor:
    """Return the targets of warped images.

    An object whose centre has left the image becomes padding.
    """
    half = targets.new_tensor(size[::-1]) / 2
    points = targets[..., 1:][..., _CORNERS] / half - 1
    # A matrix takes a place in the new image to its source, so the boxes go the other way.
    back = torch.linalg.inv(matrices[:, :, :2]).mT[:, None]
    points = (points - matrices[:, None, None, :, 2]) @ back
    inside = (points.mean(2).abs() < 1).all(-1, keepdim=True)
    low, high = ((x.clamp(-1, 1) + 1) * half for x in points.aminmax(dim=2))
    return torch.cat([targets[..., :1].where(inside, -1), low, high], -1)


class Detection:
    """The trainer's task: the sum of the host stage's losses, and each of them."""

    def __init__(self, stage: SingleShot | TwoStage) -> None:
        self.stage = stage

    def __call__(self, network: nn.Module, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        outputs = [y.float().contiguous() for y in network(images)]
        objects = [rows[rows[:, 0] >= 0] for rows in targets]
        boxes = [{"labels": rows[:, 0].long() + 1, "boxes": rows[:, 1:]} for rows in objects]
        # bfloat16 cannot tell the pixels of a box apart.
        with torch.autocast(images.device.type, enabled=False):
            losses = self.stage.losses(outputs, boxes)
        return {"loss": torch.stack(list(losses.values())).sum()} | losses
