"""Running a model on files, and reading its output as classes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bitmill import files
from bitmill.engine import Engine, Result
from bitmill.errors import BitmillError
from bitmill.inputs import Inputs, Paths
from bitmill.model import Model

Progress = Callable[[int, int], None]
"""Told how many samples are done, and how many there are."""


@dataclass(frozen=True)
class Prediction:
    input: str
    index: int
    """The class: the first of the largest outputs."""
    label: str
    score: float
    """The output for that class, as the source network gives it."""


@dataclass(frozen=True)
class Results:
    outputs: tuple[NDArray[np.float32], ...]
    """One array for each of the model's outputs, with a row for each sample."""
    predictions: list[Prediction]
    """Empty unless the model is a classifier."""

    def save(self, path: str | Path) -> None:
        """Write an ``.npy``, or an ``.npz`` of ``arr_0``, ``arr_1``, … if `path` ends so."""
        check_output(Path(path), len(self.outputs))
        with files.atomic(path) as scratch, scratch.open("wb") as file:
            if scratch.suffix.lower() == ".npz":
                np.savez(file, *self.outputs)
            else:
                np.save(file, self.outputs[0])


def check_output(path: Path, outputs: int) -> None:
    """Refuse a path that cannot hold a model's outputs."""
    if path.is_dir():
        raise BitmillError(f"'{path}' is a folder. Name a file for the outputs, such as out.npy.")
    if outputs > 1 and path.suffix.lower() != ".npz":
        raise BitmillError(f"the model has {outputs} outputs, so '{path}' must end in .npz.")


def class_count(model: Model) -> int | None:
    """How many classes the model's first output scores, or None if it is not such a vector."""
    shape = model.outputs[0].source_shape
    count = math.prod(shape)
    return count if count > 1 and count in shape else None


def each_output(result: Result) -> tuple[NDArray[np.float32], ...]:
    return result if isinstance(result, tuple) else (result,)


def predict(engine: Engine, paths: Paths, progress: Progress | None = None) -> Results:
    """Run `engine` on image files, folders of them and ``.npy`` batches."""
    model = engine.model
    inputs = Inputs(model, paths)
    outputs = tuple(np.empty((len(inputs), *o.source_shape), np.float32) for o in model.outputs)
    done = 0
    for batch in inputs:
        for whole, part in zip(outputs, each_output(engine(batch)), strict=True):
            whole[done : done + len(batch)] = part
        done += len(batch)
        if progress:
            progress(done, len(inputs))
    if class_count(model) is None:
        return Results(outputs, [])
    scores = outputs[0].reshape(len(inputs), -1)
    labels = dict(enumerate(model.classes or ()))
    best = zip(inputs.names, scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
    return Results(
        outputs, [Prediction(name, i, labels.get(i, str(i)), score) for name, i, score in best]
    )
