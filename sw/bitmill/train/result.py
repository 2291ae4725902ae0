"""What a finished run gives: its integer model, and that model's figures beside torch's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bitmill import cpu
from bitmill.data import Split
from bitmill.model import Model
from bitmill.tracing import Report, convert_with_report
from bitmill.train.choices import Plan
from bitmill.train.feed import Feed, in_batches, sample

_CALIBRATION_VALUES = 1 << 21


@dataclass(frozen=True)
class Outcome(ABC):
    """A finished run. Every figure is of the last epoch, on the whole test split."""

    model: Model = field(repr=False)
    path: Path | None
    """The ``.bml`` file, if the run had a folder."""
    saturation: dict[str, float]
    """The share of each layer's values that lie at a calibrated limit."""
    plain_layers: tuple[str, ...]
    """Layers that were trained in float and deployed at 8 bits."""
    samples: int
    epochs: int
    notes: tuple[str, ...]
    """What the run loaded and, if the integer model falls short of torch, why and what to do."""

    @abstractmethod
    def headline(self) -> str:
        """Return the main figures, in a sentence or two."""

    def __str__(self) -> str:
        lines = [self.headline(), *self.notes]
        if self.plain_layers:
            lines.append(f"Float layers, deployed at 8 bits: {', '.join(self.plain_layers)}.")
        if any(self.saturation.values()):
            name = max(self.saturation, key=self.saturation.__getitem__)
            lines.append(f"Most saturated layer: '{name}', {self.saturation[name]:.3%} of values.")
        return "\n".join(lines + [f"Wrote {self.path}."] * bool(self.path))

    def summary(self) -> dict[str, Any]:
        """Everything as plain values, with the model's path in place of the model."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        del values["path"]
        return values | {"model": self.path and str(self.path)}


@dataclass(frozen=True)
class Result(Outcome):
    """A classifier's finished run."""

    accuracy: float
    """The integer model's top-1, from 0 to 1."""
    top5: float
    torch_accuracy: float
    agreement: float
    """The share of samples to which the integer model and torch give the same class."""

    def headline(self) -> str:
        return (
            f"Integer model: {self.accuracy:.2%} on {self.samples} test samples, after "
            f"{self.epochs} epochs. Torch network: {self.torch_accuracy:.2%}. "
            f"They agree on {self.agreement:.2%}."
        )


@dataclass(frozen=True)
class RegressionResult(Outcome):
    """A regression's finished run. Its errors are in the targets' own unit."""

    rmse: float
    """The integer model's root-mean-square error."""
    mae: float
    """Its mean absolute error."""
    torch_rmse: float

    def headline(self) -> str:
        return (
            f"Integer model: RMS error {self.rmse:.4g} on {self.samples} test samples, after "
            f"{self.epochs} epochs. Torch network: {self.torch_rmse:.4g}."
        )


@dataclass(frozen=True)
class DetectorResult(Outcome):
    """A detector's finished run."""

    map: float
    """The integer model's VOC07 mean average precision, from 0 to 1."""
    torch_map: float
    average_precision: dict[str, float]

    def headline(self) -> str:
        return (
            f"Integer model: mAP {self.map:.2%} on {self.samples} test images, after "
            f"{self.epochs} epochs. Torch network: {self.torch_map:.2%}."
        )


@dataclass(frozen=True)
class Trained:
    """A trained network and its integer model, which are yet to be measured."""

    network: nn.Module
    model: Model
    report: Report
    path: Path | None
    samples: int
    epochs: int

    def fields(self, *notes: str) -> dict[str, Any]:
        """Return the fields that every `Outcome` has."""
        return {
            "model": self.model,
            "path": self.path,
            "saturation": dict(self.report.saturation),
            "plain_layers": tuple(self.report.plain_layers),
            "samples": self.samples,
            "epochs": self.epochs,
            "notes": notes,
        }


def calibration_count(split: Split, most: int = 512) -> int:
    """Return how many samples to take scales from: as few as 32, if they are large."""
    return min(most, max(32, _CALIBRATION_VALUES // math.prod(split.shape)))


def calibration(feed: Feed, seed: int = 0) -> Tensor:
    return feed.images(sample(feed.split, calibration_count(feed.split), seed)).cpu()


def convert_trained(
    network: nn.Module, plan: Plan, train: Feed, test: Feed, path: Path | None
) -> Trained:
    """Convert on training samples. The report is of test samples, which can saturate."""
    samples = calibration(train)
    held_out = test.images(sample(test.split, len(samples) // 4 + 1)).cpu()
    classes = None if plan.recipe.loss == "squared-error" else plan.data.classes
    model, report = convert_with_report(
        network, samples, preprocessing=plan.preprocessing, classes=classes, held_out=held_out
    )
    model = model.replace(split=plan.split)
    return Trained(network, model, report, path, len(test.split), plan.recipe.epochs)


@torch.no_grad()
def both_outputs(
    trained: Trained, test: Feed, advance: Callable[[float], None]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the integer model's outputs and torch's, with a row for each test sample."""
    batches = in_batches(np.arange(len(test.split)), calibration_count(test.split, 128))
    ours, theirs = [], []
    with cpu.Engine(trained.model) as engine:
        for done, (x, _) in enumerate(test.batches(batches), 1):
            ours.append(np.reshape(engine(x.cpu().numpy()), (len(x), -1)))
            theirs.append(trained.network.eval()(x).reshape(len(x), -1).cpu().numpy())
            advance(done / len(batches))
    return np.concatenate(ours), np.concatenate(theirs)
