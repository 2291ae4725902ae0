"""What a run will do, settled and checked before any training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bitmill import zoo
from bitmill.data import Dataset
from bitmill.errors import BitmillError
from bitmill.model import Preprocessing
from bitmill.nn import Method
from bitmill.train import own_networks, recipe
from bitmill.train.augment import augment
from bitmill.train.recipe import Recipe

# Bi-Real Net's three stages, unless the recipe says otherwise.
_BIREAL = {"pretrain": 0.15, "plain_sign": True}


@dataclass(frozen=True)
class Plan:
    architecture: str | None
    method: Method | None
    """One's own network has no architecture, and a method only if the run quantizes it."""
    data: Dataset
    outputs: int
    """How many classes or targets the network is built for."""
    preprocessing: Preprocessing | None
    recipe: Recipe
    seed: int
    version: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.train.source_shape

    @property
    def split(self) -> str | None:
        """The value of `Model.split`, by which `evaluate` holds out the same samples."""
        return None if self.version == 1 else "held-out" if self.data.held_out else "given"

    def settings(self) -> dict[str, Any]:
        """Return the run's choices, as plain values."""
        return {
            "architecture": self.architecture,
            "method": self.method and self.method.model_dump(),
            "shape": self.shape,
            "classes": self.data.classes,
            "outputs": self.outputs,
            "preprocessing": self.preprocessing and self.preprocessing.model_dump(),
            "recipe": self.recipe.model_dump(),
            "seed": self.seed,
            "version": self.version,
        }

    @torch.no_grad()
    def place(self, network: nn.Module, images: Tensor, role: str) -> None:
        """Move a network to the images' device in its fastest layout, and try it on them."""
        network.eval().to(images.device)
        early_scales = () if role == "teacher" else self.recipe.early_scales
        for scale in (1.0, *(scale for _, scale in early_scales)):
            batch = augment(images, self.recipe, scale)
            try:
                scores = network(batch)
            except RuntimeError as error:
                kind, way_out = "samples", "Save them in the shape that it takes, channels first."
                if self.data.train.pictures:
                    kind = "images"
                    way_out = "Use --size or --grey." if scale == 1 else "Remove early_scales."
                raise BitmillError(
                    f"the {role} cannot take {kind} of shape {tuple(batch.shape[1:])}: "
                    f"{str(error).splitlines()[0].rstrip('.')}. {way_out}"
                ) from None
            shapes = [(len(images), self.outputs)] + [(len(images),)] * (self.outputs == 1)
            if not isinstance(scores, Tensor) or scores.shape not in shapes:
                kind = "target(s)" if self.recipe.loss == "squared-error" else "classes"
                raise BitmillError(
                    f"'{self.data.name}' has {self.outputs} {kind}, so the {role} must give one "
                    f"tensor of shape (batch, {self.outputs}). Change its last layer."
                )
        try:
            network.to(memory_format=torch.channels_last)(images)
        except RuntimeError:
            # Flattening with `view` needs torch's usual layout.
            network.to(memory_format=torch.contiguous_format)


def choose_method(
    network: str | nn.Module, method: str | Method | Mapping[str, Any] | None, preset: Any
) -> Method | None:
    """Return the recipe's method settings, overridden by those that were given outright."""
    if not isinstance(network, str):
        if method is not None or preset:
            raise BitmillError(
                "a method applies to a named architecture. For your own network, use bitmill.nn's "
                "layers or call bitmill.nn.quantize(network, method) first."
            )
        return None
    if isinstance(method, Method):
        method = method.model_dump(exclude_unset=True)
    given = {"name": method} if isinstance(method, str) else dict(method or {})
    if own_networks.is_file(network) and not (given or preset):
        return None
    default = "tbn" if own_networks.is_file(network) else zoo.find(network).method
    settings = {"name": default} | dict(preset)
    if given.get("name", settings["name"]) != settings["name"] and "name" in preset:
        # Another method under the same schedule: the recipe's own settings are not for it.
        settings = {}
    settings |= given
    return Method.of(settings.pop("name"), **settings)


def choose_recipe(
    settings: Mapping[str, Any], architecture: str | None, method: Method | None, data: Dataset
) -> Recipe:
    stages = _BIREAL if method and method.name == "bireal" else {}
    return recipe.complete(stages | dict(settings), architecture, data)
