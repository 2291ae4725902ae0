"""Labelled samples, from a data set's name, an ``.npz``, a folder, arrays or a torch Dataset."""

from typing import TYPE_CHECKING

from bitmill.support import lazy

if TYPE_CHECKING:
    from bitmill.data.images import Framing
    from bitmill.data.loading import NAMES, Source, load, load_framed
    from bitmill.data.splits import Dataset, Split

__all__ = ["NAMES", "Dataset", "Framing", "Source", "Split", "load", "load_framed"]

__getattr__ = lazy.attributes(
    __name__,
    {"Dataset": ".splits", "Framing": ".images", "Split": ".splits"}
    | dict.fromkeys(("NAMES", "Source", "load", "load_framed"), ".loading"),
)
