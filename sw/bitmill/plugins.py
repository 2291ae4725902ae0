"""How detection plugs into the zoo, training, evaluation and prediction, which never import it.

Each of those asks here for a part by its name, and only when it meets a detector. So a program
that has none never loads torchvision.
"""

import pkgutil
from typing import Any, Literal

Part = Literal["build", "open_job", "evaluate", "read_boxes", "plan_pictures"]

_DETECTION: dict[Part, str] = {
    "build": "bitmill.detection.networks:build",
    "open_job": "bitmill.detection.detector_job:open_job",
    "evaluate": "bitmill.detection.scoring:evaluate",
    "read_boxes": "bitmill.detection.photos:box_reader",
    "plan_pictures": "bitmill.detection.drawing:Pictures",
}


def detection(part: Part) -> Any:
    """Return one of the functions that detection provides."""
    return pkgutil.resolve_name(_DETECTION[part])
