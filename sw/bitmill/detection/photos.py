"""A detector's outputs as predictions, in the pixels of the photos that they came from."""

from collections.abc import Sequence
from typing import Any

from bitmill.data import images
from bitmill.detection.decoding import Decoder
from bitmill.inputs import Inputs
from bitmill.prediction import Prediction, Reader


def box_reader(inputs: Inputs, min_score: float) -> Reader:
    """Return how `bitmill.prediction.predict` reads a detector's outputs for these inputs."""
    model = inputs.model
    decoder, labels = Decoder(model, min_score), model.classes or ()

    def read(first: int, outputs: Sequence[Any]) -> list[Prediction]:
        predictions = []
        for sample, found in enumerate(decoder(outputs), first):
            if photo := inputs.files[sample]:
                found = found.stretched(model.input.shape[1:], images.size(photo))
            corners = found.corners.astype(float).round(2).tolist()
            rows = zip(found.labels.tolist(), found.scores.tolist(), corners, strict=True)
            name = inputs.names[sample]
            predictions += [Prediction(name, i, labels[i], p, tuple(box)) for i, p, box in rows]
        return predictions

    return read
