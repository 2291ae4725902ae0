"""A classifier's accuracy on labelled data."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitmill import inputs
from bitmill.arguments import checked
from bitmill.data import Dataset, load_framed
from bitmill.data.splits import Labels, Part
from bitmill.engine import Engine
from bitmill.errors import BitmillError
from bitmill.model import Model
from bitmill.prediction import Progress, class_count, each_output

_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Evaluation:
    """A classifier's scores."""

    accuracy: float
    """From 0 to 1. Of equal scores, the first is the prediction."""
    top5: float
    samples: int
    notes: tuple[str, ...]
    """What was done to the data that its owner might not expect."""


@checked
def evaluate(
    engine: Engine,
    data: Dataset | str | Path,
    *,
    split: Part | None = "test",
    samples: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Score `engine` on one split of `data`, or on both if `split` is None, a batch at a time.

    `data` is anything that `bitmill.data.load` takes or gives. `samples` scores a fixed random
    choice of that many.
    """
    model = engine.model
    if model.detector:
        raise BitmillError("the model is a detector. Score it with bitmill.detection.evaluate.")
    count = class_count(model)
    if count is None:
        raise BitmillError(
            f"the model's output has shape {model.outputs[0].source_shape}, which is not a score "
            "for each of several classes. Use `bitmill run -o` to get its outputs."
        )
    if not isinstance(data, Dataset):
        data = load_framed(data, inputs.framing(model))
    splits = data.splits(split)
    labels = np.concatenate([part.labels for part in splits])
    numbers, notes = _class_numbers(model, count, data, np.unique(labels))
    notes += split_notes(data, split)
    if (stored := splits[0].stored_shape) not in (None, splits[0].shape):
        notes.append(f"Images of shape {stored} were brought to the model's {splits[0].shape}.")

    chosen = choose(len(labels), samples)
    size = inputs.batch_size(model)
    ranks: list[Labels] = []
    done = offset = 0
    for part in splits:
        indices = chosen[(chosen >= offset) & (chosen < offset + len(part))] - offset
        offset += len(part)
        for start in range(0, len(indices), size):
            some = indices[start : start + size]
            scores = each_output(engine(inputs.convert(model, part.read(some), data.name)))[0]
            ranks.append(_ranks(scores.reshape(-1, count), numbers[part.labels[some]]))
            done += len(some)
            if progress:
                progress(done, len(chosen))
    rank = np.concatenate(ranks)
    return Evaluation(float((rank == 0).mean()), float((rank < 5).mean()), done, tuple(notes))


def choose(count: int, samples: int | None) -> Labels:
    """The indices of a fixed random choice of `samples` among `count`, or of all, in order."""
    if samples is not None and samples < 1:
        raise BitmillError(f"cannot evaluate {samples} samples. Ask for at least 1.")
    return np.sort(np.random.default_rng(0).permutation(count)[:samples])


def split_notes(data: Dataset, split: Part | None) -> list[str]:
    note = (
        f"'{data.name}' has no test split, so this is the fifth that training holds out. "
        "--split all scores everything."
    )
    return [note] * (data.held_out and split == "test")


def _ranks(scores: np.ndarray, truth: Labels) -> Labels:
    """How many classes come before the true one."""
    own = np.take_along_axis(scores, truth[:, None], axis=1)
    earlier = np.arange(scores.shape[1]) < truth[:, None]
    return np.where(earlier, scores >= own, scores > own).sum(axis=1)


def _class_numbers(
    model: Model, count: int, data: Dataset, used: Labels
) -> tuple[Labels, list[str]]:
    """The model's number for each of the data's classes, and notes on how they were matched."""
    known = (model.classes or ())[:count]
    names = [data.classes[label] for label in used]
    numbers = np.arange(len(data.classes))
    if known == data.classes:
        return numbers, []
    found = find_names(names, known)
    notes = []
    if None in found:
        numerals = all(name.isdecimal() for name in names)
        if data.numbered:
            guess = used.tolist()
        elif numerals:
            guess = [int(name) for name in names]
        elif not known and len(data.classes) == count:
            guess = used.tolist()
            notes.append("The model has no class names, so the data's were taken in sorted order.")
        else:
            raise _unmatched(data, names[found.index(None)], known, count)
        for name, by_name, by_number in zip(names, found, guess, strict=True):
            if by_number >= count or by_name not in (None, by_number):
                unknown = name if by_name is None else names[found.index(None)]
                raise _unmatched(data, unknown, known, count)
        found = list(guess)
    numbers[used] = np.array(found)
    return numbers, notes


def find_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Each name's place in `known`: as it is spelt, or else whatever its case and spacing."""
    exact = {name: number for number, name in enumerate(known)}
    loose: dict[str, int | None] = {}
    for number, name in enumerate(map(_plain, known)):
        loose[name] = None if name in loose else number
    return [exact.get(name, loose.get(_plain(name))) for name in names]


def _plain(name: str) -> str:
    return re.sub(r"[\s_/-]", "", unicodedata.normalize("NFC", name).casefold())


def _unmatched(data: Dataset, name: str, known: Sequence[str], count: int) -> BitmillError:
    shown = ", ".join(known[:_NAMES_SHOWN]) + ", …" * (len(known) > _NAMES_SHOWN)
    return BitmillError(
        f"'{data.name}' has a class '{name}', which is not among the model's {count}"
        f"{f' ({shown})' if known else ''}. Name the classes as the model does, or by their "
        f"numbers from 0 to {count - 1}."
    )
