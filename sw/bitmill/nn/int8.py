"""The 8-bit grids on which real layers are deployed, as quantizers to train with."""

from typing import Any

import torch
from torch import Tensor

from bitmill.model import signed, unsigned
from bitmill.nn.input_quantizers import InputQuantizer
from bitmill.nn.starting import Starting
from bitmill.nn.step_functions import inside
from bitmill.nn.weight_quantizers import WeightQuantizer

_UNSIGNED, _SIGNED, _FIXED = 1, 2, 4
_FAINT = 16
"""A channel of the input that is this many times weaker than the strongest is amplified."""


class Int8Weights(WeightQuantizer):
    """s · round(W / s), where s = max|W| / 127 of each filter. The gradient passes unchanged."""

    encoding = signed(8)

    def split(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        peaks = latent.abs().amax(tuple(range(1, latent.dim())), keepdim=True)
        step = peaks.where(peaks > 0, 1) / self.encoding.high
        return (latent / step).round_(), step


class Int8Input(Starting, InputQuantizer):
    """round(clip(m · x)) / m, where m follows the running mean of each batch's largest |x|.

    Before the `first` layer, samples that lie on such a grid, as pixels do, keep it for good.
    If that layer has `channels` in very different units, each gets a power of two as its `gain`.
    """

    multiplier: Tensor
    gain: Tensor
    measures_data, momentum = True, 0.1

    def __init__(self, first: bool = False, channels: int = 1) -> None:
        super().__init__()
        self.first, self.encoding, self.amplifies = first, signed(8), False
        self.register_buffer("multiplier", torch.ones(()))
        self.register_buffer("gain", torch.ones(channels))

    def set_state(self, state: int) -> None:
        super().set_state(state)
        self.encoding = unsigned(8) if state & _UNSIGNED else signed(8)
        self.amplifies = self.started and bool((self.gain != 1).any())

    @property
    def unit(self) -> Tensor:  # type: ignore[override]
        return 1 / self.multiplier

    def integers(self, x: Tensor) -> Tensor:
        return (x * self.multiplier).clamp_(self.encoding.low, self.encoding.high).round_()

    @property
    def spacing(self) -> float:
        return 1 / float(self.multiplier)

    def clipped(self, x: Tensor) -> Tensor:
        # The model's own input quantizer is exact.
        return x if self.first else super().clipped(x)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and not self.state & _FIXED:
            peak = x.detach().abs().amax().float()
            unit = self.unit.lerp(peak / self.encoding.high, self.momentum)
            self.multiplier.copy_(self.multiplier.where(peak == 0, 1 / unit))
        return _Round.apply(x, self.multiplier.clone(), self.encoding.low, self.encoding.high)

    @torch.no_grad()
    def start(self, x: Tensor, axis: int) -> None:
        """Take the sign and the range from a batch whose channels lie along `axis`."""
        x = x.float().movedim(axis, -1)
        kind = _SIGNED if (x < 0).any() else _UNSIGNED
        self.gain.fill_(1)
        self.set_state(kind)
        if self.first and (exact := self._exact_multiplier(x)):
            self.multiplier.fill_(exact)
            self.set_state(kind | _FIXED)
            return
        peaks = x.abs().flatten(0, -2).amax(0)
        self.multiplier.fill_(self.encoding.high / (float(peaks.max()) or 1))
        if len(self.gain) > 1:
            ratio = peaks.max() / peaks
            self.gain.copy_(
                (ratio.log2().floor() - 1).exp2().where((ratio > _FAINT) & (peaks > 0), 1)
            )
            self.set_state(kind)

    def _exact_multiplier(self, x: Tensor) -> float | None:
        """Return the first usual one for pixels that holds every value without rounding."""
        for multiplier in 64, 255, 128, 256, 1:
            scaled = x * multiplier
            integers = scaled.round().clamp(self.encoding.low, self.encoding.high)
            # Samples that use a corner of the grid do not show that all others will stay on it.
            if (scaled - integers).abs().max() < 1e-3 and integers.abs().max() > 64:
                return multiplier
        return None

    def extra_repr(self) -> str:
        return str(self.encoding)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, multiplier: Tensor, low: int, high: int) -> Tensor:
        scaled = x * multiplier
        context.save_for_backward(scaled)
        context.limits = low - 1, high + 1
        return scaled.clamp(low, high).round_().div_(multiplier)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None, None, None]:
        return inside(incoming, context.saved_tensors[0], *context.limits), None, None, None
