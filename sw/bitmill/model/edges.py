"""The only floats in a model: the input quantizer and the outputs' scale and bias."""

import math
from typing import Any, Literal, Self, assert_never

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from bitmill.model.arrays import FloatMatrix, FloatVector
from bitmill.model.encoding import Encoding, TensorType
from bitmill.support.record import Record, require


class Preprocessing(Record):
    """How pixels become the network's input: ``(pixel * pixel_scale - mean) / std``."""

    pixel_scale: PositiveFloat = 1 / 255
    mean: tuple[float, ...] = Field(default=(0.0,), min_length=1)
    """One value, or one per colour channel. So is `std`."""
    std: tuple[PositiveFloat, ...] = Field(default=(1.0,), min_length=1)
    crop: float | None = Field(default=None, gt=0, le=1)
    """A photo of another size is stretched or, given this, cut to this share of its centre."""

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        return (value,) if np.isscalar(value) else value

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Normalize images whose last axis is the colour channel."""
        return ((pixels * self.pixel_scale - self.mean) / self.std).astype(np.float32)


class Input(Record):
    """The input quantizer. It has a `multiplier` or `levels`, not both."""

    source_shape: tuple[PositiveInt, ...] = Field(min_length=1, max_length=3)
    """One sample, as the source network takes it."""
    channels_last: bool = False
    """Whether the source's last axis moves to the front before the sample is reshaped."""
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    encoding: Encoding
    multiplier: FloatVector | None = None
    """Per channel: ``value = clip(rint(x * multiplier))``, in float32, with ties to even."""
    levels: FloatMatrix | None = None
    """``[channel, k]``, ascending: the code is the number of levels that x reaches."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(math.prod(self.source_shape) == self.type.size, "its two shapes differ in size")
        require(self.encoding.narrow, "an input has at most 8 bits")
        if self.multiplier is not None:
            require(self.levels is None, "it has both a multiplier and levels")
            require(self.encoding.step == 1, f"a {self.encoding} input needs levels")
            require(self.multiplier.shape == self.shape[:1], "it needs one multiplier a channel")
            require(np.isfinite(self.multiplier).all(), "a multiplier is infinite")
        elif self.levels is not None:
            expected = (self.shape[0], self.encoding.count - 1)
            require(self.levels.shape == expected, f"its levels must have shape {expected}")
            require((self.levels[:, 1:] >= self.levels[:, :-1]).all(), "its levels must ascend")
        else:
            raise ValueError("it has neither a multiplier nor levels")
        return self

    @property
    def type(self) -> TensorType:
        return TensorType.spanning(self.shape, self.encoding)

    def quantize(self, batch: NDArray[np.float32]) -> NDArray[np.int32]:
        """Return the integers of a batch of source samples, as NCHW."""
        x = (np.moveaxis(batch, -1, 1) if self.channels_last else batch).reshape(-1, *self.shape)
        if self.multiplier is not None:
            with np.errstate(over="ignore"):
                scaled = np.rint(x * self.multiplier[:, None, None])
            return scaled.clip(self.encoding.low, self.encoding.high).astype(np.int32)
        assert self.levels is not None
        codes = np.empty(x.shape, np.int32)
        for channel, levels in enumerate(self.levels):
            codes[:, channel] = np.searchsorted(levels, x[:, channel], side="right")
        return codes * self.encoding.step + self.encoding.low


class Rounding(Record):
    """A closing quantizer: ``clip(rint(y / step), low, high) * step``, in float32."""

    step: PositiveFloat
    low: int
    high: int

    def __call__(self, y: NDArray[np.float32]) -> NDArray[np.float32]:
        step = np.float32(self.step)
        return np.rint(y / step).clip(self.low, self.high) * step


class Output(Record):
    """``float32(value) * scale + bias`` per channel, rounded to float32 after each step."""

    layer: str
    scale: FloatVector
    bias: FloatVector
    source_shape: tuple[PositiveInt, ...] = Field(max_length=4)
    """One sample, as the source network gives it."""
    channels_last: bool = False
    """Whether the channel axis moves to the end before the sample is reshaped."""
    activation: Literal["none", "softmax", "log_softmax", "sigmoid", "relu"] = "none"
    axis: int | None = Field(default=None, ge=0)
    """The axis of `source_shape` that a softmax runs along, if that is not the last."""
    rounding: Rounding | None = None
    """Applied after the activation."""

    def check(self, x: TensorType) -> None:
        require(
            self.scale.shape == self.bias.shape == x.shape[:1],
            "it needs one scale and one bias a channel",
        )
        require(np.isfinite([self.scale, self.bias]).all(), "a scale or bias is infinite")
        require(math.prod(self.source_shape) == x.size, "its shape does not match its layer's")
        if self.activation in ("softmax", "log_softmax"):
            require(self.source_shape, "a scalar has no softmax")
            require((self.axis or 0) < len(self.source_shape), "its softmax has no such axis")

    def dequantize(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Return the source network's output, from its layer's integers as NCHW."""
        y = values.astype(np.float32) * self.scale[:, None, None] + self.bias[:, None, None]
        y = (np.moveaxis(y, 1, -1) if self.channels_last else y).reshape(-1, *self.source_shape)
        return self.activate(y)

    @property
    def linear(self) -> bool:
        """Whether the scale and the bias are all there is to it."""
        return self.activation == "none" and self.rounding is None

    def activate(self, y: NDArray[np.float32]) -> NDArray[np.float32]:
        """Apply everything after the scale and bias to a batch in the source's shape."""
        match self.activation:
            case "none":
                pass
            case "relu":
                y = np.maximum(y, 0)
            case "sigmoid":
                with np.errstate(over="ignore"):
                    y = 1 / (1 + np.exp(-y))
            case "softmax" | "log_softmax":
                axis = -1 if self.axis is None else 1 + self.axis
                y = y - y.max(axis, keepdims=True)
                powers = np.exp(y)
                total = powers.sum(axis, keepdims=True, dtype=np.float64).astype(y.dtype)
                y = powers / total if self.activation == "softmax" else y - np.log(total)
            case _:
                assert_never(self.activation)
        return self.rounding(y) if self.rounding else y
