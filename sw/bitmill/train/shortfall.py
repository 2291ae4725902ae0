"""Explaining an integer model that is less accurate than its torch network, or poor."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bitmill.model import WIDE
from bitmill.nn.layers import Product, QuantLayer
from bitmill.train.choices import Plan
from bitmill.train.feed import Feed, sample
from bitmill.train.result import Trained

_TOLERANCE = 0.003
_SATURATED = 1e-3
_LARGEST_USUAL_INPUT = 30


def notes(trained: Trained, test: Feed, ours: NDArray[Any], theirs: NDArray[Any]) -> list[str]:
    """Return a note if the integer model's scores for the samples, up to 1, fall below torch's."""
    if not is_serious(ours, theirs):
        return []
    cause = _explain(trained, test.images(sample(test.split, 32)))
    return [f"The integer model falls short of its network. {cause}"]


def is_serious(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    """Return whether the loss in the mean score is above 0.3 points and two standard errors."""
    losses = theirs.astype(float) - ours
    return bool(losses.mean() > max(_TOLERANCE, 2 * losses.std() / math.sqrt(len(losses))))


def _explain(trained: Trained, samples: Tensor) -> str:
    """Return the layer that most likely causes the loss, and what to do about it."""
    saturation, model = trained.report.saturation, trained.model
    modules = dict(trained.network.named_modules())
    if max(saturation.values(), default=0) > _SATURATED:
        return (
            f"Test samples take layer '{max(saturation, key=saturation.__getitem__)}' beyond the "
            "range that training samples gave it. Prepare both in the same way, or train on more."
        )
    plain = [name for name, layer in modules.items() if _trained_in_float(layer)]
    if plain:
        name = max(plain, key=lambda name: _harm(trained, modules[name], samples))
        return (
            f"Layer '{name}' was trained in float, and suffers most at 8 bits. Train with the "
            "rounding: use --method lsq --bits 8,8 for a float network, and else leave the "
            "recipe's round_real on."
        )
    wide = (layer for layer in model.layers if model.types[layer.name].encoding == WIDE)
    return (
        f"Layer '{next(wide, model.layers[-1]).name}' is the first that rounds where training did "
        "not, and later layers amplify that. Train for longer or with more bits, and with TBN "
        "use --delta frozen."
    )


def unscaled_input(plan: Plan, test: Feed) -> list[str]:
    """Return a note if large inputs may be why the user's own network has learned little."""
    peak = float(test.images(sample(test.split, 32)).abs().max())
    if plan.architecture or peak < _LARGEST_USUAL_INPUT:
        return []
    return [
        f"The model has learned little. Its inputs reach {peak:.3g}, and your network "
        "takes them as they are. Standardize them, or begin the network with a batch norm."
    ]


def _trained_in_float(layer: nn.Module) -> bool:
    if isinstance(layer, QuantLayer):
        return not (layer.weight_quantizer and (layer.input_quantizer or layer.rounding))
    return isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear) and not isinstance(layer, Product)


@torch.no_grad()
def _harm(trained: Trained, layer: Any, samples: Tensor) -> float:
    """Return how far the outputs move if one layer's input and weights are rounded to 8 bits."""

    def rounded(x: Tensor, axes: tuple[int, ...]) -> Tensor:
        step = x.abs().amax(axes, keepdim=True).clamp_min(1e-30) / 127
        return (x / step).round() * step

    network, kept = trained.network.eval(), layer.weight.clone()
    before = network(samples)
    layer.weight.copy_(rounded(kept, tuple(range(1, kept.dim()))))
    with layer.register_forward_pre_hook(lambda _, x: rounded(x[0], tuple(range(x[0].dim())))):
        after = network(samples)
    layer.weight.copy_(kept)
    return float((after - before).norm())
