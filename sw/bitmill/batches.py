"""Turning the arrays that users hold into the batch that a model's source network takes."""

import math
import os
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.data import images
from bitmill.data.array_sets import holds_pictures
from bitmill.errors import BitmillError
from bitmill.model import Input, Model
from bitmill.scaling import ScaleCheck
from bitmill.support.torch_arrays import as_array

Batch = NDArray[np.float32]

_FLOAT32 = np.dtype(np.float32)
_COLOURS = (1, 3)


@dataclass(frozen=True)
class Layout:
    """How one sample of the source network is seen as an image."""

    shape: tuple[int, int, int]
    """Height, width, channels. A vector that is not known to be an image is one row."""
    channels_first: bool = True
    """The order of the source's elements."""
    picture: bool = True
    """Whether an image file can be brought to it without a guess."""

    @classmethod
    def of(cls, edge: Input) -> Self:
        source = edge.source_shape
        if len(source) == 3:
            flattened_last = edge.shape != source and source[0] not in _COLOURS and source[2] <= 3
            if edge.channels_last or flattened_last:
                return cls((source[0], source[1], source[2]), False, source[2] in _COLOURS)
            return cls((source[1], source[2], source[0]), picture=source[0] in _COLOURS)
        if len(source) == 2 and min(source) > 1:
            return cls((source[0], source[1], 1))
        channels, height, width = edge.shape
        if channels in _COLOURS and min(height, width) > 1:
            return cls((height, width, channels))
        size = math.prod(source)
        side = math.isqrt(size)
        return cls((side, side, 1)) if side * side == size else cls((1, size, 1), picture=False)


def as_batch(model: Model, x: ArrayLike) -> Batch:
    """Return floats as the source network takes them, with a batch axis.

    `x` is one sample or a batch, with its channels first or last. Floats are the source network's
    own input, and are refused if they plainly have another scale. uint8 pixels go through the
    model's preprocessing.
    """
    source = model.input.source_shape
    if type(x) is np.ndarray and x.dtype is _FLOAT32 and x.shape[1:] == source and len(x):
        ScaleCheck(model).check(_finite(x))
        return x
    return from_images(model, as_images(model, x))


def _with_pixels(model: Model, x: Any) -> Any:
    """Read Pillow's images as their files would be. NumPy would take a palette for greys."""
    if isinstance(x, str | os.PathLike):
        raise BitmillError(
            f"an engine takes arrays, not the path '{x}'. For files, call "
            "bitmill.prediction.predict(engine, paths)."
        )
    if isinstance(x, list | tuple) and x and not np.isscalar(x[0]):
        return [_with_pixels(model, sample) for sample in x]
    if not hasattr(x, "getexif"):
        return x
    pixel_values(model)  # It refuses a model that takes no pixels.
    return images.from_pillow(x, picture_shape(model, "the image"), crop_of(model))


def picture_shape(model: Model, name: str) -> tuple[int, int, int]:
    """Return the shape that the image `name` must be brought to."""
    layout = Layout.of(model.input)
    if not layout.picture:
        raise BitmillError(
            f"{name} cannot be used: the model takes samples of shape {model.input.source_shape}, "
            "which is no one grey or RGB image. Give an .npy, or from Python an array."
        )
    return layout.shape


def crop_of(model: Model) -> float | None:
    return model.preprocessing.crop if model.preprocessing else None


def as_images(model: Model, x: ArrayLike) -> NDArray[Any]:
    """Return an NHWC view of one sample or a batch, in any layout that `as_batch` takes."""
    x = as_array(_with_pixels(model, x))
    if x.dtype != np.uint8 and x.dtype.kind not in ("biuf" if _takes_numbers(model) else "f"):
        raise BitmillError(
            f"the input is {x.dtype}. Give uint8 pixels, or floats as the source takes them."
        )
    if not x.size:
        raise BitmillError(f"the input is empty: its shape is {x.shape}.")
    layout = Layout.of(model.input)
    height, width, channels = layout.shape
    first = (channels, height, width)
    readings = _readings(model, pixels=x.dtype == np.uint8)
    for given in x.shape[1:], x.shape:
        for shape, channels_first in readings:
            if given == shape and channels_first:
                return np.moveaxis(x.reshape(-1, *first), 1, -1)
            if given == shape:
                return x.reshape(-1, *layout.shape)
    if x.ndim <= 3 and _is_swapped_signal(model, x.shape[-2:]):
        return as_images(model, x.swapaxes(-1, -2))
    raise _wrong_shape(model, x.shape)


