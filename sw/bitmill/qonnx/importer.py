"""From an ONNX file to an integer model that has been checked against that file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from bitmill.batches import Batch, Layout, as_batch, from_images
from bitmill.errors import BitmillError
from bitmill.fold import Folded, Graph, NeedsCalibration, blame, build, fold, fold_calibrated
from bitmill.fold.entry import pixel_grid
from bitmill.fold.samples import check_samples
from bitmill.model import Model, Preprocessing, Threshold
from bitmill.qonnx import origin
from bitmill.qonnx.executor import Executor
from bitmill.qonnx.file import PRODUCER, File, read
from bitmill.qonnx.graph_reader import Reader
from bitmill.qonnx.samples import Calibration, calibration_batch, noise, on_grid
from bitmill.qonnx.verify import verify, verify_outputs
from bitmill.support.arguments import checked

_MANY_BITS = 7
_SLOW_SHARE = 0.05


@dataclass(frozen=True)
class Report:
    """What an import rounded, and what the comparison with its file found."""

    samples: int
    """How many inputs the figures rest on. None of them set a calibrated range."""
    codes: int = 0
    """How many quantized values were compared, if nothing was rounded."""
    differing: int = 0
    """Those that differ by one, where the file's float is within rounding of a threshold."""
    notes: tuple[str, ...] = ()
    """The ways in which the model takes or gives something other than the file does."""
    rounded_weights: tuple[str, ...] = ()
    """The nodes whose weights were rounded to 8 bits."""
    rounded_tensors: dict[str, int] = field(default_factory=dict)
    """The layers whose results were rounded on a calibrated range, and to how many bits."""
    agreement: float | None = None
    """After rounding, the share of samples whose first output is largest where the file's is."""
    error: float | None = None
    """After rounding, the outputs' relative root-mean-square difference from the file's."""
    saturation: dict[str, float] = field(default_factory=dict)
    """For each layer with a calibrated range, the share of its values that reach the limit."""

    @property
    def exact(self) -> bool:
        return not self.differing and self.error is None

    @property
    def differing_share(self) -> float:
        return self.differing / max(self.codes, 1)


@checked
def load(
    path: str | Path,
    *,
    preprocessing: Preprocessing | None = None,
    calibration: Calibration | None = None,
    size: Sequence[int] = (),
) -> Model:
    """Return the integer model of an ONNX or QONNX file. It takes the same array as the file does.

    With `preprocessing`, which says how pixels become that array, it takes images too. Without
    `calibration` the model is exact, or the file is refused. With it, whatever cannot be both exact
    and fast is rounded. It is a batch of real inputs, or what `bitmill import --calibration` takes.
    `size` fixes the input's free axes, other than the batch.
    """
    return load_with_report(path, preprocessing=preprocessing, calibration=calibration, size=size)[
        0
    ]


@checked
def load_with_report(
    path: str | Path,
    *,
    preprocessing: Preprocessing | None = None,
    samples: ArrayLike | None = None,
    calibration: Calibration | None = None,
    size: Sequence[int] = (),
) -> tuple[Model, Report]:
    """Return what `load` does, and what its check found: on `samples`, or else on noise or held-out
    calibration.
    """
    file = read(path, size)
    if (model := origin.model_of(file)) is not None:
        return _exported(file, _with_pixels(model, preprocessing or model.preprocessing), samples)
    if file.producer == PRODUCER and any(node.op_type == "Floor" for node in file.nodes):
        raise BitmillError(
            f"`bitmill export` wrote '{path}', but it lacks the model that exports carry, or its "
            "graph has been changed, and fixed-point arithmetic cannot be read back without that. "
            "Export the .bml file again, and change the network before it is converted."
        )
    reader = Reader(file)
    graph, batch = _graph(reader, rounds=False), None
    if calibration is not None:
        batch = calibration_batch(calibration, graph, preprocessing)
        check_samples(reader.context.builder.input, batch, preprocessing)
    try:
        folded = _fold_exactly(reader, graph, preprocessing)
        if batch is None or not _is_slow(folded.model):
            return _verified(reader, graph, folded, preprocessing, samples)
    except NeedsCalibration as refusal:
        if batch is None:
            raise NeedsCalibration(
                f"{refusal}\nTo round instead, give real inputs with --calibration, or "
                "calibration= in Python."
            ) from None
    return _rounded(reader, batch, preprocessing, samples)


