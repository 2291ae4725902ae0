"""Which tensors depend on the input, kept by their place in memory.

A Python object would not do, because `x.data = y` and ops in place change what one holds.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bitmill.support.record import require

_Place = tuple[Any, ...]


@dataclass(frozen=True)
class Slot:
    """A tensor that depends on the input."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Memory:
    def __init__(self) -> None:
        self._slots: WeakKeyDictionary[Any, dict[_Place, Slot]] = WeakKeyDictionary()
        self._wholes: WeakKeyDictionary[Any, dict[_Place, tuple[_Place, int]]] = WeakKeyDictionary()

    def slot(self, x: Any) -> Slot | None:
        views = self._slots.get(x.untyped_storage()) if isinstance(x, Tensor) else None
        require(
            views is None or _place(x) in views,
            "it reads a tensor that was changed in place through another view. Use torch.cat, or "
            "an op that is not in place",
        )
        return None if views is None else views[_place(x)]

    def written(self, x: Tensor) -> Slot | None:
        """Return `slot`, for a tensor that has just been written to, perhaps with a constant."""
        return self._slots.get(x.untyped_storage(), {}).get(_place(x))

    def remember(self, x: Tensor, slot: Slot) -> None:
        self._slots.setdefault(x.untyped_storage(), {})[_place(x)] = slot

    def forget(self, x: Tensor) -> None:
        """Forget what was known of a tensor's memory, once it has been written to."""
        storage = x.untyped_storage()
        if x.numel() * x.element_size() == storage.nbytes():
            self._slots.pop(storage, None)
        elif storage in self._slots:
            self._slots[storage].clear()

    def note_slice(self, part: Tensor, whole: Tensor, axis: int) -> None:
        if part.shape != whole.shape and part.stride() == whole.stride():
            self._wholes.setdefault(part.untyped_storage(), {})[_place(part)] = _place(whole), axis

    def whole_of(self, part: Tensor) -> tuple[Tensor, int, int] | None:
        """If a tensor is a slice, return what it was cut from, along which axis, and where it
        starts.
        """
        if (found := self._wholes.get(part.untyped_storage(), {}).get(_place(part))) is None:
            return None
        (offset, shape, strides, _), axis = found
        start = (int(part.storage_offset()) - offset) // strides[axis]
        return part.as_strided(shape, strides, offset), axis, start


def _place(x: Tensor) -> _Place:
    return x.storage_offset(), x.shape, x.stride(), x.dtype
