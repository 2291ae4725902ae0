"""What must not change when a run is resumed, beyond its settings: digests of what it reads."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from bitmill.data import Dataset
from bitmill.nn import InputQuantizer, WeightQuantizer
from bitmill.nn.int8 import Int8Input
from bitmill.train.feed import sample


def digests(data: Dataset, network: nn.Module, teacher: nn.Module | None) -> dict[str, Any]:
    train = data.train
    quantizers = (
        f"{name} {type(module).__name__} {module.encoding.bits}".encode()
        for name, module in network.named_modules()
        if isinstance(module, InputQuantizer | WeightQuantizer)
        and not isinstance(module, Int8Input)
    )
    return {
        # Runs of version 1 have only these two.
        "data_digest": _digest([train.labels.tobytes(), train.read(sample(train, 16)).tobytes()]),
        "teacher": teacher is not None,
        "whole_data_digest": _digest([train.digest(), data.test.digest()]),
        "teacher_digest": None if teacher is None else _digest(_weights(teacher)),
        "quantizers_digest": _digest(quantizers),
    }


def _weights(network: nn.Module) -> Iterable[bytes]:
    for x in network.state_dict().values():
        if isinstance(x, torch.Tensor):
            yield x.detach().cpu().float().numpy().tobytes()


def _digest(pieces: Iterable[bytes]) -> str:
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()[:12]
