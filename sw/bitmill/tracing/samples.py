"""Taking calibration samples from a tensor, an array or a DataLoader."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from bitmill.errors import BitmillError
from bitmill.fold.float_steps import Floats
from bitmill.tracing.network import tensors_of

Samples = Tensor | np.ndarray | DataLoader

_MOST_LOADED = 512


def as_floats(samples: Samples, name: str) -> Floats:
    """Return one checked float32 batch. `name` is the argument's, for messages."""
    if isinstance(samples, DataLoader):
        with torch.random.fork_rng(devices=()):
            samples = _load(samples, name)
    if isinstance(samples, Tensor) and samples.is_floating_point():
        samples = samples.detach().to("cpu", torch.float32).numpy()
    if not (isinstance(samples, np.ndarray) and samples.dtype.kind == "f"):
        raise BitmillError(
            f"{name} must be a float tensor, as the network takes it, not {samples.dtype}."
        )
    if not 2 <= samples.ndim <= 4 or not samples.size:
        raise BitmillError(
            f"{name} must be a batch such as (N, C, H, W), with N ≥ 1, not {samples.shape}."
        )
    with np.errstate(over="ignore"):
        samples = np.ascontiguousarray(samples, np.float32)
    if not np.isfinite(samples).all():
        raise BitmillError(f"{name} holds NaN or infinity.")
    return samples


def _load(loader: DataLoader[Any], name: str) -> Tensor:
    """Up to 512 inputs. They come from all along a data set, which may be sorted by class."""
    batches: Iterable[Any] = loader
    if loader.batch_size and not isinstance(loader.dataset, IterableDataset):
        indices = list(loader.sampler)
        count = min(len(indices), _MOST_LOADED)
        chosen = [indices[k * len(indices) // count] for k in range(count)]
        batches = DataLoader(
            loader.dataset, loader.batch_size, sampler=chosen, collate_fn=loader.collate_fn
        )
    inputs: list[Tensor] = []
    for batch in batches:
        tensors = [x for x in tensors_of(batch) if isinstance(x, Tensor) and x.dim() > 1]
        inputs += tensors[:1]
        if not tensors or sum(map(len, inputs)) >= _MOST_LOADED:
            break
    if len({x.shape[1:] for x in inputs}) != 1:
        raise BitmillError(
            f"the DataLoader given as {name} must yield batches of inputs, all of one shape, alone "
            "or before their labels."
        )
    return torch.cat(inputs)[:_MOST_LOADED]
