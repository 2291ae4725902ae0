"""Judging calibration samples: whether they can set ranges, and whether they are 8-bit pixels."""

import numpy as np

from bitmill.errors import BitmillError
from bitmill.fold.entry import pixel_grid
from bitmill.fold.float_steps import Column, Floats
from bitmill.fold.view import View
from bitmill.model import Preprocessing

Grid = tuple[Column, Column]
"""The step and the origin of each input channel."""

_NEAR = 1e-3
"""Of a pixel's step: far above float32's rounding."""
_VALUES_AT_ONCE = 1 << 20


def check_samples(source: View, samples: Floats, rule: Preprocessing | None) -> Grid | None:
    """Refuse samples that would set wrong ranges. Give their grid, if they are evidently pixels."""
    if samples.min() == samples.max():
        raise BitmillError(
            f"every value of the calibration is {samples.flat[0]:g}, which shows nothing of the "
            "network's ranges. Give real inputs, as the network takes them."
        )
    if rule is not None and (grid := pixel_grid(rule, source)):
        if _on_grid(source, samples, grid):
            return grid
        _refuse_contradiction(source, samples, grid)
        return None
    for guess in Preprocessing(), Preprocessing(pixel_scale=1):
        if (grid := pixel_grid(guess, source)) and _on_grid(source, samples, grid):
            return grid
    return None


def _pixels(source: View, samples: Floats, grid: Grid) -> Floats:
    """Return ``[sample, channel, place]``: the pixels that would give these samples."""
    x = source.gather(samples).reshape(len(samples), source.node.shape[0], -1)
    return (x - grid[1]) / grid[0]


def _on_grid(source: View, samples: Floats, grid: Grid) -> bool:
    """Return whether the samples are whole pixels. Tiny values are not just a black picture."""
    low, high = np.inf, -np.inf
    for part in np.array_split(samples, min(len(samples), 1 + samples.size // _VALUES_AT_ONCE)):
        pixels = _pixels(source, part, grid)
        if np.abs(pixels - np.rint(pixels).clip(0, 255)).max() > _NEAR:
            return False
        low, high = min(low, pixels.min()), max(high, pixels.max())
    return bool(high - low > 0.5 or low > 0.5)


def _refuse_contradiction(source: View, samples: Floats, grid: Grid) -> None:
    """Samples may be resized or noisy, and so off the grid, but not on another scale."""
    some = samples[:: 1 + samples.size // _VALUES_AT_ONCE]
    pixels = _pixels(source, some, grid)
    black, white = grid[1].min() + 0.0, (grid[1] + 255 * grid[0]).max()
    low, high = samples.min(), samples.max()
    outside = np.mean(np.abs(pixels - 127.5) > 160) > 0.1
    invisible = np.ptp(pixels) < 2
    unnormalized = low >= 0 and high <= 1 and (black < -0.25 or white > 16)
    # A whole 8-bit picture has about 256 values, whichever way it was normalized.
    values = np.unique(pixels[:, 0])
    squeezed = 128 <= len(values) <= 256 and np.ptp(values) < 0.9 * (len(values) - 1)
    steps = np.diff(values) / np.diff(values).min() if squeezed else np.zeros(1)
    if (
        outside
        or invisible
        or unnormalized
        or (squeezed and np.allclose(steps, steps.round(), 0, 0.05))
    ):
        raise BitmillError(
            f"the calibration's values run from {low:.3g} to {high:.3g}, but the preprocessing "
            f"turns pixels into values from {black:.3g} to {white:.3g}. Calibrate on inputs that "
            "went through that preprocessing, or give the one that the network was trained with."
        )
