"""The quantizer of the gradient that reaches a layer's output."""

from typing import Any

import torch
from torch import Tensor, nn

from bitmill.nn.step_functions import check_bits
from bitmill.support.arguments import checked


class DoReFaGradient(nn.Module):
    """The identity, whose gradient g becomes 2m · (q(g / 2m + ½ + σ / n) − ½).

    q(r) = round(n · clip(r, 0, 1)) / n, n = 2^bits − 1, and m = max|g| of each sample. σ is
    uniform on (−½, ½), which makes the result unbiased; without `noise` it is 0.
    Zhou et al., DoReFa-Net, 2016.
    """

    @checked
    def __init__(self, bits: int = 6, noise: bool = True) -> None:
        super().__init__()
        self.bits, self.noise = check_bits(bits, "gradients", most=16), noise

    def quantize(self, gradient: Tensor) -> Tensor:
        """Return what flows back in place of `gradient`."""
        top = 2**self.bits - 1
        # Half precision is too coarse to add the noise without a bias.
        codes = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
        largest = codes.abs().amax(tuple(range(1, codes.dim())), keepdim=True)
        codes.div_(largest.where(largest > 0, 1)).add_(1).mul_(top / 2)
        if self.noise:
            codes.add_(torch.empty_like(codes).uniform_(-0.5, 0.5))
        values = codes.clamp_(0, top).round_().mul_(2 / top).sub_(1).mul_(largest)
        return values.to(gradient.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _QuantizeBackward.apply(x, self)

    def extra_repr(self) -> str:
        return f"bits={self.bits}, noise={self.noise}"


class _QuantizeBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, quantizer: DoReFaGradient) -> Tensor:
        context.quantizer = quantizer
        # A view could not be followed by an in-place ReLU or add.
        return x.clone()

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return context.quantizer.quantize(incoming), None
