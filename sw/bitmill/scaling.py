"""Noticing floats that were not scaled as the model's input must be.

Such input gives wrong answers and no other sign. A model still takes any other floats, so only
positive evidence of a mistake is refused.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.errors import BitmillError
from bitmill.model import Input, Model, Preprocessing

Floats = NDArray[np.float32]

_CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
_USUAL = {
    "scaled to [-1, 1]": ((0.5,), (0.5,)),
    "normalized for MNIST": ((0.1307,), (0.3081,)),
    "normalized for ImageNet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "normalized for CIFAR-10": (_CIFAR_MEAN * 2, (0.247, 0.2435, 0.2616, 0.2023, 0.1994, 0.201)),
}
"""The mean and std of the normalizations that most PyTorch programs use."""
_FAR = 16
_WHITEST = 65535
_HUGE = 1e30
_OUTLIERS = 8
_NEAR = 2**-18
"""This is far above float32's rounding of a normalized pixel, and far below a pixel's step."""
_ALIKE = 0.02
"""The share of their range by which two normalizations may differ and count as one."""
_FEWEST_LEVELS = 4
_BITS = np.dtype(np.uint32)


class ScaleCheck:
    """What one model's input should look like."""

    def __init__(self, model: Model) -> None:
        self._preprocessing = model.preprocessing
        self._own, self._others, self._telltales, self._proofs = _tables(model.preprocessing)
        # Near the middle, where even a digit on black has some ink.
        size = model.input.type.size
        self._probes = [int(size * share) for share in (0.52, 0.27, 0.734) if self._proofs]
        reach = _reach(model.input)
        if self._own.size:
            own = np.abs(self._own).max()
            # A model that was put together by hand may resolve more than its pixels need.
            reach = np.where(reach <= 256, np.maximum(reach, own), own)
            self._takes_fractions = _alike(self._own, _values((0,), (1,)))
        else:
            self._takes_fractions = not _FAR < np.median(reach) < np.inf
        each = np.broadcast_to(reach[:, None, None], model.input.shape)
        self._reach = np.moveaxis(each, 0, -1) if model.input.channels_last else each
        """How large each element of a sample may be, in the sample's order."""

    def check(self, batch: Floats) -> None:
        """Raise if a float32 batch is plainly on another scale."""
        # A small model's whole call takes a few microseconds, so one value must clear most calls.
        for probe in self._probes:
            if batch.item(probe) in self._proofs:
                return
        # Read as unsigned integers, the largest float is the most negative, or else the largest.
        first = batch if len(batch) == 1 else batch[0]
        place = first.view(_BITS).argmax()
        value, limit = first.item(place), _FAR * self._reach.item(place)
        if value > 1:
            clear = value <= limit
        elif value < 0:
            clear = -value <= limit and int(value / _NEAR) not in self._telltales
        else:
            clear = self._takes_fractions and 0 < value <= limit
        if not clear:
            self._examine(batch)

    def _examine(self, batch: Floats) -> None:
        low, high = batch.item(batch.argmin()), batch.item(batch.argmax())
        if cause := self._cause(batch, low, high):
            if self._preprocessing:
                span = f"run from {self._own[0]:.3g} to {self._own[-1]:.3g}"
                way_out = "Give pixels as uint8, and the model will normalize them."
            else:
                span = f"reach about {np.median(self._reach):.3g}"
                way_out = (
                    "Scale the input as it was scaled for training, or make the model again with "
                    "its preprocessing: `import --pixel-scale`, or preprocessing= in Python."
                )
            raise BitmillError(
                f"the input holds values from {low:g} to {high:g}, which look like {cause}, but "
                f"the model's floats {span}. {way_out}"
            )

    def _cause(self, batch: Floats, low: float, high: float) -> str | None:
        if low < 0:
            if self._preprocessing and max(-low, high) <= 255 and self._far_out(np.abs(batch)):
                return "pixels that were centred but not scaled"
            found = (name for name, values in self._others.items() if self._among(batch, values))
            return next((f"pixels {name}" for name in found), None)
        if high <= _WHITEST and self._far_out(batch):
            return "pixels or other unscaled data"
        if 0 < high <= 1 and not self._takes_fractions:
            spans = low < 0.02 and high > 0.9 and not _holds(self._own, batch).all()
            if (spans and _smooth(batch)) or self._among(batch, _values((0,), (1,))):
                return "pixels divided by 255"
        return None

    def _far_out(self, magnitudes: Floats) -> bool:
        """Return whether most values are beyond the model's range, and some far beyond it."""
        x, reach = magnitudes.reshape(len(magnitudes), -1), self._reach.ravel()
        # A few outliers only saturate.
        allowed = max(int(np.count_nonzero(x)) // 2, min(_OUTLIERS, x.size // 2))
        return bool(np.count_nonzero(x > reach) > allowed and (x > _FAR * reach).any())

    def _among(self, batch: Floats, values: Floats) -> bool:
        """Return whether the batch is made of `values`, and the model's own cannot explain it."""
        if not _holds(values, batch.flat[:8]).all():
            return False
        used = np.unique(batch)
        foreign = _holds(values, used).all() and not _holds(self._own, used).all()
        return bool(foreign and len(used) >= _FEWEST_LEVELS)


class _Tables(NamedTuple):
    own: Floats
    """What the model's preprocessing makes of pixels."""
    others: dict[str, Floats]
    """What other normalizations do."""
    telltales: set[int]
    """The others' values, in units of `_NEAR`."""
    proofs: set[float]
    """The model's own values that no other scaling gives."""


@functools.lru_cache(16)
def _tables(preprocessing: Preprocessing | None) -> _Tables:
    if preprocessing is None:
        return _Tables(np.empty(0, np.float32), {}, set(), set())
    own = _values(preprocessing.mean, preprocessing.std, preprocessing.pixel_scale)
    others = {name: _values(*rule) for name, rule in _USUAL.items()}
    others = {name: values for name, values in others.items() if not _alike(own, values)}
    foreign = np.unique(np.concatenate(list(others.values())))
    telltales = {int(value / _NEAR) + side for value in foreign.tolist() for side in (-1, 0, 1)}
    # Pixels divided by 255 and rounded to half precision can be any short fraction.
    fractions = (own > 0) & (own < 1) & (not _alike(own, _values((0,), (1,))))
    proofs = own[(own % 1 != 0) & ~fractions & ~_holds(foreign, own)]
    return _Tables(own, others, telltales, set(proofs.tolist()))


@functools.lru_cache(16)
def _values(mean: tuple[float, ...], std: tuple[float, ...], scale: float = 1 / 255) -> Floats:
    """Return every float that a normalization makes of a pixel, in ascending order."""
    means, stds = (np.resize(x, max(len(mean), len(std))) for x in (mean, std))
    with np.errstate(over="ignore"):
        values = (np.arange(256)[:, None] * scale - means) / stds
    return np.unique(values.clip(-_HUGE, _HUGE).astype(np.float32))


def _alike(own: Floats, other: Floats) -> bool:
    return bool(np.abs(own[[0, -1]] - other[[0, -1]]).max() <= _ALIKE * (own[-1] - own[0]))


def _holds(values: Floats, x: Floats) -> NDArray[np.bool_]:
    """Return which elements of x are among the ascending `values`."""
    return np.searchsorted(values, x + _NEAR) > np.searchsorted(values, x - _NEAR)


def _smooth(batch: Floats) -> bool:
    """Return whether neighbours are alike, as in a picture that was resized after it was scaled."""
    x = batch.reshape(-1)
    return bool(x.size >= 64 and np.square(x[1:] - x[:-1]).mean() < x.var())


def _reach(edge: Input) -> NDArray[np.float64]:
    """Find the largest value that each channel's quantizer tells apart, if that shows its scale."""
    if edge.multiplier is not None:
        with np.errstate(divide="ignore"):
            reach = edge.encoding.high / np.abs(edge.multiplier, dtype=np.float64)
    else:
        assert edge.levels is not None
        reach = np.abs(edge.levels[:, [0, -1]], dtype=np.float64).max(axis=1)
    if edge.encoding.bits == 8:
        return reach
    # A narrow quantizer is meant to saturate, and a sign takes any scale.
    telling = edge.encoding.bits > 1 and len(edge.source_shape) == 3
    return np.maximum(reach, 1 if telling else np.inf)
