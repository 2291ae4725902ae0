"""Which ATen ops bitmill knows, and who describes each to the fold's builder."""

from collections.abc import Mapping
from functools import cache

import torch
from torch.fx.node import map_aggregate

from bitmill.fold import Builder, View
from bitmill.support.record import require
from bitmill.tracing import elementwise, layers, moves
from bitmill.tracing.dependence import Slot
from bitmill.tracing.moves import BATCH, JOINS, MOVES
from bitmill.tracing.network import is_layer
from bitmill.tracing.recording import ESCAPES, Call

__all__ = ["BATCH", "KNOWN", "describe", "require_supported"]

KNOWN = {"dropout", *layers.HANDLERS, *elementwise.KNOWN, *JOINS, *MOVES}
"""The ops to record whole. Torch takes any other apart, if it can."""

_NORMALIZE = "Train with a batch norm in its place"
_INSTANCE_NORMS = torch.nn.InstanceNorm1d, torch.nn.InstanceNorm2d
_WAYS_OUT = {
    "native_group_norm": _NORMALIZE,
    "native_layer_norm": _NORMALIZE,
    **dict.fromkeys(("argmax", "topk", "sort"), "Return the scores, and rank them outside"),
}
_OTHERWISE = (
    "Use convolutions, dense layers, batch norm, activations, pools and reshapes, or move this "
    "step out of the network"
)


def require_supported(call: Call) -> None:
    require(
        call.kind not in ESCAPES,
        "it hands a tensor's values to Python, as `if`, `item` and `numpy` do. Keep the forward "
        "free of branches on its data, and remove hooks that log it",
    )
    require(
        call.kind not in ("dropout", "bernoulli"),
        "it drops values in eval mode too. Pass training=self.training",
    )
    require(
        not isinstance(call.module, torch.nn.RNNBase | torch.nn.MultiheadAttention),
        f"bitmill has no integer form of {type(call.module).__name__}. Use 1-D convolutions",
    )
    require(
        not (isinstance(call.module, _INSTANCE_NORMS) and not call.module.track_running_stats),
        f"bitmill has no integer form of {type(call.module).__name__}. {_NORMALIZE}",
    )
    known = call.kind in KNOWN or call.kind == "quantizer" or _pointwise(call.kind)
    library = is_layer(call.module) and type(call.module).forward.__module__.startswith("torch.")
    what = call.kind.removeprefix("native_")
    what = f"{type(call.module).__name__}'s {what}" if library else what
    require(known, f"bitmill has no integer form of {what}. {_WAYS_OUT.get(call.kind, _OTHERWISE)}")


def describe(builder: Builder, call: Call, views: Mapping[int, View]) -> list[View]:
    """Return the views of the results of a call that is no move, or of the first few."""
    if call.kind in JOINS:
        return [moves.join(builder, call, views)]
    if call.kind in layers.HANDLERS:
        arguments = map_aggregate(
            call.arguments, lambda x: views[x.number] if isinstance(x, Slot) else x
        )
        y = layers.describe(builder, call, *arguments)
    else:
        y = elementwise.describe(builder, call, views)
    require(call.results[0].shape == (BATCH, *y.index.shape), "it must keep the batch axis first")
    return [y]


@cache
def _pointwise(kind: str) -> bool:
    packet = getattr(torch.ops.aten, kind, None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in form.tags for form in forms)
