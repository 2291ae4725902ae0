"""Modules that take their first values from data, and the pass that shows them some."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bitmill.model import Encoding

_MOST_VALUES = 1 << 16


class Starting(nn.Module):
    """A module that starts from the first batch that it trains on, or from the one `start` shows.

    Its `state` is stored with the weights, and mirrored in Python so that no step waits for a GPU.
    """

    stored_state: Tensor
    measures_data = False
    """Whether it holds facts of the data, which a run on other data must measure again."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("stored_state", torch.tensor(0))
        self.state, self.listening = 0, False

    @property
    def started(self) -> bool:
        return self.state != 0

    @property
    def due(self) -> bool:
        """Whether it should start from the batch at hand."""
        return not self.started and (self.training or self.listening)

    def set_state(self, state: int) -> None:
        """Set the state, where 0 means not started. A subclass gives meaning to other values."""
        self.state = state
        self.stored_state.fill_(state)

    def load_nothing(self) -> None:
        """Take on what fits weights that were trained without this module."""
        self.set_state(0)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if f"{prefix}stored_state" in state_dict:
            super()._load_from_state_dict(state_dict, prefix, *arguments)
            self.set_state(int(self.stored_state))
        else:
            self.load_nothing()


@torch.no_grad()
def start(network: nn.Module, samples: Tensor, batch_statistics: bool = False) -> None:
    """Start from one batch whatever has not started, in the order in which the network runs it.

    Batch norms use the batch's statistics if they were never trained, or with `batch_statistics`.
    """
    waiting = [m for m in network.modules() if isinstance(m, Starting) and not m.started]
    if not waiting:
        return
    with _evaluating(network):
        norms = [m for m in network.modules() if isinstance(m, _BatchNorm) and len(samples) > 1]
        fresh = [m for m in norms if m.track_running_stats and (batch_statistics or untrained(m))]
        try:
            for module in waiting:
                module.listening = True
            for norm in fresh:
                norm.train().track_running_stats = False
            network(samples.clone())
        finally:
            for module in waiting:
                module.listening = False
            for norm in fresh:
                norm.track_running_stats = True


def untrained(norm: _BatchNorm) -> bool:
    return norm.running_var is None or bool((norm.running_var == 1).all())


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def best_steps(rows: Tensor, encoding: Encoding) -> Tensor:
    """Return a column with each row's best step: that at which rounding errs least.

    The few largest values matter more to a network than their squared error says. So errors are
    cubed, and the more bits there are, the less may be clipped: at 8, nothing.
    """
    rows = rows.detach().float()
    peaks = rows.abs().amax(1, keepdim=True)
    if len(rows) == 1 and rows.numel() > _MOST_VALUES:
        chosen = torch.randint(rows.numel(), (_MOST_VALUES,), generator=torch.Generator())
        rows = rows[:, chosen.to(rows.device)]
    widest = peaks.where(peaks > 0, 1) / encoding.high
    fewer_bits = 8 - encoding.bits
    shares = torch.logspace(0, -fewer_bits / 4, 1 + 6 * fewer_bits, device=rows.device)
    errors = []
    for share in shares:
        x = rows / (widest * share)
        errors.append(x.sub_(x.clamp(encoding.low, encoding.high).round_()).norm(3, dim=1) * share)
    return widest * shares[torch.stack(errors).argmin(0), None]
