"""A recipe: every choice that training makes, with defaults that depend on network and data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bitmill.data import Dataset
from bitmill.errors import BitmillError
from bitmill.nn import Method
from bitmill.support.record import Record, require
from bitmill.support.settings import check_keys, parse, read_toml, unknown

Share = Annotated[float, Field(ge=0, le=1)]

_PRESETS = Path(__file__).parent / "presets"
_EPOCHS = {"mlp": 15, "lenet5": 15, "alexnet": 90, "resnet18": 90, "resnet34": 90}
_FEWEST_STEPS = 1000


class Recipe(Record):
    """The settings of a training run, each of which docs/training.md explains."""

    epochs: PositiveInt
    batch_size: int = Field(ge=2)
    optimizer: Literal["muon", "adam"] = "muon"
    learning_rate: PositiveFloat = 5e-3
    other_learning_rate: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.0
    warmup: float = Field(default=0.05, ge=0, lt=1)
    schedule: Literal["linear", "steps"] = "linear"
    milestones: tuple[PositiveInt, ...] = ()
    milestone_factor: PositiveFloat = 0.1
    loss: Literal["cross-entropy", "hinge", "squared-error"] = "cross-entropy"
    label_smoothing: Share = 0.1
    distillation: Share = 0.9
    temperature: PositiveFloat = 2.0
    shift: NonNegativeInt = 0
    mirror: bool = False
    rotate: float = Field(default=0.0, ge=0, le=180)
    zoom: float = Field(default=0.0, ge=0, lt=1)
    random_crop: bool = True
    early_scales: tuple[tuple[Share, Annotated[float, Field(gt=0, le=1)]], ...] = ()
    pretrain: float = Field(default=0.0, ge=0, lt=1)
    plain_sign: bool = False
    round_real: bool = True
    refresh_batches: NonNegativeInt = 50
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.schedule == "steps" or not self.milestones, "milestones need schedule 'steps'")
        require(self.refresh_batches or not self.plain_sign, "plain_sign needs refresh_batches")
        return self

    @property
    def pretrain_epochs(self) -> int:
        return min(round(self.pretrain * self.epochs), self.epochs - 1)

    def rate(self, elapsed: float) -> float:
        """Return the share of the learning rate, `elapsed` epochs into the run.

        Each stage starts anew.
        """
        start, end = 0, self.pretrain_epochs
        if elapsed >= end:
            start, end = end, self.epochs
        done = (elapsed - start) / (end - start)
        if done < self.warmup:
            return done / self.warmup
        if self.schedule == "linear":
            return (1 - done) / (1 - self.warmup)
        return self.milestone_factor ** sum(elapsed - start >= epoch for epoch in self.milestones)

    def scale(self, epoch: int) -> float:
        """Return how much the images of an epoch, counted from 0, are shrunk."""
        scales = (
            scale for until, scale in sorted(self.early_scales) if epoch + 1 <= until * self.epochs
        )
        return next(scales, 1.0)


def presets() -> list[str]:
    """Return the names of the recipes that come with bitmill."""
    return sorted(file.stem for file in _PRESETS.glob("*.toml"))


def read(source: str | Path | Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the settings of a preset, a TOML file or a mapping.

    Two keys hold tables of their own.
    """
    if source is None or isinstance(source, Mapping):
        settings = dict(source or {})
    elif source in presets():
        settings = read_toml(_PRESETS / f"{source}.toml")
    elif Path(source).is_file():
        settings = read_toml(Path(source))
    else:
        raise unknown("recipe file or preset", str(source), presets())
    for key in settings.keys() & Method.model_fields.keys():
        raise BitmillError(f"'{key}' is a setting of the method. Put it below [method].")
    check_keys(settings, [*Recipe.model_fields, "method", "preprocessing"], "recipe")
    if not isinstance(settings.get("preprocessing", {}), Mapping):
        raise BitmillError("a recipe's preprocessing is a table: write [preprocessing] above it.")
    method = settings.get("method", {})
    if not isinstance(method, Mapping):
        raise BitmillError('a recipe\'s method is a table: write [method], then name = "…".')
    for key in method.keys() & Recipe.model_fields.keys():
        raise BitmillError(f"'{key}' is a setting of the recipe. Put it above [method].")
    return settings


def with_rate(settings: Mapping[str, Any], rate: float) -> dict[str, Any]:
    """Return the settings with another `learning_rate`.

    `other_learning_rate` keeps its proportion.
    """
    names = "learning_rate", "other_learning_rate"
    given = {name: settings[name] for name in names if name in settings}
    before = parse(Recipe, {"epochs": 1, "batch_size": 2} | given, "recipe")
    other = rate * before.other_learning_rate / before.learning_rate
    return {**settings, "learning_rate": rate, "other_learning_rate": other}


def complete(settings: Mapping[str, Any], architecture: str | None, data: Dataset) -> Recipe:
    """Make the recipe from these settings, and defaults that suit the architecture and the data."""
    samples = len(data.train)
    if samples < 2:
        raise BitmillError(f"'{data.name}' has one training sample; batch norm needs two or more.")
    batch_size = min(128, max(8, samples // 16), samples)
    # A small set needs more passes to take enough steps.
    epochs = max(
        _EPOCHS.get(architecture or "", 60), min(100, _FEWEST_STEPS * batch_size // samples)
    )
    # Only pixels are known to keep their meaning when they move.
    shift = min(data.train.shape[:2]) // 14 if data.train.dtype == "uint8" else 0
    defaults = {"epochs": epochs, "batch_size": batch_size, "shift": shift, "mirror": data.mirror}
    recipe = parse(Recipe, defaults | dict(settings), "recipe")
    moves = recipe.shift or recipe.mirror or recipe.rotate or recipe.zoom or recipe.early_scales
    if moves and not data.train.pictures:
        raise BitmillError(
            f"'{data.name}' holds vectors or signals, and shift, mirror, rotate, zoom and "
            "early_scales are for pictures. Leave them out or, for flattened images, give --size."
        )
    return recipe.model_copy(update={"batch_size": min(recipe.batch_size, samples)})
