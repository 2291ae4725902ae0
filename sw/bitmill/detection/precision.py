"""Average precision, as the PASCAL VOC 2007 challenge defines it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from bitmill.detection.boxes import Detections, Objects

MIN_OVERLAP = 0.5
# Three of these lie just above their tenth. Other evaluators' do too, and the figures must compare.
_RECALLS = np.arange(11) * 0.1


def average_precisions(images: Iterable[tuple[Detections, Objects]]) -> dict[int, float]:
    """Return the 11-point average precision of each class with an object not marked difficult."""
    rows, wanted = [], []
    for found, truth in images:
        hit, counted = _judge(found, truth)
        rows.append((found.labels[counted], found.scores[counted], hit[counted]))
        wanted.append(truth.labels[~truth.difficult])
    labels, scores, hits = map(np.concatenate, zip(*rows, strict=True))
    order = np.argsort(-scores, kind="stable")
    labels, hits = labels[order], hits[order]
    classes, counts = np.unique(np.concatenate(wanted), return_counts=True)
    return {
        int(label): _eleven_points(hits[labels == label], count)
        for label, count in zip(classes, counts, strict=True)
    }


def _judge(found: Detections, truth: Objects) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return which detections are right, and which count at all.

    Each goes to the object of its class that it overlaps most. An object's best-scored detection
    is right and its others are wrong, but those of a difficult object are neither.
    """
    hit = np.zeros(len(found.labels), bool)
    if not len(truth.labels):
        return hit, ~hit
    overlap = _overlaps(found, truth) * (found.labels[:, None] == truth.labels)
    nearest, matched = overlap.argmax(1), overlap.max(1) >= MIN_OVERLAP
    order = np.argsort(-found.scores, kind="stable")
    claims = order[matched[order]]
    hit[claims[np.unique(nearest[claims], return_index=True)[1]]] = True
    return hit, ~(matched & truth.difficult[nearest])


def _overlaps(found: Detections, truth: Objects) -> NDArray[np.float64]:
    a, b = found.corners[:, None].astype(np.float64), truth.corners[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    return shared / (sum((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b)) - shared)


def _eleven_points(hits: NDArray[np.bool_], objects: int) -> float:
    right = hits.cumsum()
    precision = right / np.arange(1, len(hits) + 1)
    return float(np.mean([precision[right / objects >= x].max(initial=0) for x in _RECALLS]))
