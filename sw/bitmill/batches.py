"""Turning the arrays that users hold into the batch that a model's source network takes."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.errors import BitmillError
from bitmill.model import Model


def as_batch(model: Model, x: ArrayLike) -> NDArray[np.float32]:
    """Floats as the source network takes them, with a batch axis."""
    x = np.asarray(x)
    shape = model.input.source_shape
    if x.shape == shape:
        x = x[None]
    if x.dtype.kind != "f" or x.shape[1:] != shape or not len(x):
        raise BitmillError(f"the model takes floats of shape {shape}, not {x.dtype} {x.shape}.")
    x = x.astype(np.float32, copy=False)
    if not np.isfinite(x).all():
        raise BitmillError("the input holds NaN or infinity.")
    return x
