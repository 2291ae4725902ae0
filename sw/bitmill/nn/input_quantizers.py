"""Quantizers of a layer's input."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.errors import BitmillError
from bitmill.model import BIPOLAR, TERNARY, Encoding, unsigned
from bitmill.nn.step_functions import check_bits, inside, sign, ternary
from bitmill.support.arguments import checked


class InputQuantizer(nn.Module):
    """Gives ``integers(x) * unit``, with a surrogate gradient. A subclass defines the rule."""

    encoding: Encoding
    unit: float = 1.0
    """The float value of the integer 1."""
    window: tuple[float, float] = (-1.0, 1.0)
    """Where the gradient passes."""

    def integers(self, x: Tensor) -> Tensor:
        """Return values of the encoding, in a new tensor of x's float type."""
        raise NotImplementedError

    @property
    def spacing(self) -> float | None:
        """The step between its levels, if they are too many to deploy as thresholds.

        Conversion then rounds by one affine, which misses only values near a tie.
        """
        return None

    def clipped(self, x: Tensor) -> Tensor:
        """Clip x to the levels if there is a `spacing`, which shows conversion where to clip."""
        if (step := self.spacing) is None:
            return x
        return x.clamp(self.encoding.low * step, self.encoding.high * step)

    def gradient(self, x: Tensor, incoming: Tensor) -> Tensor:
        """Return the gradient to x, given the gradient to the quantized value."""
        return inside(incoming, x, *self.window)

    def relaxed(self, x: Tensor) -> Tensor:
        """Return the real-valued stand-in that pretraining uses."""
        return functional.hardtanh(x, *self.window)

    def forward(self, x: Tensor) -> Tensor:
        return _Quantize.apply(x, self)


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, quantizer: InputQuantizer) -> Tensor:
        context.save_for_backward(x)
        context.quantizer = quantizer
        values = quantizer.integers(x)
        return values if quantizer.unit == 1 else values.mul_(quantizer.unit)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return context.quantizer.gradient(*context.saved_tensors, incoming), None


class SignInput(InputQuantizer):
    """sign(x), where sign(0) = +1. The gradient passes where |x| < 1.

    Hubara et al., Binarized Neural Networks, 2016.
    """

    encoding = BIPOLAR

    def integers(self, x: Tensor) -> Tensor:
        return sign(x)


class BiRealInput(SignInput):
    """sign(x), with the gradient of a piecewise quadratic: 2 − 2|x| on (−1, 1), else 0.

    Liu et al., Bi-Real Net, 2018.
    """

    def gradient(self, x: Tensor, incoming: Tensor) -> Tensor:
        return x.abs().mul_(-2).add_(2).relu_().mul_(incoming)


class TernaryInput(InputQuantizer):
    """+1 above Δ, −1 below −Δ, else 0. The gradient passes where |x| < 1.

    Δ = `ratio` · mean|x| over one sample's whole tensor; `ratio` is the paper's δ. With
    ``delta="frozen"``, evaluation uses `running_delta`, the running mean of Δ, which folds into
    plain thresholds. Wan et al., TBN, 2018.
    """

    encoding = TERNARY
    running_delta: Tensor

    @checked
    def __init__(
        self,
        ratio: float = 0.4,
        delta: Literal["frozen", "sample"] = "frozen",
        momentum: float = 0.1,
    ) -> None:
        super().__init__()
        if not 0 <= ratio < float("inf"):
            raise BitmillError(f"TernaryInput needs a ratio of 0 or more, not {ratio}.")
        self.ratio, self.per_sample, self.momentum = ratio, delta == "sample", momentum
        # It starts at the Δ of a standard normal, which is what a batch norm gives.
        self.register_buffer("running_delta", torch.tensor(ratio * (2 / torch.pi) ** 0.5))

    def sample_delta(self, x: Tensor) -> Tensor:
        """Return each sample's Δ, shaped to broadcast against x."""
        return self.ratio * x.abs().mean(tuple(range(1, x.dim())), keepdim=True)

    def integers(self, x: Tensor) -> Tensor:
        if not (self.training or self.per_sample):
            return ternary(x, self.running_delta)
        delta = self.sample_delta(x)
        if self.training:
            self.running_delta.lerp_(delta.detach().mean(dtype=torch.float32), self.momentum)
        # Training on the batch's mean Δ matches what a frozen network will compute.
        return ternary(x, delta if self.per_sample else delta.mean())

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}, delta={'sample' if self.per_sample else 'frozen'!r}"


class DoReFaInput(InputQuantizer):
    """round(n · clip(x, 0, 1)) / n, for n = 2^bits − 1. The gradient passes where 0 < x < 1.

    Zhou et al., DoReFa-Net, 2016.
    """

    window = (0.0, 1.0)

    @checked
    def __init__(self, bits: int = 2) -> None:
        super().__init__()
        self.encoding = unsigned(check_bits(bits, "activations"))
        self.top = self.encoding.high
        self.unit = 1 / self.top

    def integers(self, x: Tensor) -> Tensor:
        return x.clamp(0, 1).mul_(self.top).round_()

    def extra_repr(self) -> str:
        return f"bits={self.encoding.bits}"
