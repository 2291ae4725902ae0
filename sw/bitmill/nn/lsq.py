"""Quantizers that learn their step size."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bitmill.errors import BitmillError
from bitmill.model import Encoding, signed, unsigned
from bitmill.nn.input_quantizers import InputQuantizer
from bitmill.nn.starting import Starting, best_steps
from bitmill.nn.step_functions import inside
from bitmill.nn.weight_quantizers import WeightQuantizer
from bitmill.support.arguments import checked

_MOST_BITS_BY_THRESHOLDS = 6


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, step: Tensor, low: int, high: int) -> Tensor:
        scaled = x / step
        integers = scaled.clamp(low, high).round_()
        context.save_for_backward(scaled, integers)
        context.limits, context.shape = (low, high), step.shape
        return integers * step

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, Tensor, None, None]:
        scaled, integers = context.saved_tensors
        slope = inside(scaled, scaled, *context.limits).neg_().add_(integers).mul_(incoming)
        axes = tuple(range(1 if context.shape else 0, slope.dim()))
        to_step = slope.sum(axes, dtype=torch.promote_types(slope.dtype, torch.float32))
        return inside(incoming, scaled, *context.limits), to_step.view(context.shape), None, None


class LsqInput(Starting, InputQuantizer):
    """s · round(clip(x / s)), where the step s is learned, as its logarithm.

    The gradient to x passes inside the range. That to s is round(x / s) − x / s there, and the
    limit outside. s starts where it errs least on the first samples, and these decide `signed` if
    that is None. Esser et al., Learned Step Size Quantization, 2020.
    """

    @checked
    def __init__(self, bits: int = 4, signed: bool | None = None) -> None:
        super().__init__()
        self.bits, self.signed = _check(bits), signed
        self.log_step = nn.Parameter(torch.zeros(()))
        self.expect(4, signed is not False)

    def expect(self, peak: float, negative: bool) -> None:
        """Until there are samples, be ready for bell-shaped values that reach about `peak`."""
        self.encoding = self._encoding(negative)
        self._set_step(peak * min(1, (self.bits + 1) / 7) / self.encoding.high)

    def set_state(self, state: int) -> None:
        # The state is the width, negative if signed. A step that was learned at another is no use.
        super().set_state(state if abs(state) == self.bits else 0)
        if self.started:
            self.encoding = self._encoding(state < 0)

    @property
    def unit(self) -> Tensor:  # type: ignore[override]
        return self.log_step.exp()

    @property
    def spacing(self) -> float | None:
        return float(self.unit.detach()) if self.bits > _MOST_BITS_BY_THRESHOLDS else None

    def integers(self, x: Tensor) -> Tensor:
        return (x / self.unit.detach()).clamp_(self.encoding.low, self.encoding.high).round_()

    def relaxed(self, x: Tensor) -> Tensor:
        return self(x)  # It has no real-valued stage: its step must go on learning.

    def forward(self, x: Tensor) -> Tensor:
        if self.due:
            self.start(x)
        if not torch.is_grad_enabled():
            return self.integers(self.clipped(x)) * self.unit
        return _Round.apply(x, self.unit, self.encoding.low, self.encoding.high)

    def start(self, x: Tensor) -> None:
        negative = bool((x < 0).any()) if self.signed is None else self.signed
        self.set_state(-self.bits if negative else self.bits)
        x = x if negative else x.relu()
        self._set_step(float(best_steps(x.reshape(1, -1), self.encoding)))

    def _set_step(self, step: float) -> None:
        self.log_step.detach().fill_(math.log(step))

    def _encoding(self, negative: bool) -> Encoding:
        return signed(self.bits) if negative else unsigned(self.bits)

    def extra_repr(self) -> str:
        return str(self.encoding)


class LsqWeights(Starting, WeightQuantizer):
    """s · round(clip(W / s)) in signed integers, with the gradients of `LsqInput`.

    Each filter learns the logarithm of s over its own root mean square, so s follows weights that
    grow or are replaced.
    """

    @checked
    def __init__(self, bits: int = 4) -> None:
        super().__init__()
        self.encoding = signed(_check(bits))
        self.log_step = nn.Parameter(torch.zeros(0))

    def bind(self, weight: Tensor) -> None:
        reach = min(4, 1 + (self.encoding.bits - 2) * 0.7)
        first = math.log(reach / self.encoding.high)
        self.log_step = nn.Parameter(weight.new_full((len(weight),), first))

    def set_state(self, state: int) -> None:
        super().set_state(state if state == self.encoding.bits else 0)

    def split(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        step = self._step(latent)
        return (latent / step).clamp_(self.encoding.low, self.encoding.high).round_(), step

    def forward(self, weight: Tensor) -> Tensor:
        if self.due:
            self.start(weight)
        return _Round.apply(weight, self._step(weight), self.encoding.low, self.encoding.high)

    def start(self, weight: Tensor) -> None:
        self.set_state(self.encoding.bits)
        steps = best_steps(weight.flatten(1), self.encoding).flatten()
        self.log_step.detach().copy_((steps / _root_mean_square(weight)).log())

    def _step(self, weight: Tensor) -> Tensor:
        steps = self.log_step.exp() * _root_mean_square(weight)
        return steps.view(-1, *[1] * (weight.dim() - 1))

    def extra_repr(self) -> str:
        return str(self.encoding)


def _root_mean_square(weight: Tensor) -> Tensor:
    """Return each filter's root mean square, or 1 for one that is all zeros."""
    size = weight.detach().flatten(1).square().mean(1).sqrt()
    return size.where(size > 0, 1)


def _check(bits: int) -> int:
    if bits not in range(2, 9):
        raise BitmillError(f"learned step sizes take 2 to 8 bits, not {bits}.")
    return bits
