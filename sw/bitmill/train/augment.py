"""Augmentation of a whole batch on its device, as one affine resampling."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.train.recipe import Recipe


def augment(images: Tensor, recipe: Recipe, scale: float = 1.0) -> Tensor:
    """Shift, mirror, rotate and zoom each NCHW image at random, and shrink all by `scale`.

    Shifts are whole pixels, so on their own they blur nothing. What comes into view is 0.
    """
    return warp(images, recipe, scale)[0]


def warp(images: Tensor, recipe: Recipe, scale: float) -> tuple[Tensor, Tensor | None]:
    """Do as `augment`, and also return the matrices of `affine_grid` if the images changed."""
    if not (recipe.shift or recipe.mirror or recipe.rotate or recipe.zoom or scale < 1):
        return images, None
    count, channels, height, width = images.shape
    turn, zoom, coin = torch.rand(3, count, device=images.device) * 2 - 1
    shift_x, shift_y = torch.randint(
        -recipe.shift, recipe.shift + 1, (2, count), device=images.device
    )
    angle, magnify = turn * math.radians(recipe.rotate), 1 + zoom * recipe.zoom
    cos, sin = angle.cos() / magnify, angle.sin() / magnify
    flip = torch.where(coin < 0, -1, 1) if recipe.mirror else 1
    # The grid runs from -1 to 1 along both axes, whatever their lengths.
    rows = (
        cos * flip, -sin * height / width, 2 * shift_x / width,
        sin * flip * width / height, cos, 2 * shift_y / height,
    )  # fmt: skip
    size = [count, channels, *_shrunk(images, scale)]
    matrices = torch.stack(rows, 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, size, align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False), matrices


class Shrink(nn.Module):
    """Resamples images to the size that `augment` gives them at the same `scale`."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, images: Tensor) -> Tensor:
        return functional.interpolate(images, _shrunk(images, self.scale), mode="bilinear")


def _shrunk(images: Tensor, scale: float) -> list[int]:
    return [max(1, round(extent * scale)) for extent in images.shape[2:]]
