"""Training classifiers: `fit` takes a network and data to an integer model."""

from bitmill.train.fitting import fit
from bitmill.train.folder import load_network
from bitmill.train.recipe import Recipe, presets
from bitmill.train.result import Result

__all__ = ["Recipe", "Result", "fit", "load_network", "presets"]
