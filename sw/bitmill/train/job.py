"""The steps of a run that depend on what the network is for. Each purpose has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bitmill import zoo
from bitmill.data import Dataset
from bitmill.errors import BitmillError
from bitmill.model import Model, Preprocessing
from bitmill.train import state_dicts, teachers
from bitmill.train.choices import Plan
from bitmill.train.feed import Batch, Feed, default_preprocessing
from bitmill.train.loop import Task
from bitmill.train.result import Outcome, Trained


class Job(ABC):
    feed = Feed

    def __init__(self) -> None:
        self.method: dict[str, Any] = {}
        """The method's settings, if the recipe has none."""
        self.identity: dict[str, Any] = {}
        """What else must not change when the run is resumed."""
        self.notes: list[str] = []
        """What the user should be told."""

    @abstractmethod
    def check_data(self, data: Dataset) -> None:
        """Refuse data that does not suit the purpose."""

    def outputs(self, data: Dataset) -> int:
        """Return how many classes or targets the network is built for."""
        return len(data.classes)

    def preprocessing(self, data: Dataset) -> Preprocessing | None:
        return default_preprocessing(data)

    def recipe(self, settings: dict[str, Any], data: Dataset) -> dict[str, Any]:
        """Return the user's settings, with any defaults of this job's own."""
        return settings

    def build(self, plan: Plan) -> nn.Module:
        assert plan.architecture and plan.method
        return zoo.build(plan.architecture, plan.method, plan.outputs, plan.shape)

    def teacher(
        self, plan: Plan, source: Model | str | Path, own: nn.Module | None, batch: Batch
    ) -> nn.Module:
        """Return the teacher in a run, a model or a state dict. `own` is the user's own student."""
        name = "" if isinstance(source, Model) else f" '{source}'"
        if isinstance(source, Model) or state_dicts.names_a_model(source):
            network = teachers.of_model(source, plan)
            skill = self.skill(network, batch)
        elif Path(source).is_file():
            network, skill = teachers.of_state_dict(
                source, plan, own, lambda network: self.skill(network, batch)
            )
        else:
            return teachers.of_run(source, plan, own)
        if not skill > self.chance(batch):
            raise BitmillError(
                f"the teacher{name} does no better than guessing on '{plan.data.name}'. If it "
                "was trained on this data, give its scaling of pixels as the recipe's "
                "[preprocessing]."
            )
        samples = len(batch[0])
        self.notes.append(f"The teacher{name} scores {skill:.1%} on {samples} training samples.")
        return network

    def skill(self, network: nn.Module, batch: Batch) -> float:
        """Return how well a network does on a batch, up to 1."""
        raise NotImplementedError

    def chance(self, batch: Batch) -> float:
        """Return the `skill` that guessing can reach."""
        raise NotImplementedError

    @abstractmethod
    def task(self, plan: Plan, network: nn.Module, teacher: nn.Module | None, batch: Batch) -> Task:
        """Move the networks to the device of a training batch, and give the trainer's task."""

    def finish(self) -> None:  # noqa: B027
        """Make the last changes to the trained network."""

    @abstractmethod
    def result(
        self, trained: Trained, plan: Plan, test: Feed, advance: Callable[[float], None]
    ) -> Outcome:
        """Measure the integer model and its network."""

    @staticmethod
    def _place(plan: Plan, network: nn.Module, teacher: nn.Module | None, samples: Tensor) -> None:
        plan.place(network, samples[:2], "network")
        if teacher is not None:
            plan.place(teacher, samples[:2], "teacher")
