"""Muon: momentum, orthogonalized, for the filters of convolutions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Steps along the nearest orthogonal matrix to each weight's Nesterov momentum.

    Jordan et al., 2024. `torch.optim.Muon` takes only matrices, one at a time; this takes filters
    too, and weights of one shape together. A step's root mean square is about `lr`.
    """

    def __init__(
        self, weights: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    if not self.state[weight]:
                        self.state[weight]["momentum"] = torch.zeros_like(weight)
                    momentum = self.state[weight]["momentum"]
                    momentum.lerp_(weight.grad, 1 - group["momentum"])
                    alike[weight.shape].append(
                        (weight, weight.grad.lerp(momentum, group["momentum"]))
                    )
            for pairs in alike.values():
                # With channels last, a filter is already a row in memory.
                rows = torch.stack([step.movedim(1, -1).flatten(1) for _, step in pairs])
                steps = orthogonalize(rows, self.dtype).to(rows.dtype)
                size = group["lr"] * max(rows.shape[1:]) ** 0.5
                for (weight, _), step in zip(pairs, steps, strict=True):
                    filters = weight.mul_(1 - group["lr"] * group["weight_decay"]).movedim(1, -1)
                    filters.sub_(step.reshape(filters.shape), alpha=size)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring each matrix's singular values near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, factor, x, beta=3.4445)
    return x
