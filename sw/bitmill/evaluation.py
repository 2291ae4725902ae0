"""A classifier's accuracy or a regression's error, on labelled data."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import batches, inputs, plugins
from bitmill.classes import class_numbers
from bitmill.data import Dataset, Source, Split, image_folders, load_framed
from bitmill.data.splits import Labels, Part, Rules
from bitmill.engine import Engine
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.prediction import Progress, class_count, each_output
from bitmill.support.arguments import checked

Scored = Iterator[tuple[NDArray[np.float32], NDArray[Any]]]
"""Batches of a model's first output, with a row for each sample, and their labels."""


@dataclass(frozen=True)
class Evaluation:
    """A classifier's scores."""

    accuracy: float
    """The top-1 accuracy, from 0 to 1. Of equal scores, the first is the prediction."""
    top5: float
    samples: int
    notes: tuple[str, ...]
    """What was done to the data that its owner might not expect."""

    def __str__(self) -> str:
        figures = f"Accuracy {self.accuracy:.2%} (top-5 {self.top5:.2%})"
        return "\n".join([f"{figures} on {self.samples:,} samples.", *self.notes])


@dataclass(frozen=True)
class RegressionEvaluation:
    """A regression's errors, in the targets' own unit, over all samples and targets."""

    rmse: float
    """The root of the mean squared error."""
    mae: float
    """The mean absolute error."""
    samples: int
    notes: tuple[str, ...]

    def __str__(self) -> str:
        figures = f"RMS error {self.rmse:.4g} (mean absolute error {self.mae:.4g})"
        return "\n".join([f"{figures} on {self.samples:,} samples.", *self.notes])


@checked
def evaluate(
    engine: Engine,
    data: Dataset | Source,
    *,
    split: Part | None = "test",
    samples: int | None = None,
    progress: Progress | None = None,
) -> Evaluation | RegressionEvaluation:
    """Score `engine` on one split of `data`, or on both if `split` is None, a batch at a time.

    `data` is anything that `bitmill.data.load` takes or gives. `samples` scores a fixed random
    choice of that many. Float targets give a `RegressionEvaluation`, and a detector what
    `bitmill.detection.evaluate` gives.
    """
    model = engine.model
    if model.detector:
        return plugins.detection("evaluate")(
            engine, data, split=split, samples=samples, progress=progress
        )
    data = load_framed(data, inputs.framing(model), rules_of(model))
    splits, notes = choose_splits(model, data, split)
    if not _fits_as_saved(model, splits[0]) and splits[0].stored_shape:
        stored, shape = splits[0].stored_shape, splits[0].shape
        notes += [f"Images of shape {stored} were brought to the model's {shape}."] * (
            stored != shape
        )
    scored = _scored(engine, data.name, splits, samples, progress)
    if model.regression or not data.classes:
        return _errors(model, data, scored, notes)
    count = class_count(model)
    if count is None:
        raise BitmillError(
            f"the model's output has shape {model.outputs[0].source_shape}, which is not a score "
            "for each of several classes. Use `bitmill run -o` to get its outputs."
        )
    used = np.unique(np.concatenate([part.labels for part in splits]))
    numbers, matching = class_numbers(model, count, data, used)
    rank = np.concatenate([_ranks(scores, numbers[labels]) for scores, labels in scored])
    top1, top5 = (float((rank < top).mean()) for top in (1, 5))
    return Evaluation(top1, top5, len(rank), (*matching, *notes))


def _errors(model: Model, data: Dataset, scored: Scored, notes: list[str]) -> RegressionEvaluation:
    if model.classes or not data.numbered:
        kinds = ("a classifier", "float targets") if model.classes else ("a regression", "names")
        raise BitmillError(
            f"the model is {kinds[0]}, and '{data.name}' is labelled with {kinds[1]}. Give classes "
            "as integers or names, and a regression's targets as floats."
        )
    differences = []
    for outputs, labels in scored:
        targets = labels.reshape(len(labels), -1)
        if targets.shape != outputs.shape:
            raise BitmillError(
                f"the model gives {outputs.shape[1]} value(s) a sample, and '{data.name}' has "
                f"{targets.shape[1]} float target(s). If those are classes, save them as integers."
            )
        differences.append(outputs.astype(np.float64) - targets)
    error = np.concatenate(differences)
    rmse, mae = float(np.sqrt(np.square(error).mean())), float(np.abs(error).mean())
    return RegressionEvaluation(rmse, mae, len(error), tuple(notes))


def _scored(
    engine: Engine, name: str, splits: list[Split], samples: int | None, progress: Progress | None
) -> Scored:
    model = engine.model
    chosen, size = choose(sum(map(len, splits)), samples), inputs.batch_size(model)
    done = offset = 0
    for part in splits:
        indices = chosen[(chosen >= offset) & (chosen < offset + len(part))] - offset
        offset += len(part)
        as_saved = _fits_as_saved(model, part)
        for start in range(0, len(indices), size):
            some = indices[start : start + size]
            with inputs.naming(name):
                if as_saved or not part.pictures:
                    batch = batches.as_batch(model, part.saved(some))
                else:
                    batch = batches.from_images(model, part.read(some))
            yield each_output(engine(batch))[0].reshape(len(some), -1), part.labels[some]
            done += len(some)
            if progress:
                progress(done, len(chosen))


def _fits_as_saved(model: Model, part: Split) -> bool:
    """Return whether an engine takes an array's samples as they are.

    It then decides their layout.
    """
    return part.stored_shape is not None and batches.fits(model, part.saved(slice(0)).shape[1:])


def choose(count: int, samples: int | None) -> Labels:
    """Choose `samples` of `count` indices, or all, at random but always alike, and in order."""
    if samples is not None and samples < 1:
        raise BitmillError(f"cannot evaluate {samples} samples. Ask for at least 1.")
    return np.sort(np.random.default_rng(0).permutation(count)[:samples])


def rules_of(model: Model) -> Rules:
    """Return the rules that hold out what a model's training did. Version 1 left `split` unset."""
    return Rules(ranked=model.split is None)


def choose_splits(model: Model, data: Dataset, split: Part | None) -> tuple[list[Split], list[str]]:
    """Return the splits to score, and a note if the data has no test split of its own."""
    if not (data.held_out and split == "test"):
        return data.splits(split), []
    path, lacking = Path(data.name), f"'{data.name}' has no test split"
    if model.split != "held-out" and path.is_dir() and image_folders.is_training_part(path):
        parent = path.resolve().parent
        note = f"These are training images. For the test images, give '{parent}'."
        return data.splits(None), [note]
    if model.split == "given":
        return data.splits(None), [f"{lacking}, so all of it was scored."]
    note = (
        f"{lacking}, so this is the fifth that training holds out. --split all scores everything."
    )
    return data.splits(split), [note]


def _ranks(scores: np.ndarray, truth: Labels) -> Labels:
    """Return how many classes come before the true one."""
    own = np.take_along_axis(scores, truth[:, None], axis=1)
    earlier = np.arange(scores.shape[1]) < truth[:, None]
    return np.where(earlier, scores >= own, scores > own).sum(axis=1)
