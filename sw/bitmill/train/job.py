"""The steps of a run that depend on what the network is for. These are a classifier's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bitmill import zoo
from bitmill.data import Dataset, Framing, Source, load_framed
from bitmill.data.splits import Rules
from bitmill.errors import BitmillError
from bitmill.model import Preprocessing
from bitmill.train.classification import Classification
from bitmill.train.feed import Feed, default_preprocessing
from bitmill.train.loop import Task
from bitmill.train.plan import Plan
from bitmill.train.result import DetectorResult, Result, calibration, deploy


class Job:
    feed = Feed

    def __init__(self) -> None:
        self.method: dict[str, Any] = {}
        """The method's settings, if the recipe has none."""
        self.identity: dict[str, Any] = {}
        """What else must not change when the run is resumed."""

    def open(self, data: Source | Dataset, framing: Framing, rules: Rules) -> Dataset:
        data = load_framed(data, framing, rules)
        if len(data.classes) < 2:
            raise BitmillError(f"'{data.name}' has one class, and a classifier needs two or more.")
        train, test = (f"{split.dtype} {split.shape}" for split in (data.train, data.test))
        if train != test:
            raise BitmillError(
                f"the training samples of '{data.name}' are {train}, and its test samples are "
                f"{test}. Save both in the same way."
            )
        if framing != Framing() and data.train.shape != framing.shape((*data.train.shape, 0, 0)):
            raise BitmillError(f"'{data.name}' gives tensors. Resize them in its own transform.")
        return data

    def preprocessing(self, data: Dataset) -> Preprocessing | None:
        return default_preprocessing(data)

    def recipe(self, settings: dict[str, Any], data: Dataset) -> dict[str, Any]:
        """The user's settings, with any defaults of this job's own."""
        return settings

    def build(self, plan: Plan) -> nn.Module:
        assert plan.architecture and plan.method
        return zoo.build(plan.architecture, plan.method, len(plan.data.classes), plan.shape)

    def teacher(self, plan: Plan, source: nn.Module | str | Path) -> nn.Module:
        return plan.teacher(source)

    def task(
        self, plan: Plan, network: nn.Module, teacher: nn.Module | None, probe: Tensor
    ) -> Task:
        """Move the networks to the device of the images in `probe`, and give the trainer's task."""
        plan.place(network, probe, "network")
        if teacher is not None:
            plan.place(teacher, probe, "teacher")
        return Classification(plan.recipe, teacher)

    def result(
        self,
        plan: Plan,
        network: nn.Module,
        train: Feed,
        test: Feed,
        path: Path | None,
        advance: Callable[[float], None],
    ) -> Result | DetectorResult:
        """Convert the trained network, and measure it."""
        measured = deploy(network, calibration(train), plan.preprocessing, plan.data, test, advance)
        measured["model"] = measured["model"].replace(split=plan.split)
        return Result(**measured, path=path, epochs=plan.recipe.epochs)
