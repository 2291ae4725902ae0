"""What is particular to classifiers: the loss, distillation and the accuracy."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.train.recipe import Recipe


def ranks(scores: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before each sample's own. Of equal scores the first wins."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    return (order == labels[:, None]).byte().argmax(1)


class Classification:
    """The trainer's task: a batch's loss and metrics, each a mean over its samples."""

    def __init__(self, recipe: Recipe, teacher: nn.Module | None = None) -> None:
        self.recipe, self.teacher = recipe, teacher

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        scores = network(images).float()
        loss = self._loss(scores, labels)
        if self.teacher is not None and network.training:
            with torch.no_grad():
                lesson = self.teacher(images).float()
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
