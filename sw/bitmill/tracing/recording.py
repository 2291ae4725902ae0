"""Running a network's own forward, and noting each ATen op that depends on its input.

Hooks, parametrizations, subclasses and autograd functions need no care: they run as they always do.
Whatever does not depend on the input, such as quantizing weights, is simply computed.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from bitmill.nn import InputQuantizer
from bitmill.record import require
from bitmill.tracing.network import Scope, tensors_of

ESCAPES = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose", "resolve_conj"}
"""Ops that hand values to Python. The last is the first thing that `numpy` and `tolist` call."""
_COPIES = {"alias", "clone", "contiguous", "detach", "resolve_neg", "to", "_to_copy", "copy"}


@dataclass(frozen=True)
class Slot:
    """A tensor that depends on the input."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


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
        # By memory, not by Python object, because `x.data = y` and in-place ops change a tensor.
        self._slots: WeakKeyDictionary[Any, dict[Any, Slot]] = WeakKeyDictionary()
        self._listen, self._count, self._paused = listen, 0, False
        self.scope.reset()
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            x = batch.clone()
            self._note("input", (), {}, [x])
            with self:
                outputs = tensors_of(self.network(x))
        return outputs, [self._slot(y) for y in outputs]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = op.overloadpacket.__name__
        kind = kind if kind.endswith("__") else kind.removesuffix("_")
        if self._paused or kind.endswith("_like") or kind.startswith("new_"):
            return op(*args, **kwargs)
        given = {key: value for key, value in kwargs.items() if key != "out"}
        read = {"to": args[:1], "copy": args[1:2], "zero": (), "fill": args[1:]}.get(kind)
        sources = tensors_of([args, given] if read is None else read)
        slots = [slot for x in sources if (slot := self._slot(x))]
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if not slots:
            result = op(*args, **kwargs)
            if writes and isinstance(result, Tensor):
                self._forget(result)
            return result
        if op is torch.ops.aten.max.other:
            kind = "maximum"
        if not (kind in self._known or kind in _COPIES or kind in ESCAPES) and op._can_decompose():
            with self.scope.within(kind), self:
                return op.decompose(*args, **kwargs)
        arguments, keywords = map_aggregate(_complete(op, args, given), self._stand_in)
        result = op(*args, **kwargs)
        tensors = [y for y in tensors_of(result) if isinstance(y, Tensor)]
        if writes:
            self._forget(tensors[0])
        if kind == "dropout" and not (arguments[1] and arguments[2]):
            kind = "alias"
        if kind not in _COPIES:
            self._note(kind, arguments, keywords, tensors)
        elif slots[0].shape != result.shape:
            self._note("expand", (slots[0], list(result.shape)), {}, tensors)
        elif slots[0].dtype == result.dtype or result.is_floating_point():
            self._remember(result, Slot(slots[0].number, slots[0].shape, result.dtype))
        else:
            self._note("_to_copy", (slots[0],), {"dtype": result.dtype}, tensors)
        return result

    def _quantize(self, module: InputQuantizer, integers: Any, x: Tensor) -> Tensor:
        """One of bitmill's quantizers is one call, which states its own encoding."""
        if self._paused or (slot := self._slot(x)) is None:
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
            self._remember(y, slot)
        name, module = self.scope.place(kind)
        self._listen(Call(name, module, kind, arguments, dict(keywords), tuple(slots)), tensors)

    def _stand_in(self, x: Any) -> Any:
        # A constant is copied, because the forward may yet change it in place.
        return (self._slot(x) or x.detach().clone()) if isinstance(x, Tensor) else x

    def _slot(self, x: Any) -> Slot | None:
        views = self._slots.get(x.untyped_storage()) if isinstance(x, Tensor) else None
        require(
            views is None or _geometry(x) in views,
            "it reads a tensor that was changed in place through a slice or another view. Use "
            "torch.cat, or an op that is not in place",
        )
        return None if views is None else views[_geometry(x)]

    def _remember(self, x: Tensor, slot: Slot) -> None:
        self._slots.setdefault(x.untyped_storage(), {})[_geometry(x)] = slot

    def _forget(self, x: Tensor) -> None:
        """What was known of a tensor's memory no longer holds, once it has been written to."""
        storage = x.untyped_storage()
        if x.numel() * x.element_size() == storage.nbytes():
            self._slots.pop(storage, None)
        elif storage in self._slots:
            self._slots[storage].clear()


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.storage_offset(), x.shape, x.stride(), x.dtype


def _complete(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call's positional and keyword-only arguments, with the schema's defaults."""
    formal = [argument for argument in op._schema.arguments if not argument.is_out]
    rest = [(a, kwargs.get(a.name, a.default_value)) for a in formal[len(args) :]]
    positional = (*args, *(value for a, value in rest if not a.kwarg_only))
    return positional, {a.name: value for a, value in rest if a.kwarg_only}
