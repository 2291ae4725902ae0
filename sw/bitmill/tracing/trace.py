"""Describing a recorded forward to the fold's builder, and holding later runs to that record."""

from collections import ChainMap, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitmill.errors import BitmillError
from bitmill.fold import Builder, View, Watch, blame, build
from bitmill.fold.float_steps import Floats
from bitmill.fold.following import Scrambled
from bitmill.fold.refusals import cause_of
from bitmill.support.record import require
from bitmill.tracing import calls, moves
from bitmill.tracing.dependence import Slot
from bitmill.tracing.network import private_copy, tensors_of
from bitmill.tracing.recording import ESCAPES, Call, Listener, Recorder

_LATER_BATCH = calls.BATCH + 1
"""The fewest samples in a later run, so that each shows whether the batch's size matters."""
_VARIES = (
    "what it computes changes with the batch's size, with the data or from call to call. Keep "
    "x.size(0), random numbers and state out of its arithmetic"
)
_SCRAMBLES = "it moves the batch axis. Keep that first, as in x.view(x.size(0), -1)"


class Traced:
    """The fold's graph for a network, and a way to run the network's own forward beside it."""

    def __init__(self, net: nn.Module, samples: Floats) -> None:
        self._recorder = Recorder(private_copy(net), calls.KNOWN)
        self._name = type(self._recorder.network).__name__
        self._calls: list[Call] = []
        self._views: dict[int, View] = {}
        batch = np.resize(samples[: calls.BATCH], (calls.BATCH, *samples.shape[1:]))
        self._outputs = self._record(batch, lambda call, _: self._calls.append(call))[1]
        self._live = _needed(self._calls, self._outputs)
        with blame("network", self._name):
            self.graph = build("layer", samples.shape[1:], self._describe)
        self.input = self._views[0]

    def run(self, batch: Floats, watch: Watch) -> list[Floats]:
        """Return the outputs of the forward, which must do just what it did when it was
        recorded.
        """
        count, expected = len(batch), iter(self._calls)
        size = max(count, _LATER_BATCH)

        def listen(call: Call, tensors: list[Tensor]) -> None:
            first = next(expected, None)
            with blame("layer", call.name):
                require(first and first.kind == call.kind, _VARIES)
                assert first is not None
                require(first not in self._live or _same_call(first, call, size), _VARIES)
            for slot, y in zip(call.results, tensors, strict=True):
                if slot.number in self._views:
                    watch(self._views[slot.number], y[:count].detach().float().numpy())

        outputs, slots = self._record(batch[np.arange(size) % count], listen)
        with blame("network", self._name):
            require(_same(self._outputs, slots), _VARIES)
        return [y[:count].detach().float().numpy() for y in outputs]

    def _record(self, batch: Floats, listen: Listener) -> tuple[list[Tensor], list[Slot]]:
        try:
            outputs, slots = self._recorder.record(torch.from_numpy(batch), listen)
        except (BitmillError, MemoryError):
            raise
        except Exception as error:  # The user's forward may raise anything.
            raise BitmillError(
                f"layer '{self._recorder.scope.place('')[0]}' cannot be deployed: torch cannot run "
                f"it on {len(batch)} inputs of shape {batch.shape[1:]}: {str(error).rstrip('.')}."
            ) from error
        with blame("network", self._name):
            require(
                slots and all(slots), "it gives something that is not a tensor made from its input"
            )
        return outputs, [slot for slot in slots if slot]

    def _describe(self, builder: Builder) -> list[View]:
        """Go on past each refusal, so that one message lists them all."""
        views = self._views = {0: builder.input}
        refusals: dict[str, str] = {}
        scrambled: dict[int, Scrambled] = {}
        culprits: dict[int, str] = {}
        tensors = ChainMap[int, Any](views, scrambled)

        def blame_scrambled(slots: Sequence[Slot]) -> None:
            for slot in slots:
                if slot.number in scrambled:
                    refusals.setdefault(culprits[slot.number], _SCRAMBLES)

        for call in self._calls[1:]:
            if call not in self._live:
                continue
            builder.name, is_move = call.name, call.kind in moves.MOVES
            blame_scrambled(call.operands[is_move:])
            made: Sequence[View | Scrambled]
            try:
                calls.require_supported(call)
                if any(
                    slot.number not in (tensors if is_move else views) for slot in call.operands
                ):
                    require(refusals, "it uses indices. Take only the values of a max")
                    made = _stand_ins(builder, call)
                elif is_move:
                    made = moves.move(call, tensors[call.operands[0].number])
                else:
                    made = calls.describe(builder, call, views)
            except ValueError as error:
                refusals.setdefault(call.name, cause_of(error))
                made = _stand_ins(builder, call)
            for slot, y in zip(call.results, made, strict=False):
                if isinstance(y, View):
                    views[slot.number] = y
                else:  # It is refused only if later moves do not put the batch axis back.
                    scrambled[slot.number] = y
                    culprits[slot.number] = culprits.get(call.operands[0].number, call.name)
        blame_scrambled(self._outputs)
        if refusals:
            raise _refusal(self._name, refusals)
        require(
            all(slot.number in views for slot in self._outputs),
            "it gives indices. Return the scores, and take their largest outside the network",
        )
        return [views[slot.number] for slot in self._outputs]


def _needed(recorded: Sequence[Call], outputs: Sequence[Slot]) -> set[Call]:
    """Return the calls that lead to an output, or that Python may have acted on."""
    wanted, live = {slot.number for slot in outputs}, set()
    for call in reversed(recorded):
        if call.kind in ESCAPES:
            live.add(call)
        elif any(slot.number in wanted for slot in call.results):
            live.add(call)
            wanted.update(slot.number for slot in call.operands)
    return live


def _stand_ins(builder: Builder, call: Call) -> list[View]:
    shapes = [slot.shape for slot in call.results]
    plausible = all(2 <= len(shape) <= 4 and shape[0] == calls.BATCH for shape in shapes)
    return [builder.unknown(shape[1:]) for shape in shapes if plausible and min(shape)]


def _refusal(network: str, refusals: dict[str, str]) -> BitmillError:
    if len(refusals) == 1:
        ((name, cause),) = refusals.items()
        return BitmillError(f"layer '{name}' cannot be deployed: {cause}.")
    names = defaultdict(list)
    for name, cause in refusals.items():
        names[cause].append(f"'{name}'")
    lines = (f"\n- {', '.join(names[cause])}: {cause}." for cause in names)
    return BitmillError(
        f"{len(refusals)} layers of '{network}' cannot be deployed:{''.join(lines)}"
    )


def _same_call(first: Call, later: Call, size: int) -> bool:
    is_move = first.kind in moves.MOVES  # These are told the batch's size, and may put it anywhere.
    a, b = (
        tensors_of([call.arguments, call.keywords, [y.shape[not is_move :] for y in call.results]])
        for call in (first, later)
    )
    if is_move and len(a) == len(b):
        a = [
            y if isinstance(x, int) and x * size == y * calls.BATCH else x
            for x, y in zip(a, b, strict=True)
        ]
    return _same(a, b)


def _same(first: Sequence[Any], later: Sequence[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Slot) and isinstance(b, Slot):
            return a.number == b.number
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if a.shape != b.shape and a.dim() and a.shape[1:] == b.shape[1:]:
                a = a[:1].expand_as(b)
            return torch.equal(a, b)
        return type(a) is type(b) and bool(a == b)

    return len(first) == len(later) and all(map(same, first, later))
