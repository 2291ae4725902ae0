"""What is particular to classifiers: the loss, distillation and the accuracy."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.data import Dataset
from bitmill.errors import BitmillError
from bitmill.train import shortfall
from bitmill.train.choices import Plan
from bitmill.train.feed import Batch, Feed
from bitmill.train.job import Job
from bitmill.train.loop import Task
from bitmill.train.recipe import Recipe
from bitmill.train.result import Result, Trained, both_outputs

_ROUNDING = 0.01
"""Probabilities in bfloat16 may miss a sum of 1 by this much."""
_LEAST_PROBABILITY = 1e-30


def ranks(scores: Tensor, labels: Tensor) -> Tensor:
    """Return how many classes come before each sample's own. Of equal scores the first wins."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    return (order == labels[:, None]).byte().argmax(1)


def _chance(labels: Tensor) -> float:
    """Return what naming the commonest class scores, plus two standard errors."""
    share = float(labels.bincount().max()) / len(labels)
    return share + 2 * (share * (1 - share) / len(labels)) ** 0.5


def _are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < _ROUNDING).all())


def _logarithms(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(_LEAST_PROBABILITY).log()


class Classification:
    """The trainer's task: a batch's loss and metrics, each a mean over its samples."""

    def __init__(
        self, recipe: Recipe, teacher: nn.Module | None = None, probabilities: bool = False
    ) -> None:
        """If the network gives `probabilities`, the loss first undoes its softmax."""
        self.recipe, self.teacher, self.probabilities = recipe, teacher, probabilities

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        scores = network(images).float()
        scores = _logarithms(scores) if self.probabilities else scores
        loss = self._loss(scores, labels)
        if self.teacher is not None and network.training:
            with torch.no_grad():
                lesson = self.teacher(images).float()
            lesson = _logarithms(lesson) if _are_probabilities(lesson) else lesson
            loss = loss.lerp(self._divergence(scores, lesson), self.recipe.distillation)
        rank = ranks(scores.detach(), labels)
        return {"loss": loss, "top1": (rank == 0).float().mean(), "top5": (rank < 5).float().mean()}

    def _loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.recipe.loss == "hinge":
            signs = functional.one_hot(labels, scores.shape[1]) * 2 - 1
            return (1 - signs * scores).relu().square().mean()
        return functional.cross_entropy(scores, labels, label_smoothing=self.recipe.label_smoothing)

    def _divergence(self, scores: Tensor, lesson: Tensor) -> Tensor:
        heat = self.recipe.temperature
        student, teacher = ((x / heat).log_softmax(1) for x in (scores, lesson))
        return functional.kl_div(student, teacher, reduction="batchmean", log_target=True) * heat**2


class ClassificationJob(Job):
    def check_data(self, data: Dataset) -> None:
        if len(data.classes) < 2:
            raise BitmillError(f"'{data.name}' has one class, and a classifier needs two or more.")

    def skill(self, network: nn.Module, batch: Batch) -> float:
        samples, labels = batch
        return float((network.to(samples.device)(samples).argmax(1) == labels).float().mean())

    def chance(self, batch: Batch) -> float:
        return _chance(batch[1])

    def task(self, plan: Plan, network: nn.Module, teacher: nn.Module | None, batch: Batch) -> Task:
        self._place(plan, network, teacher, batch[0])
        with torch.no_grad():
            probabilities = _are_probabilities(network(batch[0][:8]))
        return Classification(plan.recipe, teacher, probabilities)

    def result(
        self, trained: Trained, plan: Plan, test: Feed, advance: Callable[[float], None]
    ) -> Result:
        outputs, labels = both_outputs(trained, test, advance), torch.tensor(test.split.labels)
        ours, theirs = (ranks(torch.from_numpy(y), labels).numpy() for y in outputs)
        notes = shortfall.notes(trained, test, ours == 0, theirs == 0)
        if np.mean(ours == 0) <= _chance(labels):
            notes += shortfall.unscaled_input(plan, test)
        return Result(
            **trained.fields(*notes),
            accuracy=float(np.mean(ours == 0)),
            top5=float(np.mean(ours < 5)),
            torch_accuracy=float(np.mean(theirs == 0)),
            agreement=float(np.mean(outputs[0].argmax(1) == outputs[1].argmax(1))),
        )
