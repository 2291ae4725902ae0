"""Training: `fit` takes a network and data to an integer model."""

from bitmill.train.fitting import fit
from bitmill.train.recipe import Recipe, presets
from bitmill.train.restoring import load_network
from bitmill.train.result import DetectorResult, RegressionResult, Result

__all__ = [
    "DetectorResult",
    "Recipe",
    "RegressionResult",
    "Result",
    "fit",
    "load_network",
    "presets",
]
