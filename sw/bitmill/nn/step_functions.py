"""The step functions that quantizers share.

Comparisons write straight into a float tensor: on a CPU that is vectorized, and going through a
bool tensor is several times slower.
"""

import torch
from torch import Tensor

from bitmill.errors import BitmillError


def sign(x: Tensor) -> Tensor:
    """Return +1 where x ≥ 0, else −1."""
    return torch.ge(x, 0, out=torch.empty_like(x)).mul_(2).sub_(1)


def ternary(x: Tensor, delta: Tensor) -> Tensor:
    """Return +1 above `delta`, −1 below ``-delta``, else 0."""
    above = torch.gt(x, delta, out=torch.empty_like(x))
    return above.sub_(torch.lt(x, -delta, out=torch.empty_like(x)))


def inside(gradient: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """Return `gradient` where low < x < high, else 0, in one pass."""
    return torch.ops.aten.hardtanh_backward(gradient, x, low, high)


def check_bits(bits: int, what: str, most: int = 8) -> int:
    if bits not in range(1, most + 1):
        raise BitmillError(f"quantized {what} take 1 to {most} bits, not {bits}.")
    return bits
