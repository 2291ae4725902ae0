"""From a QONNX file to an integer model that has been checked against that file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from bitmill.arguments import checked
from bitmill.batches import Batch, Layout, as_batch, from_images
from bitmill.errors import BitmillError
from bitmill.fold import blame, build, fold
from bitmill.fold.entry import pixel_grid
from bitmill.fold.rounding import Decision
from bitmill.model import Model, Preprocessing
from bitmill.qonnx import origin
from bitmill.qonnx.executor import Executor
from bitmill.qonnx.file import PRODUCER, File, read
from bitmill.qonnx.reader import Reader
from bitmill.qonnx.verify import noise, verify, verify_outputs

_NOISE_SAMPLES = 8


@dataclass(frozen=True)
class Report:
    """What the comparison with the file found."""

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
    file = read(path)
    if (model := origin.model_of(file)) is not None:
        model = _with_pixels(model, preprocessing or model.preprocessing)
        batch = _whole_batches(file, model, samples)
        tally = verify_outputs(Executor(file), model, batch)
        note = "`bitmill export` wrote this file: this is the model that it was exported from."
        return model, Report(len(batch), tally.codes, 0, (note,))
    if file.producer == PRODUCER and any(node.op_type == "Floor" for node in file.nodes):
        raise BitmillError(
            f"`bitmill export` wrote '{path}', but it lacks the model that exports carry, or its "
            "graph has been changed, and fixed-point arithmetic cannot be read back without that. "
            "Export the .bml file again, and change the network before it is converted."
        )
    reader = Reader(file)
    with blame("the network in", str(path)):
        graph = build("node", file.shape, reader.describe)
    if preprocessing is not None:
        graph.pixels = pixel_grid(preprocessing, reader.context.builder.input)
    folded = fold(graph)
    model = _with_pixels(folded.model, preprocessing)
    entry = next(d for d in folded.decisions if d.op is folded.model.input)
    grid = None if entry.node in reader.context.sites else entry
    batch = _whole_batches(file, model, samples, grid)
    tally = verify(reader, graph, folded, batch)
    notes = []
    if reader.dropped:
        notes.append("The closing TopK or ArgMax is left out: the model gives the scores.")
    if grid is not None:
        notes.append(
            "The file has no input quantizer: the model rounds its input to the nearest "
            f"{'pixel' if file.input_type == 'FLOAT32' else file.input_type} value."
        )
    return model, Report(len(batch), tally.codes, tally.differing, tuple(notes))


def _whole_batches(
    file: File, model: Model, samples: ArrayLike | None, grid: Decision | None = None
) -> Batch:
    """The samples, or else noise, repeated until they fill the file's last batch."""
    batch = (
        noise(model.input, _NOISE_SAMPLES, grid) if samples is None else as_batch(model, samples)
    )
    return np.resize(batch, (-(-len(batch) // file.batch) * file.batch, *batch.shape[1:]))


def _with_pixels(model: Model, preprocessing: Preprocessing | None) -> Model:
    """Refuse a preprocessing that does not fit the input, or that leaves the model blind."""
    if preprocessing == model.preprocessing:
        return model
    model = model.replace(preprocessing=preprocessing)
    images = np.zeros((2, *Layout.of(model.input).shape), np.uint8)
    images[1] = 255
    black, white = model.input.quantize(from_images(model, images))
    if np.array_equal(black, white):
        raise BitmillError(
            "with this pixel mapping, the file's input quantizer cannot tell black from white, so "
            "every image would get the same answer. Give the --pixel-scale, --mean and --std that "
            "it was trained with: its input is (pixel * scale - mean) / std."
        )
    return model
