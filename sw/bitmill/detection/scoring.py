"""A detector's mean average precision on annotated photos."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bitmill import batches, inputs
from bitmill.classes import find_names
from bitmill.data import Dataset, images
from bitmill.data.splits import Part
from bitmill.detection import voc
from bitmill.detection.boxes import Detections, Size
from bitmill.detection.decoding import Decoder
from bitmill.detection.precision import average_precisions
from bitmill.engine import Engine
from bitmill.errors import BitmillError
from bitmill.evaluation import choose, choose_splits, rules_of
from bitmill.prediction import Progress, each_output
from bitmill.support.arguments import checked


@dataclass(frozen=True)
class Scores:
    map: float
    """The mean of `average_precision`, from 0 to 1."""
    average_precision: dict[str, float]
    """The score of each class that has an object which is not marked difficult."""
    samples: int
    notes: tuple[str, ...] = ()


@checked
def evaluate(
    engine: Engine,
    data: Dataset | str | Path,
    *,
    split: Part | None = "test",
    samples: int | None = None,
    progress: Progress | None = None,
) -> Scores:
    """Score a detector on a folder in VOC layout, as `bitmill.evaluation.evaluate` asks."""
    model = engine.model
    decoder = Decoder(model)
    channels, height, width = model.input.shape
    if not isinstance(data, Dataset):
        data = voc.load(data, (height, width), rules=rules_of(model))
    else:
        data = data.under(rules_of(model))
    splits, on_splits = choose_splits(model, data, split)
    annotated = [part for part in splits if isinstance(part, voc.PhotoSplit)]
    if len(annotated) < len(splits):
        raise BitmillError(f"'{data.name}' has no boxes. Give a folder in VOC layout.")
    photos = [photo for part in annotated for photo in part.photos]
    photos = [photos[index] for index in choose(len(photos), samples)]
    numbers, notes = _data_numbers(model.classes or (), data)

    def detections() -> Iterator[Detections]:
        size = inputs.batch_size(model)
        for start in range(0, len(photos), size):
            paths = [photo.path for photo in photos[start : start + size]]
            batch = batches.from_images(model, images.read(paths, (height, width, channels)))
            for found in decoder(each_output(engine(batch))):
                yield replace(found, labels=numbers[found.labels])
            if progress:
                progress(start + len(paths), len(photos))

    scores = score(detections(), photos, (height, width), data.classes)
    return replace(scores, notes=(*notes, *on_splits))


def score(
    detections: Iterable[Detections], photos: Sequence[voc.Photo], size: Size, names: Sequence[str]
) -> Scores:
    """Judge each photo's detections, which were made on a copy stretched to `size`."""
    precisions = average_precisions(
        (found.stretched(size, photo.size), photo.objects)
        for found, photo in zip(detections, photos, strict=True)
    )
    if not precisions:
        raise BitmillError(
            "the images to score have no object that is not difficult. Score more images."
        )
    named = {names[label]: value for label, value in precisions.items()}
    return Scores(statistics.fmean(named.values()), named, len(photos))


def _data_numbers(known: Sequence[str], data: Dataset) -> tuple[np.ndarray, list[str]]:
    """Return the data's number for each of the model's classes, or -1, and a note on the rest."""
    places = find_names(known, data.classes)
    unknown = [name for number, name in enumerate(data.classes) if number not in places]
    if len(unknown) == len(data.classes):
        raise BitmillError(
            f"no class of '{data.name}' ({', '.join(data.classes)}) is among the model's "
            f"({', '.join(known)}). Name the objects as the model does."
        )
    note = f"The model lacks these classes, which score 0: {', '.join(unknown)}."
    return np.array([-1 if place is None else place for place in places]), [note] * bool(unknown)
