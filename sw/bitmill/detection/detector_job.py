"""What `bitmill.train.fit` does differently for a detector."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitmill import cpu, zoo
from bitmill.data import Dataset, Framing, Source, load_framed
from bitmill.data.splits import Rules
from bitmill.detection import networks, scoring, voc
from bitmill.detection.box_feed import BoxFeed, Detection
from bitmill.detection.boxes import Detections
from bitmill.detection.decoding import decode
from bitmill.detection.networks import Detector
from bitmill.errors import BitmillError
from bitmill.model import Model, Preprocessing
from bitmill.support.settings import unknown
from bitmill.train import runs
from bitmill.train.choices import Plan
from bitmill.train.feed import Batch, Feed, default_preprocessing
from bitmill.train.job import Job
from bitmill.train.loop import Task
from bitmill.train.result import DetectorResult, Trained

_FOR_CLASSIFIERS = ("loss", "label_smoothing", "distillation", "temperature", "early_scales")
_NO_TEACHER = "a detector has no teacher. To start from a run, use --backbone."
_EPOCHS = 100
_PIXELS_A_BATCH = 32 * 300 * 300


def open_job(
    architecture: str,
    backbone: str | Path | None,
    source: Source | Dataset,
    framing: Framing,
    rules: Rules,
) -> tuple[Job, Dataset]:
    """Return how `bitmill.train.fit` trains a detector, and the annotated photos for it."""
    job = DetectorJob(architecture, backbone)
    if isinstance(source, str | Path):
        _, height, width = zoo.find(architecture).shape
        data = voc.load(source, framing.size or (height, width), framing.channels == 1, rules)
    else:
        data = load_framed(source, framing, rules)
    job.check_data(data)
    return job, data


class DetectorJob(Job):
    """Trains a detector on a `backbone`: a ResNet's name, or a classifier's run folder."""

    feed = BoxFeed

    def __init__(self, architecture: str, backbone: str | Path | None) -> None:
        super().__init__()
        self.architecture, self.source = architecture, backbone or zoo.DEFAULT_BACKBONE
        self.classifier: dict[str, Any] | None = None
        name = self.source
        if self.source not in networks.BACKBONES:
            if not Path(self.source).exists():
                raise unknown("backbone or training run", str(self.source), networks.BACKBONES)
            self.classifier = runs.latest(self.source)
            settings = self.classifier["settings"]
            name = settings["architecture"]
            if name not in networks.BACKBONES:
                raise BitmillError(
                    f"'{self.source}' trained {name or 'a network of your own'}. A backbone starts "
                    f"from a run of one of: {', '.join(networks.BACKBONES)}."
                )
            self.method = settings["method"] | {"quantize_last": False}
        self.identity = {"backbone": name, "pretrained_backbone": self.classifier is not None}

    def check_data(self, data: Dataset) -> None:
        for part in "train", "test":
            split = getattr(data, part)
            if not isinstance(split, voc.PhotoSplit):
                raise BitmillError(f"'{data.name}' has no boxes. Give a folder in VOC layout.")
            if not (split.labels[..., 0] >= 0).any():
                raise BitmillError(
                    f"the {part} images of '{data.name}' have no object that is not difficult. "
                    "Annotate more images."
                )

    def preprocessing(self, data: Dataset) -> Preprocessing | None:
        theirs = self.classifier and self.classifier["settings"]["preprocessing"]
        return Preprocessing(**theirs | {"crop": None}) if theirs else default_preprocessing(data)

    def recipe(self, settings: dict[str, Any], data: Dataset) -> dict[str, Any]:
        for key in _FOR_CLASSIFIERS:
            if settings.get(key):
                raise BitmillError(f"the recipe's {key} is for classifiers. Leave it out.")
        room = _PIXELS_A_BATCH // math.prod(data.train.shape[:2])
        defaults = {
            "epochs": _EPOCHS,
            "batch_size": max(8, min(32, room, len(data.train) // 100)),
            "learning_rate": 2e-3,
            "shift": min(data.train.shape[:2]) // 8,
            "zoom": 0.3,
        }
        # A classifier's weights are past Bi-Real Net's real-valued stage.
        return defaults | ({"pretrain": 0.0} if self.classifier else {}) | settings

    def build(self, plan: Plan) -> nn.Module:
        assert plan.method
        classes, backbone = len(plan.data.classes), self.identity["backbone"]
        network = zoo.build(self.architecture, plan.method, classes, plan.shape, backbone=backbone)
        if self.classifier:
            self._start(network.get_submodule("backbone"), self.classifier["network"])
        return network

    def _start(self, backbone: nn.Module, weights: dict[str, Tensor]) -> None:
        """Copy the classifier's weights, which may be of another method with the same layers."""
        theirs = {name: x.shape for name, x in weights.items()}
        for name, parameter in backbone.named_parameters():
            if theirs.get(name) != parameter.shape:
                raise BitmillError(
                    f"the classifier in '{self.source}' has no '{name}' of shape "
                    f"{tuple(parameter.shape)}. Use its method, and its choice of --grey."
                )
        # The range of the input is the detector's own data's.
        learned = {name: x for name, x in weights.items() if ".rounding." not in name}
        backbone.load_state_dict(learned, strict=False)

    def teacher(
        self, plan: Plan, source: Model | str | Path, own: nn.Module | None, batch: Batch
    ) -> nn.Module:
        raise BitmillError(_NO_TEACHER)

    def task(self, plan: Plan, network: Any, teacher: nn.Module | None, batch: Batch) -> Task:
        if teacher is not None:
            raise BitmillError(_NO_TEACHER)
        if plan.preprocessing and plan.preprocessing.crop:
            raise BitmillError("a detector sees whole photos. Leave the preprocessing's crop out.")
        network.eval().to(batch[0].device, memory_format=torch.channels_last)
        return Detection(network.host)

    @torch.no_grad()
    def result(
        self, trained: Trained, plan: Plan, test: Feed, advance: Callable[[float], None]
    ) -> DetectorResult:
        data, network = plan.data, trained.network
        assert isinstance(network, Detector)
        model = networks.with_host(trained.model, network)
        with cpu.Engine(model) as engine:
            integer = scoring.evaluate(engine, data, progress=lambda done, of: advance(done / of))
        assert isinstance(test.split, voc.PhotoSplit)
        found = _detections(network.eval(), test, plan.recipe.batch_size)
        source = scoring.score(found, test.split.photos, network.size, data.classes)
        return DetectorResult(
            **replace(trained, model=model).fields(),
            map=integer.map,
            torch_map=source.map,
            average_precision=integer.average_precision,
        )


def _detections(network: Detector, feed: Feed, batch_size: int) -> Iterator[Detections]:
    batches = torch.arange(len(feed.split)).split(batch_size)
    for images, _ in feed.batches(indices.numpy() for indices in batches):
        yield from decode(network.host, network(images))
