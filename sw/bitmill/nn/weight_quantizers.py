"""Quantizers of a layer's weights."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from bitmill.model import BIPOLAR, TERNARY, Encoding, odd
from bitmill.nn.step_functions import check_bits, inside, sign, ternary
from bitmill.support.arguments import checked


class WeightQuantizer(nn.Module):
    """Gives integers times a scale per filter, with a straight-through gradient."""

    encoding: Encoding
    clipped = False
    """Whether the gradient stops where |W| ≥ 1."""

    def bind(self, weight: Tensor) -> None:
        """Make any parameters of the quantizer's own.

        The layer calls this once, with its weights.
        """

    def latent(self, weight: Tensor) -> Tensor:
        """Return what is rounded. The gradient through this step is the true one."""
        return weight

    def split(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Return the integers in a new tensor, and a scale that broadcasts against them."""
        raise NotImplementedError

    @torch.no_grad()
    def integers(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the integers in the weight's shape and type, and one scale for each filter."""
        integers, scale = self.split(self.latent(weight))
        return integers, scale.flatten().expand(len(weight))

    def forward(self, weight: Tensor) -> Tensor:
        return _Quantize.apply(self.latent(weight), self)


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, latent: Tensor, quantizer: WeightQuantizer) -> Tensor:
        context.save_for_backward(latent)
        context.clipped = quantizer.clipped
        integers, scale = quantizer.split(latent)
        return integers.mul_(scale)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None]:
        (latent,) = context.saved_tensors
        return inside(incoming, latent, -1, 1) if context.clipped else incoming, None


def _filter_mean(x: Tensor) -> Tensor:
    return x.mean(tuple(range(1, x.dim())), keepdim=True)


class BinaryWeights(WeightQuantizer):
    """α · sign(W), where sign(0) = +1. The gradient is not multiplied by α.

    α is mean|W| of each ``"filter"`` (Bi-Real Net, TBN, XNOR-Net), of the whole ``"layer"``
    (DoReFa-Net), or 1 for ``"none"`` (BNN). If `clipped`, the gradient passes only where |W| < 1.
    """

    encoding = BIPOLAR

    @checked
    def __init__(
        self, scale: Literal["filter", "layer", "none"] = "filter", clipped: bool = True
    ) -> None:
        super().__init__()
        self.scale, self.clipped = scale, clipped

    def split(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        if self.scale == "none":
            return sign(latent), latent.new_ones(())
        magnitude = latent.abs()
        return sign(latent), _filter_mean(magnitude) if self.scale == "filter" else magnitude.mean()

    def extra_repr(self) -> str:
        return f"scale={self.scale!r}, clipped={self.clipped}"


class TernaryWeights(WeightQuantizer):
    """±α where |W| > 0.7 · mean|W|, else 0, per filter. α is the mean |W| of those kept.

    The gradient passes unchanged. Li et al., Ternary Weight Networks, 2016.
    """

    encoding = TERNARY

    def split(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        integers = ternary(latent, 0.7 * _filter_mean(latent.abs()))
        kept = _filter_mean(integers.abs()).clamp_min(torch.finfo(latent.dtype).tiny)
        return integers, _filter_mean(integers * latent) / kept


class DoReFaWeights(WeightQuantizer):
    """2 · q(tanh W / (2 max|tanh W|) + ½) − 1, where q(r) = round(n · r) / n and n = 2^bits − 1.

    Only the rounding is straight-through. One bit has its own rule, mean|W| · sign(W) with an
    unclipped gradient. Zhou et al., DoReFa-Net, 2016.
    """

    @checked
    def __init__(self, bits: int = 1) -> None:
        super().__init__()
        self.encoding = odd(check_bits(bits, "weights"))
        self.top = self.encoding.high

    def latent(self, weight: Tensor) -> Tensor:
        if self.top == 1:
            return weight
        squashed = weight.tanh()
        return squashed / squashed.abs().max().clamp_min(1e-12)

    def split(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        if self.top == 1:
            return sign(latent), latent.abs().mean()
        codes = (latent / 2).add_(0.5).mul_(self.top).round_()
        return codes.mul_(2).sub_(self.top), latent.new_full((), 1 / self.top)

    def extra_repr(self) -> str:
        return f"bits={self.encoding.bits}"
