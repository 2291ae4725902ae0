"""Object detection with low-bit backbones: SSD300 and Faster R-CNN."""

from typing import TYPE_CHECKING

from bitmill.support import lazy

if TYPE_CHECKING:
    from bitmill.detection.boxes import Detections, Objects
    from bitmill.detection.decoding import Decoder
    from bitmill.detection.networks import convert
    from bitmill.detection.scoring import evaluate

__all__ = ["Decoder", "Detections", "Objects", "convert", "evaluate"]

__getattr__ = lazy.attributes(
    __name__,
    {
        "Decoder": ".decoding",
        "Detections": ".boxes",
        "Objects": ".boxes",
        "convert": ".networks",
        "evaluate": ".scoring",
    },
)
