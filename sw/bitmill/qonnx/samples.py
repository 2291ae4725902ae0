"""The samples that an import runs on: the user's for calibration, or noise for its check."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from bitmill import data, inputs
from bitmill.batches import Batch, as_batch, from_images
from bitmill.data.loading import load_framed
from bitmill.fold import Graph
from bitmill.fold.float_steps import column
from bitmill.fold.graph import Source
from bitmill.fold.rounding import Decision
from bitmill.model import INPUT, Flatten, Input, Layer, Model, Output, Preprocessing, signed

Calibration = ArrayLike | Path | Sequence[str | Path]

_MOST_SAMPLES, _FEWEST_SAMPLES = 512, 32
_MOST_VALUES = 1 << 25
_NOISE_VALUES = 1 << 22
"""About how many of the layers' values a check on noise compares."""


def calibration_batch(given: Calibration, graph: Graph, rule: Preprocessing | None) -> Batch:
    """Samples as the graph's source takes them. Of many files, some from all along are read."""
    model = _stand_in(graph, rule)
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not (
        isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths)
    ):
        return as_batch(model, given)  # type: ignore[arg-type]
    most = int(np.clip(_MOST_VALUES // model.input.type.size, _FEWEST_SAMPLES, _MOST_SAMPLES))
    if len(paths) == 1 and _is_data_set(name := os.fspath(paths[0])):
        part = load_framed(name, inputs.framing(model)).train
        some = _spread(len(part), most)
        with inputs.naming(name):
            return (
                from_images(model, part.read(some))
                if part.pictures
                else as_batch(model, part.read(some))
            )
    found = inputs.Inputs(model, paths)
    if all(found.files):
        return inputs.read(model, [str(found.files[i]) for i in _spread(len(found), most)])
    wanted, parts = np.isin(np.arange(len(found)), _spread(len(found), most)), []
    for batch in found:
        parts.append(batch[wanted[: len(batch)]])
        wanted = wanted[len(batch) :]
    return np.concatenate(parts)


def _is_data_set(name: str) -> bool:
    return name.lower().endswith(".npz") or (name in data.NAMES and not Path(name).exists())


def _spread(count: int, most: int) -> np.ndarray:
    """Places from all along a set, which may be sorted by class."""
    return np.arange(min(count, most)) * count // min(count, most)


def _stand_in(graph: Graph, rule: Preprocessing | None) -> Model:
    """Return a model with the graph's input, on which any scale will do.

    Files are read for a model.
    """
    node, source = graph.nodes[0], graph.nodes[0].op
    assert isinstance(source, Source)
    edge = Input(
        source_shape=source.shape,
        channels_last=source.channels_last,
        shape=node.shape,
        encoding=signed(8),
        multiplier=np.zeros(node.shape[0]),
    )
    ones = np.ones(node.size)
    return Model(
        input=edge,
        layers=(Layer(name="all", source=INPUT, gather=Flatten()),),
        outputs=(Output(layer="all", scale=ones, bias=ones, source_shape=(node.size,)),),
        preprocessing=rule,
    )


def noise(model: Model) -> Batch:
    """Samples of varied brightness and contrast that span the input quantizer's range."""
    edge, values = model.input, sum(kind.size for kind in model.types.values())
    count = int(np.clip(_NOISE_VALUES // values, 2, 8))
    random, encoding = np.random.default_rng(0), edge.encoding
    centre, contrast = random.uniform(0.1, 1, (2, count, 1, 1))
    centre[0], contrast[0] = 0.55, 1
    shape = (count, edge.shape[0], edge.type.size // edge.shape[0])
    place = centre - 0.05 + contrast * random.uniform(-0.6, 0.6, shape)
    if edge.levels is not None:
        levels = np.ma.masked_invalid(edge.levels)
        low, high = column(levels.min(axis=1).filled(0)), column(levels.max(axis=1).filled(0))
        margin = np.where(high > low, (high - low) / (encoding.count - 1), 1)
        return _as_source(edge, low - margin + place * (high - low + 2 * margin))
    assert edge.multiplier is not None
    return _as_source(edge, (encoding.low + place * (encoding.count - 1)) / column(edge.multiplier))


def on_grid(edge: Input, grid: Decision, batch: Batch) -> Batch:
    """Return the nearest samples that an input quantizer, which the file lacks, leaves
    as they are.
    """
    codes = edge.quantize(batch).reshape(len(batch), edge.shape[0], -1)
    return _as_source(edge, codes * grid.scale + grid.bias)


def _as_source(edge: Input, x: np.ndarray) -> Batch:
    """Return ``[sample, channel, place]``, in the layout of the file's input."""
    if edge.channels_last:
        x = np.moveaxis(x.reshape(len(x), edge.source_shape[-1], -1), 1, -1)
    return x.reshape(len(x), *edge.source_shape).astype(np.float32)
