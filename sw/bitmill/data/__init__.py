"""Labelled images, from a data set's name, an ``.npz`` or a folder of images."""

from bitmill.data.images import Framing
from bitmill.data.sources import NAMES, load, load_framed
from bitmill.data.splits import Dataset, Split

__all__ = ["NAMES", "Dataset", "Framing", "Split", "load", "load_framed"]
