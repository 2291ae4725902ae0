"""Ops that torch does not take apart, in terms of others. They take ATen's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


def _fake_quantize(x: Tensor, scale: Any, zero: Any, axis: int, low: int, high: int) -> Tensor:
    shape = [-1 if place == axis % x.dim() else 1 for place in range(x.dim())]
    scale, zero = scale.reshape(shape), zero.reshape(shape)
    return (x * (1 / scale)).round().clamp(low - zero, high - zero) * scale


def _fused_fake_quantize(
    x: Tensor, observing: Tensor, enabled: Tensor, least: Tensor, most: Tensor, scale: Tensor,
    zero: Tensor, rate: float, low: int, high: int, axis: int, *_: bool,
) -> Tensor:  # fmt: skip
    """Return what torch.ao's quantization-aware training inserts.

    `private_copy` refuses its observer.
    """
    return _fake_quantize(x, scale, zero, axis, low, high) if enabled else x.clone()


SPELT_OUT: dict[str, Callable[..., Tensor]] = {
    "glu": _glu,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "lerp": lambda a, b, share: a * (1 - share) + b * share,
    "fake_quantize_per_channel_affine": _fake_quantize,
    "fused_moving_avg_obs_fake_quant": _fused_fake_quantize,
    "_convolution": lambda *arguments: torch.convolution(*arguments[:9]),  # From torch.jit.trace.
}
