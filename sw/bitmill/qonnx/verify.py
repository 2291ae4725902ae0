"""Checking an imported model against the file as it was given, a layer at a time.

Each layer is fed the executor's own codes, so that one doubtful code cannot hide, or be blamed for,
a fault further on. A code may differ only by one, and only where the executor's float lies within
its own rounding error of a threshold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import golden
from bitmill.errors import MismatchError
from bitmill.fold import Folded, Graph
from bitmill.fold.graph import Convolution, Features, Node, Source, Sum
from bitmill.fold.rounding import Decision
from bitmill.fold.staircase import evaluate
from bitmill.fold.steps import Column, Curve, Floats, Linear, Quantizer, Rectifier, column
from bitmill.model import INPUT, Input, Layer, Model
from bitmill.qonnx.executor import Executor
from bitmill.qonnx.file import Tensors
from bitmill.qonnx.reader import Reader

ROUNDING = 2.0**-20
"""A float32 result's error, as a share of the summed magnitudes of the terms that went into it."""

_ACTIVATION_ROUNDING = 1e-4
_REFUSAL = "No model was made. This is a fault of bitmill's: please report it, with the file."


@dataclass
class Tally:
    codes: int = 0
    differing: int = 0


def verify(reader: Reader, graph: Graph, folded: Folded, samples: Floats) -> Tally:
    """Compare on a whole number of the file's batches. Raises `MismatchError`."""
    tally = Tally()
    for batch in np.split(samples, len(samples) // reader.file.batch):
        _Comparison(reader, graph, folded, batch, tally).run()
    return tally


def verify_outputs(executor: Executor, model: Model, samples: Floats) -> Tally:
    """Compare a model with a file that was exported from it, and so computes the same integers."""
    engine, tally = golden.Engine(model), Tally()
    for batch in np.split(samples, len(samples) // executor.file.batch):
        tensors, layers = executor.run(batch), engine.trace(batch)
        for name, output in zip(executor.file.outputs, model.outputs, strict=False):
            ours, theirs = output.dequantize(layers[output.layer]), tensors[name]
            slack = 0 if output.activation == "none" else _ACTIVATION_ROUNDING
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, slack, slack):
                raise MismatchError(
                    f"output '{name}' differs from that of the model which the file carries. "
                    "Export the model again."
                )
            tally.codes += ours.size
    return tally


def noise(edge: Input, count: int, grid: Decision | None = None) -> Floats:
    """Samples of varied brightness and contrast that span an input quantizer's range.

    With `grid` they are all among its values: a file with no such quantizer holds only for those.
    """
    random, encoding = np.random.default_rng(0), edge.encoding
    centre, contrast = random.uniform(0.1, 1, (2, count, 1, 1))
    centre[0], contrast[0] = 0.55, 1
    shape = (count, edge.shape[0], edge.type.size // edge.shape[0])
    place = centre - 0.05 + contrast * random.uniform(-0.6, 0.6, shape)
    if grid is not None:
        codes = np.rint(place.clip(0, 1) * (encoding.count - 1))
        x = (encoding.low + encoding.step * codes) * grid.scale + grid.bias
    elif edge.levels is not None:
        levels = np.ma.masked_invalid(edge.levels)
        low, high = column(levels.min(axis=1).filled(0)), column(levels.max(axis=1).filled(0))
        margin = np.where(high > low, (high - low) / (encoding.count - 1), 1)
        x = low - margin + place * (high - low + 2 * margin)
    else:
        assert edge.multiplier is not None
        x = (encoding.low + place * (encoding.count - 1)) / column(edge.multiplier)
    if edge.channels_last:
        x = np.moveaxis(x.reshape(count, edge.source_shape[-1], -1), 1, -1)
    return x.reshape(count, *edge.source_shape).astype(np.float32)


class _Comparison:
    def __init__(
        self, reader: Reader, graph: Graph, folded: Folded, batch: Floats, tally: Tally
    ) -> None:
        self.reader, self.graph, self.folded = reader, graph, folded
        self.batch, self.tally = batch, tally
        self.tensors: Tensors = reader.executor.run(batch)
        self.magnitudes: dict[Node, Column] = {}
        for node in graph.nodes:
            self.magnitudes[node] = self._magnitude(node) * np.ones((node.shape[0], 1))

    def run(self) -> None:
        model = self.folded.model
        decisions = {id(decision.op): decision for decision in self.folded.decisions}
        stored = {INPUT: model.input.quantize(self.batch)}
        entry = decisions[id(model.input)]
        if entry.node in self.reader.context.sites and not entry.pooled:
            stored[INPUT] = self._settle(entry, stored[INPUT])
        for layer in model.layers:
            decision = decisions.get(id(layer.quantize))
            if decision is None:
                codes = golden.run_layer(layer, stored)
            elif decision.pooled or layer.pool is None:
                codes = self._settle(decision, golden.run_layer(layer, stored))
            else:
                unpooled = golden.run_layer(layer.model_copy(update={"pool": None}), stored)
                pool = Layer(name=layer.name, source=INPUT, pool=layer.pool)
                codes = golden.run_layer(pool, {INPUT: self._settle(decision, unpooled)})
            stored[layer.name] = codes
        for name, result, output in zip(
            self.reader.outputs, self.graph.results, model.outputs, strict=True
        ):
            ours, theirs = output.dequantize(stored[output.layer]), self.tensors[name]
            allowed = ROUNDING * self.magnitudes[result.node].max()
            allowed = allowed if output.activation == "none" else 2 * allowed + 4 * ROUNDING
            worst = np.abs(ours - theirs).max()
            if not worst <= allowed:
                raise MismatchError(
                    f"output '{name}' differs from the file's by {worst:g}, where rounding "
                    f"explains {allowed:g}. {_REFUSAL}"
                )

    def _settle(self, decision: Decision, ours: NDArray[Any]) -> NDArray[np.int32]:
        """The executor's integers for a quantizer, once ours have been found to match them."""
        node, site = decision.node, self.reader.context.sites[decision.node]
        op, step = node.op, decision.op.encoding.step
        assert isinstance(op, Quantizer)

        def rows(x: NDArray[Any]) -> NDArray[Any]:
            return np.moveaxis(x, 1, 0).reshape(x.shape[1], -1)

        def integers(values: NDArray[Any]) -> NDArray[Any]:
            return np.rint((values - decision.bias) / decision.scale)

        sides = self.tensors[site.input], site.values(self.tensors)
        before, after = (rows(site.view.gather(side)) for side in sides)
        mine, theirs = rows(ours), integers(after)
        differs = mine != theirs
        self.tally.codes += differs.size
        self.tally.differing += int(differs.sum())
        if differs.any():
            error = ROUNDING * self.magnitudes[node.inputs[0]]
            ends = [
                integers(evaluate([op], before + e) * op.scale + op.bias) for e in (-error, error)
            ]
            # The file's code must lie in that range too, or its quantizer was misread.
            near = np.minimum(*ends) <= np.minimum(mine, theirs)
            near &= np.maximum(mine, theirs) <= np.maximum(*ends)
            wrong = differs & ~(near & (np.abs(mine - theirs) == step))
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0])
                raise MismatchError(
                    f"node '{node.name}', channel {at[0]}: the file turns {before[at]:g} into "
                    f"{theirs[at]:g}, and the integer model gives {mine[at]}. {_REFUSAL}"
                )
        settled = theirs.reshape(ours.shape[1], len(ours), *ours.shape[2:])
        return np.moveaxis(settled, 0, 1).astype(np.int32)

    def _magnitude(self, node: Node) -> Column:
        """Per channel, a bound on the summed magnitudes of all that was added since a quantizer."""
        op, x = node.op, [self.magnitudes[operand] for operand in node.inputs]
        match op:
            case Source():
                return column(np.abs(self.batch).max())
            case Quantizer() if node in self.reader.context.sites:
                return column(np.abs(self.reader.context.sites[node].values(self.tensors)).max())
            case Convolution():
                total = np.abs(op.weights).sum(axis=(1, 2, 3), dtype=np.float64)
                return column(total) * np.abs(op.scale) * x[0].max()
            case Linear():
                return x[0] * np.abs(op.scale) + np.abs(op.bias)
            case Rectifier():
                return x[0] * np.abs(op.slope).clip(1)
            case Curve():
                return x[0].clip(1)
            case Sum():
                return x[0] + x[1]
            case Features():
                return x[0].repeat(node.shape[0] // len(x[0]), axis=0)
        return x[0]
