"""Trying whether a network could be converted, before any time is spent on training it."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill import tracing
from bitmill.errors import BitmillError

_SIDES = (32, 224, 28, 8, 16, 64, 96, 128, 256, 299)
_LENGTHS = (128, 1024, 16, 32, 64, 100, 256, 512, 1000, 16000)
_MOST_TRIALS = 2


def require_convertible(network: nn.Module, first: nn.Module, shape: Sequence[int] | None) -> None:
    """Raise if conversion would. With no `shape`, usual ones that suit the `first` layer stand in.

    A refusal could then be the guess's own fault, so it counts only if the next one is refused too.
    """
    refusals = []
    trials = [(network, shape)] if shape else _trials(network, first)
    for trial in itertools.islice(trials, _MOST_TRIALS):
        try:
            tracing.check(*trial)
        except BitmillError as error:
            refusals.append(error)
        else:
            return
    if refusals:
        raise refusals[0]


def _trials(network: nn.Module, first: nn.Module) -> Iterator[tuple[nn.Module, Sequence[int]]]:
    """Yield networks and shapes to try.

    If no usual shape fills a dense layer, its input is made to.
    """
    found = False
    for shape in _shapes(network, first):
        found = True
        yield network, shape
    if not found:
        lenient = copy.deepcopy(network)
        for module in lenient.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(_fitted, prepend=True)
        yield from ((lenient, shape) for shape in _shapes(lenient, first))


def _fitted(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> Tensor:
    """Cut or pad a dense layer's input to the features that it takes."""
    return functional.pad(inputs[0], (0, layer.in_features - inputs[0].shape[-1]))


def _shapes(network: nn.Module, first: nn.Module) -> Iterator[tuple[int, ...]]:
    """Yield the usual shapes that the network can run on."""
    guesses: list[tuple[int, ...]] = []
    if isinstance(first, nn.Linear):
        guesses = [(first.in_features,)]
    elif isinstance(first, nn.Conv1d):
        guesses = [(first.in_channels, length) for length in _LENGTHS]
    elif isinstance(first, nn.Conv2d):
        guesses = [(first.in_channels, side, side) for side in _SIDES]
    trial = copy.deepcopy(network).to("meta", torch.float32).eval()
    for shape in guesses:
        runs = False
        with contextlib.suppress(Exception), torch.no_grad():  # A forward may raise anything.
            trial(torch.empty(2, *shape, device="meta"))
            runs = True
        if runs:
            yield shape
