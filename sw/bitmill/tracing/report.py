"""How closely an integer model follows the network that it came from."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bitmill import golden
from bitmill.fold import Folded
from bitmill.fold.graph import Convolution
from bitmill.tracing.calibration import batches
from bitmill.tracing.trace import Traced, tensors_of

_PRODUCTS_TO_SPEND = 2e10
_FEWEST_SAMPLES = 8


@dataclass(frozen=True)
class Report:
    """How closely an integer model follows its network."""

    samples: int
    """How many inputs the figures rest on."""
    agreement: float
    """The share of samples whose first output is largest at the same place as torch's."""
    error: float
    """The outputs' root-mean-square difference from torch's, relative to their own size."""
    saturation: dict[str, float]
    """For each layer with a calibrated range, the share of its values that reach the limit."""
    plain_layers: tuple[str, ...]
    """The layers whose float weights were rounded to 8 bits."""

    def __str__(self) -> str:
        lines = [
            f"The integer model agrees with torch on {self.agreement:.1%} of {self.samples} "
            f"samples, and its outputs differ by {self.error:.2%} (RMS)."
        ]
        if self.plain_layers:
            lines.append(f"Float layers, deployed at 8 bits: {', '.join(self.plain_layers)}.")
        if self.saturation:
            name, share = max(self.saturation.items(), key=lambda item: item[1])
            lines.append(f"Most saturated: '{name}', with {share:.3%} of its values at a limit.")
        return "\n".join(lines)


def affordable(folded: Folded, samples: Tensor) -> Tensor:
    """As many samples as golden runs in a few seconds, taken evenly from all of them."""
    model = folded.model
    products = sum(model.products(layer) for layer in model.layers)
    count = max(_FEWEST_SAMPLES, _PRODUCTS_TO_SPEND / max(products, 1))
    return samples[:: math.ceil(len(samples) / count)]


def compare(traced: Traced, folded: Folded, samples: Tensor) -> Report:
    """Run the integer model and the user's own forward on the same samples."""
    model = folded.model
    engine = golden.Engine(model)
    agreed, difference, size = 0, 0.0, 0.0
    saturated = dict.fromkeys(folded.limits, 0)
    for batch in batches(traced, samples):
        layers = engine.trace(batch.numpy())
        for name, limits in folded.limits.items():
            saturated[name] += int(np.isin(layers[name], limits).sum())
        ours = [output.dequantize(layers[output.layer]) for output in model.outputs]
        theirs = [y.numpy() for y in tensors_of(traced.network(batch.clone()))]
        first, second = (y[0].reshape(len(batch), -1).argmax(axis=1) for y in (ours, theirs))
        agreed += int((first == second).sum())
        for a, b in zip(ours, theirs, strict=True):
            difference += np.square(a - b, dtype=np.float64).sum()
            size += np.square(b, dtype=np.float64).sum()
    count = len(samples)
    return Report(
        samples=count,
        agreement=agreed / count,
        error=math.sqrt(difference / (size or 1)),
        saturation={name: n / (count * model.types[name].size) for name, n in saturated.items()},
        plain_layers=tuple(
            node.name
            for node in traced.graph.nodes
            if isinstance(node.op, Convolution) and node.op.encoding is None
        ),
    )
