"""Ops that only move elements. Each is followed by running it on the elements' numbers."""

from collections.abc import Mapping

import numpy as np
import torch

from bitmill.fold import Builder, View
from bitmill.fold.following import Scrambled, batch_numbers, follow
from bitmill.support.record import require
from bitmill.tracing.dependence import Slot
from bitmill.tracing.network import tensors_of
from bitmill.tracing.recording import Call

BATCH = 2
"""The samples in the recorded run: enough that no reshape can be mistaken about the batch axis."""

JOINS = {"cat", "stack"}
MOVES = {
    "view", "_unsafe_view", "reshape", "flatten", "unflatten", "permute", "transpose", "squeeze",
    "unsqueeze", "slice", "select", "split", "split_with_sizes", "unbind", "index", "index_select",
    "flip", "roll", "expand", "repeat", "repeat_interleave", "channel_shuffle", "pixel_shuffle",
    "pixel_unshuffle", "_pad_circular", "gather", "rot90",
    *(f"{kind}{rank}d" for rank in (1, 2) for kind in (
        "upsample_nearest", "_upsample_nearest_exact", "reflection_pad", "replication_pad",
    )),
}  # fmt: skip


def move(call: Call, x: View | Scrambled) -> list[View | Scrambled]:
    require(
        call.operands == [call.arguments[0]],
        "it chooses elements by their values. Use torch.where, or move this out of the network",
    )
    index = batch_numbers(x, BATCH)
    # Floats, since not every op takes integers. Upsampling must see the type that it really does.
    dtype = np.float32 if index.max(initial=0) < 2**24 else np.float64
    op = getattr(torch.ops.aten, "reshape" if call.kind.endswith("view") else call.kind)
    results = op(torch.from_numpy(index.astype(dtype)), *call.arguments[1:], **call.keywords)
    return [follow(x, y.numpy().astype(np.int64), BATCH) for y in tensors_of(results)]


def join(builder: Builder, call: Call, views: Mapping[int, View]) -> View:
    given, axis = call.arguments
    axis %= len(call.results[0].shape)
    require(axis, "it joins tensors along the batch axis. Join them along another")
    given = [x for x in given if all(x.shape)]
    parts = [views[x.number] for x in given if isinstance(x, Slot)]
    if call.kind == "stack":
        parts = [x.arranged(np.expand_dims(x.index, axis - 1)) for x in parts]
    y = builder.concat(parts, axis)
    # Constants are padding, as the zeros are that widen a shortcut.
    ends = [isinstance(x, Slot) for x in given]
    first, last = ends.index(True), len(ends) - ends[::-1].index(True)
    for place, x in (*reversed(list(enumerate(given[:first]))), *enumerate(given[first:], first)):
        if isinstance(x, Slot):
            continue
        require(
            not first < place < last and x.min() == x.max(),
            "it joins a constant. That must come first or last, and hold one value",
        )
        margins = np.zeros((y.index.ndim + 1, 2), int)
        margins[axis, int(place >= last)] = x.shape[axis] if call.kind == "cat" else 1
        y = builder.pad(y, margins.tolist(), float(x.min()))
    return y
