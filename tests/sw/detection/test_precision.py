import numpy as np
import pytest

from bitmill.detection import Detections, Objects
from bitmill.detection.precision import average_precisions


def cell(number):
    return [20 * number, 0, 20 * number + 10, 10]


def image(found, objects, difficult=(), labels=None):
    """`found` holds a box and a score each. Everything is of class 0, unless `labels` says not."""
    boxes = np.array([box for box, _ in found], float).reshape(-1, 4)
    scores = np.array([score for _, score in found])
    hard = np.isin(np.arange(len(objects)), difficult)
    return (
        Detections(boxes, np.array(labels or [0] * len(found), np.int64), scores),
        Objects(np.array(objects, float).reshape(-1, 4), np.zeros(len(objects), np.int64), hard),
    )


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([image([(cell(0), 0.9)], [cell(0)])], 1),
        ([image([], [cell(0)])], 0),
        ([image([(cell(0), 0.9)], [cell(0)], labels=[1])], 0),
        # Recall stops at a half: six of the eleven points.
        ([image([(cell(0), 0.9)], [cell(0), cell(1)])], 6 / 11),
        # A second box on one object is wrong, whichever is listed first.
        (
            [image([(cell(0), 0.8), (cell(0), 0.9), (cell(1), 0.7)], [cell(0), cell(1)])],
            (6 + 5 * 2 / 3) / 11,
        ),
        # Scores are ranked across images.
        ([image([(cell(0), 0.5)], [cell(0)]), image([(cell(0), 0.6)], [])], 1 / 2),
        # A difficult object need not be found, and may be found twice.
        ([image([(cell(0), 0.5)], [cell(0), cell(1)], [1])], 1),
        ([image([(cell(1), 0.9), (cell(1), 0.8), (cell(0), 0.5)], [cell(0), cell(1)], [1])], 1),
        # A box goes to its nearest object even if that is taken and another would do.
        ([image([(cell(0), 0.9), (cell(0), 0.8)], [cell(0), [0, 0, 11, 10]])], 6 / 11),
        ([image([([0, 0, 10, 5], 0.9)], [cell(0)])], 1),
        ([image([([0, 0, 10, 4.99], 0.9)], [cell(0)])], 0),
        # As in mmeval, 3 of 10 falls short of 3 × 0.1.
        ([image([(cell(n), 0.9) for n in range(3)], [cell(n) for n in range(10)])], 3 / 11),
    ],
)
def test_cases_worked_out_on_paper(images, expected):
    assert average_precisions(images) == {0: pytest.approx(expected)}


def test_a_class_with_only_difficult_objects_has_no_precision():
    assert average_precisions([image([(cell(0), 0.9)], [cell(0)], [0])]) == {}


def crowded_images():
    rng = np.random.default_rng(0)
    for _ in range(60):
        count = rng.integers(1, 7)
        origins = rng.integers(0, 40, (count, 2))
        corners = np.hstack([origins, origins + rng.integers(15, 50, (count, 2))]).astype(float)
        labels = rng.integers(0, 3, count)
        near = rng.integers(0, count, 8)
        guessed = np.where(rng.random(8) < 0.85, labels[near], rng.integers(0, 3, 8))
        yield (
            Detections(corners[near] + rng.normal(0, 3, (8, 4)), guessed, rng.random(8)),
            Objects(corners, labels, rng.random(count) < 0.2),
        )


def test_agrees_with_what_mmeval_gave_for_the_same_boxes():
    # mmeval 0.2.1: VOCMeanAP(eval_mode="11points"), with difficult objects as bboxes_ignore.
    recorded = {0: 0.5833425, 1: 0.5199544, 2: 0.4528851}
    assert average_precisions(crowded_images()) == pytest.approx(recorded, abs=1e-6)
