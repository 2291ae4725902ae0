"""Ops that only move elements. Each is followed by running it on the elements' numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate

from bitmill.fold import Builder, View
from bitmill.record import require
from bitmill.tracing.network import tensors_of
from bitmill.tracing.recording import Call, Slot

BATCH = 2
"""The samples in the recorded run: enough that no reshape can be mistaken about the batch axis."""

REARRANGING = {
    "view", "_unsafe_view", "reshape", "flatten", "unflatten", "permute", "transpose", "squeeze",
    "unsqueeze", "slice", "select", "expand",
}  # fmt: skip


def describe(builder: Builder, call: Call, views: Mapping[int, View]) -> list[View]:
    (x,) = (views[slot.number] for slot in call.operands)
    size = x.node.size

    def numbers(argument: Any) -> Any:
        if not isinstance(argument, Slot):
            return argument
        return torch.from_numpy(np.stack([x.index, x.index + size]))

    op = getattr(torch.ops.aten, "reshape" if call.kind.endswith("view") else call.kind)
    results = []
    for result in tensors_of(op(*map_aggregate(call.arguments, numbers), **call.keywords)):
        moved = result.numpy()
        require(
            moved.ndim and len(moved) == BATCH and np.array_equal(moved[1], moved[0] + size),
            "it moves the batch axis. Keep that first, as in x.view(x.size(0), -1)",
        )
        require(
            np.array_equal(np.sort(moved[0], axis=None), np.arange(size)),
            "it takes part of a tensor. Use a strided pool or a convolution",
        )
        results.append(x.arranged(moved[0]))
    return results
