"""Training: `fit` takes a network and data to an integer model."""

from bitmill.train.fitting import fit
from bitmill.train.recipe import Recipe, presets
from bitmill.train.result import DetectorResult, Result
from bitmill.train.weights import load_network

__all__ = ["DetectorResult", "Recipe", "Result", "fit", "load_network", "presets"]
