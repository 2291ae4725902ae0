"""Quicker ways to compute torch's own layers, for the length of a training run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def fast_paths(network: nn.Module) -> Iterator[None]:
    """Replace the forward of each PReLU on a CPU, where torch's costs more than a convolution."""
    slow = [m for m in network.modules() if type(m) is nn.PReLU and m.weight.is_cpu]
    for module in slow:
        module.forward = partial(_prelu, module.weight)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for module in slow:
            del module.forward


def _prelu(slopes: Tensor, x: Tensor) -> Tensor:
    return _PReLU.apply(x, slopes) if x.dim() > 1 else functional.prelu(x, slopes)


class _PReLU(torch.autograd.Function):
    """x + (slope − 1) · min(x, 0)."""

    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        # Spread over a whole sample in x's layout, so that every loop is long and vectorized.
        bend = torch.empty_like(x[:1]).copy_((slopes - 1).view((-1,) + (1,) * (x.dim() - 2)))
        negative = x.clamp_max(0)
        context.save_for_backward(x, negative, bend)
        context.slopes = len(slopes)
        return torch.addcmul(x, negative, bend)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, Tensor]:
        x, negative, bend = context.saved_tensors
        scratch = negative * incoming
        # In half precision, a product with ones sums the samples several times faster than `sum`.
        samples = scratch.movedim(1, -1).flatten(1)
        slopes = (
            (samples.new_ones(1, len(samples)) @ samples).view(-1, context.slopes).float().sum(0)
        )
        below = torch.le(x, 0, out=scratch).mul_(bend)
        return torch.addcmul(incoming, below, incoming, out=scratch), slopes
