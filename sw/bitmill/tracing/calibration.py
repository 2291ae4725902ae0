"""Running the float network on real inputs, to see the range of each tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from bitmill.fold import blame
from bitmill.fold.entry import pixel_grid
from bitmill.fold.graph import Observed
from bitmill.fold.plain import wants_examples
from bitmill.fold.steps import Column, column
from bitmill.model import Preprocessing
from bitmill.record import require
from bitmill.tracing.trace import Traced

_ELEMENTS_AT_ONCE = 1 << 22
_EXAMPLE_ELEMENTS = 1 << 19


def batches(traced: Traced, samples: Tensor) -> tuple[Tensor, ...]:
    """Slices small enough that the largest tensor stays near the cache."""
    largest = max(view.index.size for view in traced.views.values())
    return samples.split(max(1, _ELEMENTS_AT_ONCE // largest))


def calibrate(traced: Traced, samples: Tensor, preprocessing: Preprocessing | None) -> None:
    """Record on the graph what each node holds for these inputs."""
    seen: dict[fx.Node, tuple[Tensor, Tensor, Tensor]] = {}
    wanted = {node.inputs[0] for node in traced.graph.nodes if wants_examples(node.op)}

    def watch(node: fx.Node, y: Any) -> None:
        if node in traced.views:
            view = traced.views[node]
            if view.node in wanted and view.node.examples is None:
                view.node.examples = view.gather(y[: 1 + _EXAMPLE_ELEMENTS // y[0].numel()].numpy())
            low, high, total = y.amin(0), y.amax(0), y.sum(0)
            if node in seen:
                before = seen[node]
                low, high, total = (
                    low.minimum(before[0]),
                    high.maximum(before[1]),
                    total + before[2],
                )
            seen[node] = low, high, total

    for batch in batches(traced, samples):
        traced.run(batch, watch)
    for node, tensors in seen.items():
        view = traced.views[node]
        if view.activation == "none" and view.node.observed is None:
            low, high, total = view.gather(torch.stack(tensors).numpy()).reshape(
                3, view.node.shape[0], -1
            )
            with blame("layer", view.node.name):
                require(np.isfinite([low, high]).all(), "it gives NaN or infinity")
            mean = total.mean(axis=1, dtype=np.float64) / len(samples)
            view.node.observed = Observed(column(low.min(1)), column(high.max(1)), column(mean))
    traced.graph.calibrated = True
    traced.graph.pixels = _pixel_grid(traced, samples, preprocessing)


def _pixel_grid(
    traced: Traced, samples: Tensor, preprocessing: Preprocessing | None
) -> tuple[Column, Column] | None:
    """The step and origin of each input channel, if the samples are evidently 8-bit pixels."""
    source = next(iter(traced.views.values()))
    x = source.gather(batches(traced, samples)[0].numpy())
    x = np.moveaxis(x, 1, 0).reshape(x.shape[1], -1)
    observed = source.node.observed
    assert observed is not None
    x = np.hstack([x, observed.low, observed.high])
    for rule in filter(None, (preprocessing, Preprocessing(), Preprocessing(pixel_scale=1))):
        if grid := pixel_grid(rule, source):
            pixels = (x - grid[1]) / grid[0]
            if np.abs(pixels - np.rint(pixels).clip(0, 255)).max() < 1e-3:
                return grid
    return None
