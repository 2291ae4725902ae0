"""What a finished run gives: its integer model, and that model's figures beside torch's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitmill import cpu
from bitmill.data import Dataset
from bitmill.model import Model, Preprocessing
from bitmill.tracing import Report, convert_with_report
from bitmill.train.classification import ranks
from bitmill.train.feed import Feed, in_batches, sample

_CALIBRATION_VALUES = 1 << 21


@dataclass(frozen=True)
class Outcome(ABC):
    """A finished run. Every figure is of the last epoch, on the whole test split."""

    model: Model = field(repr=False)
    path: Path | None
    """The ``.bml`` file, if the run had a folder."""
    saturation: dict[str, float]
    """By layer, the share of values at a calibrated limit."""
    plain_layers: tuple[str, ...]
    """Layers that were trained in float and deployed at 8 bits."""
    samples: int
    epochs: int

    @abstractmethod
    def headline(self) -> str:
        """The main figures, in a sentence or two."""

    def __str__(self) -> str:
        lines = [self.headline()]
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


def calibration(feed: Feed, seed: int = 0) -> Tensor:
    """Training images to take scales from: 512, or as few as 32 if they are large."""
    count = min(512, max(32, _CALIBRATION_VALUES // math.prod(feed.split.shape)))
    return feed.images(sample(feed.split, count, seed)).cpu()


def convert_trained(
    network: nn.Module,
    images: Tensor,
    preprocessing: Preprocessing | None,
    data: Dataset,
    test: Feed,
) -> tuple[Model, Report]:
    """Convert with `images` as calibration. The report is of test images, which can saturate."""
    held_out = test.images(sample(test.split, len(images) // 4 + 1)).cpu()
    return convert_with_report(
        network, images, preprocessing=preprocessing, classes=data.classes, held_out=held_out
    )


@torch.no_grad()
def deploy(
    network: nn.Module,
    images: Tensor,
    preprocessing: Preprocessing | None,
    data: Dataset,
    test: Feed,
    advance: Callable[[float], None] = lambda share: None,
) -> dict[str, Any]:
    """Convert with `images` as calibration, and measure: the fields of a `Result` that vary."""
    model, report = convert_trained(network, images, preprocessing, data, test)
    samples = len(test.split)
    counts = torch.zeros(4, dtype=torch.int64)
    batches = in_batches(sample(test.split, samples), min(128, len(images)))
    with cpu.Engine(model) as engine:
        for done, (x, labels) in enumerate(test.batches(batches), 1):
            source, labels = network.eval()(x).cpu(), labels.cpu()
            scores = torch.from_numpy(engine(x.cpu().numpy()))
            rank = ranks(scores, labels)
            same = scores.argmax(1) == source.argmax(1)
            counts += torch.stack([rank == 0, rank < 5, ranks(source, labels) == 0, same]).sum(1)
            advance(done / len(batches))
    names = ("accuracy", "top5", "torch_accuracy", "agreement")
    return {name: count / samples for name, count in zip(names, counts.tolist(), strict=True)} | {
        "model": model,
        "saturation": dict(report.saturation),
        "plain_layers": tuple(report.plain_layers),
        "samples": samples,
    }
