"""The optimization itself, for any task."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitmill.errors import BitmillError
from bitmill.nn import BinaryWeights, QuantLayer, TernaryInput
from bitmill.nn.int8 import Int8Input
from bitmill.train.augment import Shrink
from bitmill.train.devices import Worker
from bitmill.train.fast import fast_paths
from bitmill.train.feed import Batch, Feed, in_batches, sample
from bitmill.train.muon import Muon
from bitmill.train.recipe import Recipe

Task = Callable[[nn.Module, Tensor, Tensor], dict[str, Tensor]]
"""A function from the network, samples and targets to the batch's mean ``loss`` and metrics."""

# Just inside the window in which a clipped gradient passes, so that no weight is stuck for good.
_LATENT_LIMIT = 0.999


class Trainer:
    """Trains a network in place. An epoch depends only on the state, the seed and its number."""

    def __init__(
        self,
        network: nn.Module,
        task: Task,
        recipe: Recipe,
        worker: Worker,
        seed: int,
        taught: bool = False,
    ) -> None:
        """Set up the optimizers. If the task is `taught`, its teacher sees images at full size."""
        if recipe.batch_size < 2 * worker.count:
            raise BitmillError(
                f"a batch of {recipe.batch_size} is too small to share among {worker.count} "
                "processes. Raise the recipe's batch_size."
            )
        self.network, self.task, self.recipe = network, task, recipe
        self.worker, self.seed, self.taught = worker, seed, taught
        self.dtype = worker.dtype(recipe.precision)
        self.layers = [layer for layer in network.modules() if isinstance(layer, QuantLayer)]
        self.optimizers = _optimizers(network, recipe, self.dtype)
        self._parallel = worker.parallel(network)

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"network": self.network.state_dict(), "optimizers": optimizers}

    def restore_optimizers(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def epoch(self, number: int, feed: Feed, advance: Callable[[float], None]) -> dict[str, float]:
        """Train one epoch, counted from 0, and tell `advance` how many epochs have elapsed."""
        recipe, worker = self.recipe, self.worker
        order = np.random.default_rng([self.seed, number]).permutation(len(feed.split))
        steps = len(order) // recipe.batch_size
        batches = order[: steps * recipe.batch_size].reshape(steps, -1)
        seed = int(np.random.default_rng([self.seed, number, worker.rank, 1]).integers(1 << 62))
        torch.manual_seed(seed)
        self._relax(number < recipe.pretrain_epochs)
        self._parallel.train()
        mine = feed.batches(
            batches[:, worker.rank :: worker.count], seed if recipe.random_crop else None
        )

        early, late = (1.0, recipe.scale(number)) if self.taught else (recipe.scale(number), 1.0)

        def results() -> Iterator[tuple[dict[str, Tensor], int]]:
            for index, (images, targets) in enumerate(mine):
                images, targets = feed.augmented(images, targets, recipe, early)
                rate = recipe.rate(number + (index + 0.5) / steps)
                yield self.step(images, targets, rate, late), len(images)
                advance(number + (index + 1) / steps)

        metrics = {name: worker.mean(x).item() for name, x in _means(results()).items()}
        if not np.isfinite(metrics["loss"]):
            raise BitmillError(
                f"the loss became {metrics['loss']} in epoch {number + 1}. "
                "Lower --lr, or the recipe's learning_rate and other_learning_rate."
            )
        return metrics

    def step(
        self, images: Tensor, targets: Tensor, rate: float, scale: float = 1.0
    ) -> dict[str, Tensor]:
        """Update once, at `rate` times the learning rates, on images shrunk by `scale`."""
        network = self._parallel if scale == 1 else nn.Sequential(Shrink(scale), self._parallel)
        with self._autocast(), fast_paths(self.network):
            metrics = self.task(network, images, targets)
        metrics["loss"].backward()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * rate
            optimizer.step()
            optimizer.zero_grad()
        for layer in self.layers:
            if layer.weight_quantizer and layer.weight_quantizer.clipped:
                layer.weight.detach().clamp_(-_LATENT_LIMIT, _LATENT_LIMIT)
        return metrics

    @torch.no_grad()
    def measure(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Return the task's metrics in eval mode, at training precision."""
        self.network.eval()
        with self._autocast(), fast_paths(self.network):
            means = _means((self.task(self.network, x, y), len(x)) for x, y in batches)
        return {name: mean.item() for name, mean in means.items()}

    @torch.no_grad()
    def ternary_zeros(self, images: Tensor) -> float | None:
        """Return the share of zeros among all ternary activations, if the network has any."""
        zeros = total = 0

        def count(layer: Any, inputs: tuple[Tensor]) -> None:
            nonlocal zeros, total
            scale = layer.rescaling.input_scale if layer.rescaling else 1
            values = layer.input_quantizer.integers(inputs[0] / scale)
            zeros, total = zeros + int((values == 0).sum()), total + values.numel()

        hooks = [
            layer.register_forward_pre_hook(count)
            for layer in self.layers
            if isinstance(layer.input_quantizer, TernaryInput)
        ]
        if hooks:
            self.network.eval()(images)
        for hook in hooks:
            hook.remove()
        return zeros / total if total else None

    @torch.no_grad()
    def finish(self, feed: Feed) -> None:
        """Fix the weights, then measure the running statistics anew: Bi-Real Net's third stage.

        That helps every method. Binary weights flip up to the last step, and the running means
        lag behind them, were taken in half precision, and saw augmented images.
        """
        self._relax(False)
        self.network.eval()
        for layer in self.layers:
            if self.recipe.plain_sign and isinstance(layer.weight_quantizer, BinaryWeights):
                layer.weight.copy_(layer.weight_quantizer.integers(layer.weight)[0])
        kinds = (nn.BatchNorm1d, nn.BatchNorm2d, TernaryInput, Int8Input)
        momenta = {m: m.momentum for m in self.network.modules() if isinstance(m, kinds)}
        size = self.recipe.batch_size
        count = min(self.recipe.refresh_batches, len(feed.split) // size)
        batches = in_batches(sample(feed.split, count * size, self.seed), size)
        for seen, (images, _) in enumerate(feed.batches(batches), 1):
            for module in momenta:
                module.train().momentum = 1 / seen
            self.network(images)
        for module, momentum in momenta.items():
            module.eval().momentum = momentum

    def _relax(self, relaxed: bool) -> None:
        for layer in self.layers:
            layer.relaxed = relaxed

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.worker.device.type, torch.bfloat16, self.dtype == torch.bfloat16)


def _optimizers(
    network: nn.Module, recipe: Recipe, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Return Muon for filters if the recipe says so, and Adam for the rest."""
    learned = [parameter for parameter in network.parameters() if parameter.requires_grad]
    # On a dense layer's large matrix, Muon would cost more than the rest of the step.
    filters = [p for p in learned if p.dim() > 2 and recipe.optimizer == "muon"]
    weights = [p for p in learned if p.dim() == 2 or (p.dim() > 2 and not filters)]
    others = [p for p in learned if p.dim() < 2]
    optimizers: list[torch.optim.Optimizer] = []
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if filters:
        optimizers.append(Muon(filters, rate, decay, dtype))
    if weights:
        optimizers.append(torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True))
    if others:
        optimizers.append(torch.optim.Adam(others, recipe.other_learning_rate, fused=True))
    return optimizers


def _means(results: Iterable[tuple[dict[str, Tensor], int]]) -> dict[str, Tensor]:
    """Average each metric over all samples, on the device so that no step waits for it."""
    sums: dict[str, Any] = defaultdict(float)
    total = 0
    for metrics, count in results:
        total += count
        for name, value in metrics.items():
            sums[name] += value.detach().float() * count
    return {name: value / total for name, value in sums.items()}
