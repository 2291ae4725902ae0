"""What every back end offers: NumPy in, NumPy out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.batches import as_batch
from bitmill.model import Model
from bitmill.support.arguments import checked
from bitmill.support.closing import Closing

Tensors = dict[str, NDArray[Any]]
"""Integer NCHW arrays, by layer name."""
Result = NDArray[np.float32] | tuple[NDArray[np.float32], ...]


class Engine(Closing, ABC):
    """Runs a model. All engines give the same integers in every layer.

    Use one in a `with` block, or `close` it.
    """

    @checked
    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def compute(self, values: NDArray[np.int32], names: Sequence[str]) -> Tensors:
        """Return the named layers' integers, for a batch of quantized inputs."""

    def __call__(self, x: ArrayLike) -> Result:
        """Return the source network's float32 output for a batch; a tuple if it has several."""
        outputs = self.model.outputs
        tensors = self.compute(self.quantize(x), [output.layer for output in outputs])
        results = tuple(output.dequantize(tensors[output.layer]) for output in outputs)
        return results[0] if len(results) == 1 else results

    def trace(self, x: ArrayLike) -> Tensors:
        """Return every layer's integers."""
        return self.compute(self.quantize(x), [layer.name for layer in self.model.layers])

    def quantize(self, x: ArrayLike) -> NDArray[np.int32]:
        """Return the integers that the first layer reads."""
        return self.model.input.quantize(as_batch(self.model, x))