def _graph(reader: Reader, rounds: bool) -> Graph:
    with blame("the network in", str(reader.file.path)):
        return build("node", reader.file.shape, partial(reader.describe, rounds=rounds))


def _exported(file: File, model: Model, samples: ArrayLike | None) -> tuple[Model, Report]:
    batch = noise(model) if samples is None else as_batch(model, samples)
    note = "`bitmill export` wrote this file: this is the model that it was exported from."
    return model, Report(len(batch), verify_outputs(Executor(file), model, batch), notes=(note,))


def _fold_exactly(reader: Reader, graph: Graph, preprocessing: Preprocessing | None) -> Folded:
    reader.require_integer_weights()
    if preprocessing is not None:
        graph.pixels = pixel_grid(preprocessing, reader.context.builder.input)
    return fold(graph)


def _is_slow(model: Model) -> bool:
    """Return whether much of an exact model takes many thresholds, where rounding takes affines."""
    sizes = {layer.name: model.types[layer.name].size for layer in model.layers}
    slow = (
        sizes[layer.name]
        for layer in model.layers
        if isinstance(layer.quantize, Threshold) and layer.quantize.encoding.bits >= _MANY_BITS
    )
    return sum(slow) > _SLOW_SHARE * sum(sizes.values())


def _verified(
    reader: Reader,
    graph: Graph,
    folded: Folded,
    preprocessing: Preprocessing | None,
    samples: ArrayLike | None,
) -> tuple[Model, Report]:
    model, notes = _finished(folded, preprocessing), _notes(reader)
    batch = noise(model) if samples is None else as_batch(model, samples)
    entry = next(d for d in folded.decisions if d.op is folded.model.input)
    if reader.site(entry.node) is None:
        batch, kind = on_grid(model.input, entry, batch), reader.file.input_type
        notes += (
            "The file has no input quantizer: the model rounds its input to the nearest "
            f"{'pixel' if entry.node.key is graph.nodes[0].key else kind} value.",
        )
    if _is_slow(folded.model):
        notes += ("With --calibration, its 8-bit layers would be rounded, and run much faster.",)
    tally = verify(reader, graph, folded, batch)
    return model, Report(len(batch), tally.codes, tally.differing, notes)


def _rounded(
    reader: Reader, batch: Batch, preprocessing: Preprocessing | None, samples: ArrayLike | None
) -> tuple[Model, Report]:
    graph = _graph(reader, rounds=True)
    held_out = None if samples is None else calibration_batch(samples, graph, preprocessing)
    folded, found = fold_calibrated(
        graph, reader.context.builder.input, reader.run, batch, preprocessing, held_out
    )
    notes = _notes(reader)
    if found.constant:
        notes += ("The model gave every sample the same output: is the network trained?",)
    return _finished(folded, preprocessing), Report(
        found.samples,
        notes=notes,
        rounded_weights=found.plain_layers,
        rounded_tensors=found.rounded,
        agreement=found.agreement,
        error=found.error,
        saturation=found.saturation,
    )


def _notes(reader: Reader) -> tuple[str, ...]:
    note = "The closing TopK or ArgMax is left out: the model gives the scores."
    return (note,) if reader.dropped else ()


def _finished(folded: Folded, preprocessing: Preprocessing | None) -> Model:
    # As for a converted network, `eval` then holds out what `bitmill.data.load` does.
    return _with_pixels(folded.model.replace(split="held-out"), preprocessing)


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
