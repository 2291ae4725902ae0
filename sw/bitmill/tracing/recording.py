"""Running a network's own forward, and noting each ATen op that depends on its input.

Hooks, parametrizations, subclasses and autograd functions need no care: they run as they always do.
Whatever does not depend on the input, such as quantizing weights, is simply computed.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from bitmill.nn import InputQuantizer
from bitmill.tracing.dependence import Memory, Slot
from bitmill.tracing.network import Scope, tensors_of
from bitmill.tracing.spelling import SPELT_OUT

ESCAPES = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose", "resolve_conj"}
"""Ops that hand values to Python. The last is the first thing that `numpy` and `tolist` call."""
_COPIES = {"alias", "clone", "contiguous", "detach", "resolve_neg", "to", "_to_copy", "copy"}
_OVERLOADED = {torch.ops.aten.max.other: "maximum", torch.ops.aten.min.other: "minimum"}


@dataclass(frozen=True, eq=False)
class Call:
    """One op, with a `Slot` in place of each tensor that depends on the input."""

    name: str
    """What the user calls it."""
    module: nn.Module
    """The innermost module that was running."""
    kind: str
    """The op's name, in the form that is not in place."""
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    """Both are complete: every default has been filled in."""
    results: tuple[Slot, ...]

    @property
    def operands(self) -> list[Slot]:
        return [x for x in tensors_of([self.arguments, self.keywords]) if isinstance(x, Slot)]


Listener = Callable[[Call, list[Tensor]], None]


class Recorder(TorchDispatchMode):
    """Records the forward of a network that it may alter. Unless `known`, ops are taken apart."""

    def __init__(self, network: nn.Module, known: Collection[str]) -> None:
        super().__init__()
        self.network, self.scope, self._known = network, Scope(network), known
        for module in network.modules():
            if isinstance(module, InputQuantizer):
                vars(module)["integers"] = partial(self._quantize, module, module.integers)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Shielding this mode from torch.compile would take a second, to import that.

    def record(self, batch: Tensor, listen: Listener) -> tuple[list[Any], list[Slot | None]]:
        """Run a batch, which is slot 0. Give the outputs, and the slot of each."""
        self._memory = Memory()
        self._listen, self._count, self._paused = listen, 0, False
        self.scope.reset()
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            x = batch.clone()
            self._note("input", (), {}, [x])
            with self:
                outputs = tensors_of(self.network(x))
        return outputs, [self._memory.slot(y) for y in outputs]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind(op)
        if self._paused or kind.endswith("_like") or kind.startswith("new_"):
            return op(*args, **kwargs)
        given = {key: value for key, value in kwargs.items() if key != "out"}
        read = {"to": args[:1], "copy": args[1:2], "zero": (), "fill": args[1:]}.get(kind)
        sources = tensors_of([args, given] if read is None else read)
        slots = [slot for x in sources if (slot := self._memory.slot(x))]
        known = kind in self._known or kind in _COPIES or kind in ESCAPES
        spelt = None if "out" in kwargs else SPELT_OUT.get(op.overloadpacket.__name__)
        if slots and not known and (spelt or op._can_decompose()):
            with self.scope.within(kind), self:
                return (spelt or op.decompose)(*args, **kwargs)
        complete = map_aggregate(_complete(op, args, given), self._stand_in) if slots else None
        result = op(*args, **kwargs)
        if kind == "slice":
            self._memory.note_slice(result, args[0], args[1] if len(args) > 1 else 0)
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        with self._writing(result) if writes and isinstance(result, Tensor) else nullcontext():
            if complete:
                self._note_op(kind, complete[0], complete[1], slots[0], result)
        return result

    def _note_op(self, kind: str, arguments: Any, keywords: Any, first: Slot, result: Any) -> None:
        tensors = [y for y in tensors_of(result) if isinstance(y, Tensor)]
        idle = kind == "dropout" and not (arguments[1] and arguments[2])
        if kind not in _COPIES and not idle:
            self._note(kind, arguments, keywords, tensors)
        elif first.shape != result.shape:
            self._note("expand", (first, list(result.shape)), {}, tensors)
        elif first.dtype == result.dtype or result.is_floating_point():
            self._memory.remember(result, Slot(first.number, first.shape, result.dtype))
        else:
            self._note("_to_copy", (first,), {"dtype": result.dtype}, tensors)

    @contextmanager
    def _writing(self, part: Tensor) -> Iterator[None]:
        """An assignment to a slice is noted as a concatenation of it with what lies around it."""
        around, inner = [], part
        while found := self._memory.whole_of(inner):
            whole, axis, start = found
            end = start + inner.shape[axis]
            with self:
                sides = whole.split([start, end - start, whole.shape[axis] - end], axis)[::2]
                around.append((whole, axis, [side.clone() for side in sides]))
            inner = whole
        self._memory.forget(part)
        yield
        joined = part.clone() if around else part
        if around and (slot := self._memory.written(part)):
            self._memory.remember(joined, slot)
        for whole, axis, (before, after) in around:
            with self:
                joined = torch.cat([x for x in (before, joined, after) if x.numel()], axis)
            if slot := self._memory.slot(joined):
                self._memory.remember(whole, slot)

    def _quantize(self, module: InputQuantizer, integers: Any, x: Tensor) -> Tensor:
        """One of bitmill's quantizers is one call, which states its own encoding."""
        if self._paused or (slot := self._memory.slot(x)) is None:
            return integers(x)
        self._paused = True
        y = integers(x)
        with self.scope.inside(module):
            self._note("quantizer", (slot, module.encoding), {}, [y])
        self._paused = False
        return y

    def _note(self, kind: str, arguments: Any, keywords: Any, tensors: list[Tensor]) -> None:
        slots = [Slot(self._count + k, tuple(y.shape), y.dtype) for k, y in enumerate(tensors)]
        self._count += len(slots)
        for y, slot in zip(tensors, slots, strict=True):
            self._memory.remember(y, slot)
        name, module = self.scope.place(kind)
        self._listen(Call(name, module, kind, arguments, dict(keywords), tuple(slots)), tensors)

    def _stand_in(self, x: Any) -> Any:
        # A constant is copied, because the forward may yet change it in place.
        return (self._memory.slot(x) or x.detach().clone()) if isinstance(x, Tensor) else x


def _kind(op: Any) -> str:
    if op in _OVERLOADED:
        return _OVERLOADED[op]
    name = op.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def _complete(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return a call's positional and keyword-only arguments, with the schema's defaults."""
    formal = [argument for argument in op._schema.arguments if not argument.is_out]
    rest = [(a, kwargs.get(a.name, a.default_value)) for a in formal[len(args) :]]
    positional = (*args, *(value for a, value in rest if not a.kwarg_only))
    return positional, {a.name: value for a, value in rest if a.kwarg_only}