def fits(model: Model, shape: tuple[int, ...]) -> bool:
    """Return whether `as_batch` takes samples of this shape."""
    usual = any(shape == own for own, _ in _readings(model, pixels=False))
    return usual or _is_swapped_signal(model, shape)


def _is_swapped_signal(model: Model, shape: tuple[int, ...]) -> bool:
    """Return whether a sample is the model's signal, with its channels on the other axis."""
    source = model.input.source_shape
    signal = len(source) == 2 and _takes_numbers(model) and not holds_pictures(source)
    return signal and shape == source[::-1]


def _readings(model: Model, pixels: bool) -> list[tuple[tuple[int, ...], bool]]:
    """Return the shapes that a sample may have, each with whether its channels then come first."""
    layout = Layout.of(model.input)
    height, width, channels = layout.shape
    # Where one shape has two readings, floats are the source's own and pixels are NHWC.
    readings = [
        (model.input.source_shape, layout.channels_first),
        ((channels, height, width), True),
    ]
    readings.insert(int(not pixels), (layout.shape, False))
    if channels == 1:
        readings += [((height, width), False), ((height * width,), False)]
    return readings


def from_images(model: Model, x: NDArray[Any]) -> Batch:
    """Do what `as_batch` does, for a batch that is known to be NHWC."""
    layout = Layout.of(model.input)
    if x.shape[1:] != layout.shape:
        raise _wrong_shape(model, x.shape)
    batch = np.empty((len(x), *model.input.source_shape), np.float32)
    count, height, width, channels = x.shape
    view = (
        np.moveaxis(batch.reshape(count, channels, height, width), 1, -1)
        if layout.channels_first
        else batch.reshape(x.shape)
    )
    if x.dtype == np.uint8 and not _takes_numbers(model):
        for channel, values in enumerate(pixel_values(model).T):
            view[..., channel] = values.take(x[..., channel])
        return _finite(batch)
    with np.errstate(over="ignore"):
        view[...] = x
    ScaleCheck(model).check(_finite(batch))
    return batch


def _takes_numbers(model: Model) -> bool:
    """Return whether integers are a vector's or a signal's own values, and not unscaled pixels."""
    known_scale = model.split is not None or model.input.encoding.bits == 8
    return model.preprocessing is None and len(model.input.source_shape) < 3 and known_scale


def pixel_values(model: Model) -> Batch:
    """Return what the preprocessing makes of each uint8 value, as ``[pixel, channel]``."""
    preprocessing = model.preprocessing
    if preprocessing is None:
        raise BitmillError(
            "the model does not say how pixels become its input, so it takes floats only. To give "
            "it images, run `bitmill import` with the --pixel-scale, --mean and --std that it was "
            "trained with, or pass preprocessing= to bitmill.convert."
        )
    channels = Layout.of(model.input).shape[2]
    if not {len(preprocessing.mean), len(preprocessing.std)} <= {1, channels}:
        raise BitmillError(
            f"the model's images have {channels} channel(s), but its preprocessing has "
            f"{len(preprocessing.mean)} mean and {len(preprocessing.std)} std value(s). "
            "Make it again with one of each, or one a channel."
        )
    return preprocessing(np.arange(256, dtype=np.uint8)[:, None].repeat(channels, axis=1))


def random_values(model: Model, samples: int, seed: int) -> NDArray[np.int32]:
    """Return quantized inputs, in which each value of the model's input encoding is as likely."""
    encoding, shape = model.input.encoding, (samples, *model.input.shape)
    codes = np.random.default_rng(seed).integers(encoding.count, size=shape, dtype=np.int32)
    return codes * encoding.step + encoding.low


def _finite(batch: Batch) -> Batch:
    if not np.isfinite(batch).all():
        raise BitmillError("the input holds NaN, infinity or a value too large for float32.")
    return batch


def _wrong_shape(model: Model, shape: tuple[int, ...]) -> BitmillError:
    return BitmillError(
        f"the model takes samples of shape {model.input.source_shape}, and the input has shape "
        f"{shape}. Channels may come first or last, and one sample needs no batch axis."
    )
