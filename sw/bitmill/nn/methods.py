"""The methods, each a choice of quantizers for the same layers."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from bitmill.nn.gradient_quantizer import DoReFaGradient
from bitmill.nn.input_quantizers import (
    BiRealInput,
    DoReFaInput,
    InputQuantizer,
    SignInput,
    TernaryInput,
)
from bitmill.nn.lsq import LsqInput, LsqWeights
from bitmill.nn.weight_quantizers import (
    BinaryWeights,
    DoReFaWeights,
    TernaryWeights,
    WeightQuantizer,
)
from bitmill.support.record import Record, require
from bitmill.support.settings import parse

MethodName = Literal["bireal", "tbn", "dorefa", "lsq", "float", "bnn", "xnor", "bwn", "twn"]

_APPLIES_TO: dict[str, tuple[MethodName, ...]] = {
    "bits": ("dorefa", "lsq"),
    "gradient_noise": ("dorefa",),
    "delta": ("tbn",),
    "delta_ratio": ("tbn",),
    "activation": ("tbn", "xnor"),
}


class Method(Record):
    """A method and its settings. Wherever one is taken, its name alone will do."""

    name: MethodName
    bits: tuple[int, ...] = Field(default=(1, 2), min_length=2, max_length=3)
    """The widths of weights and activations, and for DoReFa perhaps of gradients. 32 means real."""
    gradient_noise: bool = True
    delta: Literal["frozen", "sample"] = "frozen"
    """Whether TBN's inference uses the running mean of Δ, or each sample's own."""
    delta_ratio: float = Field(default=0.4, ge=0)
    """TBN's δ."""
    activation: Literal["none", "relu", "sigmoid", "prelu"] = "relu"
    """What follows each convolution in TBN and XNOR-Net."""
    quantize_first: bool = False
    quantize_last: bool = False
    first_weight_bits: int | None = Field(default=None, ge=1, le=8)
    """Trains the first layer's weights at this width, and leaves its input as it is."""
    shortcut_spacing: Literal[1, 2] = 1
    """The convolutions that one shortcut of a ResNet spans."""
    width: float = Field(default=1, gt=0, le=16)
    """Multiplies the number of filters in each of a classifier's layers."""

    @model_validator(mode="before")
    @classmethod
    def _default_bits(cls, settings: Any) -> Any:
        return {"bits": (4, 4)} | settings if settings.get("name") == "lsq" else settings

    @model_validator(mode="after")
    def _check(self) -> Self:
        for setting, names in _APPLIES_TO.items():
            require(
                self.name in names
                or getattr(self, setting) == Method.model_fields[setting].default,
                f"'{setting}' is a setting of {' and '.join(names)}, not of {self.name}",
            )
        require(
            all(
                bits == 32 or 1 <= bits <= most
                for bits, most in zip(self.bits, (8, 8, 16), strict=False)
            ),
            "weights and activations take 1 to 8 bits, gradients 1 to 16, and 32 means real",
        )
        require(
            self.name != "lsq"
            or (len(self.bits) == 2 and 2 <= min(self.bits) <= max(self.bits) <= 8),
            "lsq takes 2 to 8 bits for weights, and 2 to 8 for activations",
        )
        require(
            not self.first_weight_bits or not (self.quantize_first or self.name == "float"),
            "first_weight_bits goes with neither quantize_first nor the float method",
        )
        return self

    @classmethod
    def of(cls, method: "str | Method", **settings: Any) -> "Method":
        """Return a method from its name or another, with some settings changed."""
        given = {"name": method} if isinstance(method, str) else dict(method)
        return parse(cls, given | settings, "method")

    @property
    def normalizes_input(self) -> bool:
        """Whether batch norm comes just before the input quantizer, after activation and pool."""
        return self.name in ("tbn", "xnor")

    @property
    def first(self) -> "Method | None":
        """The method of a layer that reads the network's input. None keeps it real."""
        if self.first_weight_bits:
            return Method(name="dorefa", bits=(self.first_weight_bits, 32))
        return self if self.quantize_first else None

    def input_quantizer(self, signed: bool | None = None) -> InputQuantizer | None:
        """Return a new quantizer.

        `signed` is for LSQ, which otherwise follows its first samples.
        """
        match self.name:
            case "lsq":
                return LsqInput(self.bits[1], signed)
            case "bireal":
                return BiRealInput()
            case "tbn":
                return TernaryInput(self.delta_ratio, self.delta)
            case "dorefa" if self.bits[1] != 32:
                return DoReFaInput(self.bits[1])
            case "bnn" | "xnor":
                return SignInput()
        return None

    def weight_quantizer(self) -> WeightQuantizer | None:
        match self.name:
            case "bireal" | "tbn" | "xnor" | "bwn":
                return BinaryWeights("filter")
            case "bnn":
                return BinaryWeights("none")
            case "dorefa" if self.bits[0] != 32:
                return DoReFaWeights(self.bits[0])
            case "lsq":
                return LsqWeights(self.bits[0])
            case "twn":
                return TernaryWeights()
        return None

    def gradient_quantizer(self) -> DoReFaGradient | None:
        if self.bits[2:] in ((), (32,)):
            return None
        return DoReFaGradient(self.bits[2], self.gradient_noise)

    def quantizers(self, signed: bool | None = None) -> dict[str, Any]:
        """Return new quantizers, as the keywords of `QuantConv2d` and `QuantLinear`."""
        return {
            "input_quantizer": self.input_quantizer(signed),
            "weight_quantizer": self.weight_quantizer(),
            "gradient_quantizer": self.gradient_quantizer(),
        }
