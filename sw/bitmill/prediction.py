"""Running a model on files, and reading its output as classes or boxes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import plugins
from bitmill.engine import Engine, Result
from bitmill.errors import BitmillError
from bitmill.inputs import Inputs, Paths
from bitmill.model import Model
from bitmill.support import files
from bitmill.support.arguments import checked

MIN_SCORE = 0.5

Progress = Callable[[int, int], None]
"""A function that is told how many samples are done, and how many there are."""


@dataclass(frozen=True)
class Prediction:
    """A sample's class, or one of its boxes."""

    input: str
    index: int
    """The class: the first of the largest outputs."""
    label: str
    score: float
    """The output for that class, as the source network gives it, or a box's probability."""
    box: tuple[float, float, float, float] | None = None
    """Left, top, right and bottom, in the pixels of the upright photo."""


Reader = Callable[[int, Sequence[NDArray[np.float32]]], list[Prediction]]
"""A function that makes predictions from a batch's first sample number and its outputs."""


@dataclass(frozen=True)
class Results:
    """What `predict` found."""

    outputs: tuple[NDArray[np.float32], ...]
    """One array for each of the model's outputs, with a row for each sample, if they were kept."""
    predictions: list[Prediction]
    """A classifier has one for each sample, and a detector one for each box."""

    @property
    def values(self) -> NDArray[np.float32]:
        """The first output, with a row for each sample: a regression's estimates."""
        return self.outputs[0].reshape(len(self.outputs[0]), -1)

    @checked
    def save(self, path: str | Path) -> None:
        """Write an ``.npy``, or an ``.npz`` of ``arr_0``, ``arr_1``, … if `path` ends so."""
        if not self.outputs:
            raise BitmillError("the outputs were not kept. Predict with keep_outputs=True.")
        _check_output(Path(path), len(self.outputs))
        with files.atomic(path) as scratch, scratch.open("wb") as file:
            if scratch.suffix.lower() == ".npz":
                np.savez(file, *self.outputs)
            else:
                np.save(file, self.outputs[0])


def _check_output(path: Path, outputs: int) -> None:
    """Refuse a path that cannot hold a model's outputs."""
    files.check_place(path)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise BitmillError(
            f"outputs are saved as NumPy arrays, so '{path}' must end in .npy or .npz. For the "
            "predictions as text, use --json."
        )
    if outputs > 1 and path.suffix.lower() != ".npz":
        raise BitmillError(f"the model has {outputs} outputs, so '{path}' must end in .npz.")


def class_count(model: Model) -> int | None:
    """Return how many classes the model's first output scores, or None if it scores none."""
    shape = model.outputs[0].source_shape
    count = math.prod(shape)
    return count if count > 1 and count in shape and not model.regression else None


def each_output(result: Result) -> tuple[NDArray[np.float32], ...]:
    return result if isinstance(result, tuple) else (result,)


@checked
def predict(
    engine: Engine,
    paths: Paths | Inputs,
    progress: Progress | None = None,
    *,
    min_score: float = MIN_SCORE,
    keep_outputs: bool = True,
) -> Results:
    """Run `engine` on image files, folders of them and ``.npy`` batches.

    A detector gives the boxes that score above `min_score`.
    """
    model = engine.model
    inputs = paths if isinstance(paths, Inputs) else Inputs(model, paths)
    read = (
        plugins.detection("read_boxes")(inputs, min_score)
        if model.detector
        else _class_reader(inputs)
    )
    kept = model.outputs if keep_outputs else ()
    outputs = tuple(np.empty((len(inputs), *o.source_shape), np.float32) for o in kept)
    predictions: list[Prediction] = []
    done = 0
    for batch in inputs:
        parts = each_output(engine(batch))
        for whole, part in zip(outputs, parts, strict=False):
            whole[done : done + len(batch)] = part
        predictions += read(done, parts)
        done += len(batch)
        if progress:
            progress(done, len(inputs))
    return Results(outputs, predictions)


class Request:
    """A call of `predict`, and the files to write from it.

    Making it checks all of them, which should come before an engine that is slow to start.
    """

    def __init__(
        self,
        model: Model,
        paths: Paths,
        output: Path | None = None,
        draw: Path | None = None,
        min_score: float | None = None,
        force: bool = False,
    ) -> None:
        if not model.detector and (draw or min_score is not None):
            raise BitmillError("the model is not a detector. Leave --draw and --min-score out.")
        if output:
            _check_output(output, len(model.outputs))
            files.refuse_overwrite(output, force=force)
        self.inputs, self.output = Inputs(model, paths), output
        self.min_score = MIN_SCORE if min_score is None else min_score
        self.shapes = [(len(self.inputs), *edge.source_shape) for edge in model.outputs]
        self.pictures: Any = None
        if draw:
            self.pictures = plugins.detection("plan_pictures")(self.inputs, draw, force)

    def run(self, engine: Engine, progress: Progress | None = None) -> Results:
        keep = bool(self.output or engine.model.regression)
        results = predict(
            engine, self.inputs, progress, min_score=self.min_score, keep_outputs=keep
        )
        if self.output:
            results.save(self.output)
        if self.pictures:
            self.pictures.save(results.predictions)
        return results


def _class_reader(inputs: Inputs) -> Reader:
    labels = dict(enumerate(inputs.model.classes or ()))

    def read(first: int, outputs: Sequence[NDArray[np.float32]]) -> list[Prediction]:
        if not class_count(inputs.model):
            return []
        scores = outputs[0].reshape(len(outputs[0]), -1)
        names = inputs.names[first : first + len(scores)]
        best = zip(names, scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
        return [Prediction(name, i, labels.get(i, str(i)), score) for name, i, score in best]

    return read
