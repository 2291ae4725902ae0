"""Ops that treat each element alone. The fold evaluates them with torch's own arithmetic."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from bitmill.fold import Builder, View
from bitmill.fold.float_steps import Clip, Column, Floats, Linear, Quantizer, Rectifier, column
from bitmill.fold.graph import SampleTernary
from bitmill.nn import InputQuantizer, TernaryInput
from bitmill.support.record import require
from bitmill.tracing.dependence import Slot
from bitmill.tracing.network import tensors_of
from bitmill.tracing.recording import Call

KNOWN = {
    "_prelu_kernel", "_to_copy", "fake_quantize_per_tensor_affine", "floor_divide", "hardswish",
    "index_put", "log_sigmoid", "masked_fill",
}  # fmt: skip
"""Those that torch does not tag as pointwise."""

_CLIPS = {
    "relu": lambda: (0, None),
    "clamp_min": lambda low: (low, None),
    "clamp_max": lambda high: (None, high),
    "clamp": lambda low, high: (low, high),
    "hardtanh": lambda low, high: (low, high),
}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}


def describe(builder: Builder, call: Call, views: Mapping[int, View]) -> View:
    operands = [views[slot.number] for slot in call.operands]
    x = operands[0]
    if call.kind == "quantizer":
        return _quantize(builder, call.module, x)
    if call.kind in _SIGNS and len(operands) == 2 and call.results[0].dtype != torch.bool:
        a, b = (
            y if factor == 1 else builder.linear(y, scale=factor)
            for y, factor in zip(operands, _factors(call), strict=True)
        )
        return builder.add(a, b)
    if call.kind == "mul" and len(operands) == 2:
        return builder.multiply(*operands)
    if call.kind in ("maximum", "minimum") and len(operands) == 2:
        return builder.extreme(x, operands[1], largest=call.kind == "maximum")
    given = [c for c in tensors_of(call.arguments) if isinstance(c, Tensor)]
    require(
        call.kind != "index_put" or all(c.numel() == 1 or c.dim() > 1 for c in given),
        "it assigns to chosen elements. Use torch.where",
    )
    if call.kind in ("clamp", "clamp_min", "clamp_max", "minimum", "maximum"):
        given = [c.nan_to_num() for c in given]  # A bound may be infinite.
    x, columns = builder.columns(x, *(constant(c, x) for c in given))
    function = _replay(call, columns)
    if len(operands) > 1:
        return builder.formula(function, x, *operands[1:])
    step = _known_step(call, function, columns)
    return builder.formula(function, x) if step is None else builder.step(x, step)


def constant(value: Any, x: View) -> np.ndarray:
    """Return a number or a tensor, as an array that broadcasts against one sample."""
    require(not isinstance(value, View), "its weights depend on the network's input")
    tensor = torch.as_tensor(value).detach()
    if tensor.dim() > x.index.ndim:
        require(tensor.eq(tensor[:1]).all(), "its constant differs from sample to sample")
        tensor = tensor[0]
    require(
        np.broadcast_shapes(tensor.shape, x.index.shape) == x.index.shape,
        "its constant is larger than the tensor. Expand the tensor first",
    )
    return tensor.double().numpy()


def on_arrays(function: Callable[..., Tensor]) -> Callable[..., Floats]:
    """Let the fold evaluate torch's own arithmetic."""

    def apply(*arrays: Floats) -> Floats:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            tensors = (torch.from_numpy(np.array(x, np.float32, order="C")) for x in arrays)
            return function(*tensors).float().numpy()

    return apply


def _quantize(builder: Builder, module: Any, x: View) -> View:
    assert isinstance(module, InputQuantizer)
    if isinstance(module, TernaryInput) and module.per_sample:
        return builder.step(x, SampleTernary(module.ratio))
    spacing = None if module.spacing is None else column(module.spacing)
    step = Quantizer(on_arrays(module.integers), module.encoding, column(1), column(0), spacing)
    return builder.step(x, step)


def _factors(call: Call) -> tuple[float, float]:
    """Return what an add or a subtraction multiplies each of its two arguments by."""
    first, second = _SIGNS[call.kind]
    alpha = call.keywords.get("alpha", call.arguments[2] if len(call.arguments) > 2 else 1)
    return (first * alpha, second) if call.kind == "rsub" else (first, second * alpha)


def _replay(call: Call, columns: list[Column]) -> Callable[..., Floats]:
    """Return the call as a function of ``[channel, k]`` arrays, one for each of its slots."""
    op = getattr(torch.ops.aten, call.kind)

    def run(*operands: Tensor) -> Tensor:
        numbers = [torch.from_numpy(c) for c in columns]
        shape = np.broadcast_shapes(*(x.shape for x in (*operands, *numbers)))
        slots, constants = iter(operands), iter(numbers)

        def fill(x: Any) -> Any:
            if isinstance(x, Slot):
                return next(slots).to(x.dtype).expand(shape)
            if isinstance(x, Tensor):
                value = next(constants).to(x.dtype)
                return value.expand(shape) if x.numel() > 1 else value.reshape(())
            return x

        return op(*map_aggregate(call.arguments, fill), **call.keywords)

    return on_arrays(run)


def _known_step(
    call: Call, function: Callable[..., Floats], columns: list[Column]
) -> Linear | Clip | Rectifier | None:
    """Return the step for a call on one tensor, if it is evidently a line, a clip or a
    rectifier.
    """
    kind, first = call.kind, isinstance(call.arguments[0], Slot)
    constants = iter(columns)
    others = [
        next(constants) if isinstance(x, Tensor) else x
        for x in call.arguments
        if not isinstance(x, Slot)
    ]
    if not call.results[0].dtype.is_floating_point:
        return None
    if kind in _SIGNS:
        own, other = _factors(call)[:: 1 if first else -1]
        return Linear(function, column(own), other * column(others[0]), learned=bool(columns))
    if kind in ("mul", "neg") or (kind == "div" and first and not any(call.keywords.values())):
        factor = column(others[0] if others else -1)
        require(kind != "div" or factor.all(), "it divides by zero")
        scale = 1 / factor if kind == "div" else factor
        return Linear(function, scale, column(0), learned=bool(columns))
    if kind in _CLIPS and first and all(np.size(bound) == 1 for bound in others):
        low, high = _CLIPS[kind](*others)  # type: ignore[operator]
        return Clip.of(
            *(far if b is None else column(b).item() for b, far in ((low, -np.inf), (high, np.inf)))
        )
    if kind in ("abs", "leaky_relu", "_prelu_kernel") and first:
        return Rectifier.of(others[0] if others else -1)
    return None
