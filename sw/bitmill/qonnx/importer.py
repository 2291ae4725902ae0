"""From a QONNX file to an integer model that has been checked against qonnx's executor."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from bitmill.arguments import checked
from bitmill.batches import Layout, as_batch, from_images
from bitmill.errors import BitmillError
from bitmill.fold import blame, build, fold
from bitmill.fold.entry import pixel_grid
from bitmill.model import Model, Preprocessing
from bitmill.qonnx.file import Network
from bitmill.qonnx.reader import SUPPORTED, Reader
from bitmill.qonnx.verify import synthetic_samples, verify

_SYNTHETIC_SAMPLES = 8


@dataclass(frozen=True)
class Report:
    """What the comparison with qonnx's executor found."""

    samples: int
    codes: int
    """How many quantized values were compared."""
    differing: int
    """Those that differ by one, where the executor's float is within rounding of a threshold."""
    notes: tuple[str, ...]
    """The ways in which the model takes or gives something other than the file does."""

    @property
    def exact(self) -> bool:
        return not self.differing

    @property
    def differing_share(self) -> float:
        return self.differing / max(self.codes, 1)


@checked
def load(path: str | Path, *, preprocessing: Preprocessing | None = None) -> Model:
    """The integer model of a QONNX file. It takes the same float32 array as the file does.

    With `preprocessing`, which says how pixels become that array, it takes images too.
    """
    return load_with_report(path, preprocessing=preprocessing)[0]


@checked
def load_with_report(
    path: str | Path,
    *,
    preprocessing: Preprocessing | None = None,
    samples: ArrayLike | None = None,
) -> tuple[Model, Report]:
    """`load`, and what its check found on `samples` or, without them, on noise."""
    network = Network(path, SUPPORTED)
    reader = Reader(network)
    with blame("the network in", str(path)):
        graph = build("node", network.shape, reader.describe)
    if preprocessing is not None:
        graph.pixels = pixel_grid(preprocessing, reader.builder.input)
    folded = fold(graph)
    model = folded.model.replace(preprocessing=preprocessing)
    if preprocessing is not None:
        _check_pixels(model)
    if samples is None:
        batch = synthetic_samples(reader, folded, _SYNTHETIC_SAMPLES)
    else:
        batch = as_batch(model, samples)
    whole = -(-len(batch) // network.batch) * network.batch
    tally = verify(reader, graph, folded, np.resize(batch, (whole, *batch.shape[1:])))
    notes = []
    if reader.dropped:
        notes.append("The closing TopK or ArgMax is left out: the model gives the scores.")
    if not any(d.op is model.input and d.node in reader.sites for d in folded.decisions):
        notes.append(
            "The file has no input quantizer: the model rounds its input to the nearest "
            f"{network.input_type.name if network.input_type.is_integer() else 'pixel'} value."
        )
    return model, Report(len(batch), tally.codes, tally.differing, tuple(notes))


def _check_pixels(model: Model) -> None:
    """Refuse a preprocessing that does not fit the input, or that leaves the model blind."""
    images = np.zeros((2, *Layout.of(model.input).shape), np.uint8)
    images[1] = 255
    black, white = model.input.quantize(from_images(model, images))
    if np.array_equal(black, white):
        raise BitmillError(
            "with this pixel mapping, the file's input quantizer cannot tell black from white, so "
            "every image would get the same answer. Give the --pixel-scale, --mean and --std that "
            "it was trained with: its input is (pixel * scale - mean) / std."
        )
