"""What is particular to float targets: the loss, their unit, and the errors."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitmill.data import Dataset
from bitmill.errors import BitmillError
from bitmill.nn import starting
from bitmill.train import own_networks, shortfall
from bitmill.train.choices import Plan
from bitmill.train.feed import Batch, Feed
from bitmill.train.job import Job
from bitmill.train.loop import Task
from bitmill.train.result import RegressionResult, Trained, both_outputs

_FOR_CLASSIFIERS = ("label_smoothing", "temperature")


class RegressionJob(Job):
    """Trains on float targets of any unit: the last layer learns them standardized."""

    def check_data(self, data: Dataset) -> None:
        if not data.numbered:
            raise BitmillError(
                f"'{data.name}' is labelled with names, which have no squared error."
            )
        targets = torch.tensor(data.train.labels, dtype=torch.float64).reshape(len(data.train), -1)
        spread = targets.std(0, correction=0).float()
        self._mean, self._spread = targets.mean(0).float(), spread.where(spread > 0, 1)

    def outputs(self, data: Dataset) -> int:
        return len(self._mean)

    def recipe(self, settings: dict[str, Any], data: Dataset) -> dict[str, Any]:
        if settings.get("loss", "squared-error") != "squared-error":
            raise BitmillError(
                f"'{data.name}' has float targets, and the recipe's loss is for classes. Leave it "
                "out, or save the labels as integers."
            )
        for key in filter(settings.get, _FOR_CLASSIFIERS):
            raise BitmillError(f"the recipe's {key} is for classifiers. Leave it out.")
        # A target may be a place or a direction, which moving the picture would falsify.
        return {"loss": "squared-error", "shift": 0, "mirror": False} | settings

    def skill(self, network: nn.Module, batch: Batch) -> float:
        """Return the share of the targets' variance that the network explains."""
        samples, targets = batch
        outputs = network.to(samples.device)(samples).reshape(len(samples), -1).cpu()
        errors = (outputs - targets.reshape(outputs.shape).cpu()) / self._spread
        return 1 - float(errors.square().mean())

    def chance(self, batch: Batch) -> float:
        return 0

    @torch.no_grad()
    def task(self, plan: Plan, network: nn.Module, teacher: nn.Module | None, batch: Batch) -> Task:
        self._place(plan, network, teacher, batch[0])
        starting.start(network, batch[0], batch_statistics=True)
        self._last = _last_layer(network, batch[0][:2], plan.outputs)
        if self._last and self.skill(network, batch) > 0:
            # It was trained before, in the targets' own unit.
            _rescale(self._last, 1 / self._spread, -self._mean / self._spread)
        mean, spread = self._mean.to(batch[0].device), self._spread.to(batch[0].device)

        def task(network: nn.Module, samples: Tensor, targets: Tensor) -> dict[str, Tensor]:
            outputs = network(samples).float().reshape(len(samples), -1)
            outputs = outputs * spread + mean if self._last else outputs
            errors = outputs - targets.reshape(outputs.shape)
            loss = (errors / spread).square().mean()
            if teacher is not None and network.training:
                with torch.no_grad(), torch.autocast(samples.device.type, enabled=False):
                    lesson = teacher(samples).reshape(outputs.shape)
                loss = loss.lerp(
                    ((outputs - lesson) / spread).square().mean(), plan.recipe.distillation
                )
            return {"loss": loss, "mae": errors.detach().abs().mean()}

        return task

    def finish(self) -> None:
        if self._last:
            _rescale(self._last, self._spread, self._mean)

    def result(
        self, trained: Trained, plan: Plan, test: Feed, advance: Callable[[float], None]
    ) -> RegressionResult:
        trained = replace(trained, model=trained.model.replace(regression=True))
        ours, theirs = both_outputs(trained, test, advance)
        targets = test.split.labels.reshape(ours.shape).astype(np.float64)
        rmse, torch_rmse = (float(np.sqrt(np.square(y - targets).mean())) for y in (ours, theirs))
        mae = float(np.abs(ours - targets).mean())
        spread = self._spread.numpy()
        explained = (1 - np.square((y - targets) / spread).mean(1) for y in (ours, theirs))
        notes = shortfall.notes(trained, test, *explained)
        if rmse**2 > targets.var(0).mean() / 2:
            notes += shortfall.unscaled_input(plan, test)
        return RegressionResult(**trained.fields(*notes), rmse=rmse, mae=mae, torch_rmse=torch_rmse)


def _last_layer(network: nn.Module, probe: Tensor, outputs: int) -> nn.Module | None:
    """Return the layer that gives the network's output, if scaling its weights scales that."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.BatchNorm1d)
    layers = [layer for _, layer in own_networks.calls(network, probe) if isinstance(layer, kinds)]
    last = layers[-1] if layers else None
    if last is None or last.bias is None or len(last.bias) != outputs:
        return None
    kept, before = copy.deepcopy((last.weight.data, last.bias.data)), network(probe)
    _rescale(last, torch.tensor(4), torch.tensor(-100))
    follows = torch.allclose(network(probe), 4 * before - 100, rtol=1e-3, atol=1e-3)
    last.weight.copy_(kept[0])
    last.bias.copy_(kept[1])
    return last if follows else None


@torch.no_grad()
def _rescale(layer: Any, gain: Tensor, shift: Tensor) -> None:
    gain, shift = gain.to(layer.weight), shift.to(layer.weight)
    layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.dim() - 1)))
    layer.bias.mul_(gain).add_(shift)
