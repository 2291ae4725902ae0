"""Taking torch's tensors as NumPy arrays, without importing torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.errors import BitmillError


def as_array(x: Any) -> NDArray[Any]:
    """Do as `numpy.asarray`, also for tensors that need gradients, are on a GPU or are bfloat16."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() else x
    elif isinstance(x, list | tuple) and any(hasattr(sample, "detach") for sample in x):
        x = list(map(as_array, x))
    try:
        return np.asarray(x)
    except ValueError as error:
        raise BitmillError("the input's samples differ in shape.") from error
