"""Checking an imported model against the file as it was given, a layer at a time.

Each layer is fed the file's own codes, so that one doubtful code cannot hide, or be blamed for,
a fault further on. A code may differ only by one, and only where the file's float lies within
its own rounding error of a threshold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import golden
from bitmill.errors import MismatchError
from bitmill.fold import Folded, Graph, NeedsCalibration
from bitmill.fold.float_steps import Column, Curve, Floats, Linear, Quantizer, Rectifier, column
from bitmill.fold.graph import Blend, Convolution, Features, Node, Pick, Product, Source, Sum
from bitmill.fold.rounding import Decision
from bitmill.fold.staircase import evaluate
from bitmill.model import INPUT, DepthToSpace, Layer, Model, Output, SpaceToDepth
from bitmill.qonnx.executor import Executor
from bitmill.qonnx.file import Tensors
from bitmill.qonnx.graph_reader import Reader

ROUNDING = 2.0**-20
"""A float32 result's error, as a share of the summed magnitudes of the terms that went into it."""

_EXPONENTIAL_ROUNDING = 16 * ROUNDING
_REFUSAL = "No model was made. This is a fault of bitmill's: please report it, with the file."


@dataclass
class Tally:
    codes: int = 0
    differing: int = 0


def verify(reader: Reader, graph: Graph, folded: Folded, samples: Floats) -> Tally:
    """Compare every quantizer and output. Raises `MismatchError`."""
    tally, size = Tally(), reader.file.batch
    for start in range(0, len(samples), size):
        _Comparison(reader, graph, folded, samples[start : start + size], tally).run()
    return tally


def verify_outputs(executor: Executor, model: Model, samples: Floats) -> int:
    """Compare a model with a file that was exported from it. Returns how many values that took."""
    names = executor.file.outputs
    theirs = {name: y for name, y in executor.run(samples) if name in names}
    ours = golden.Engine(model).trace(samples)
    for name, output in zip(names, model.outputs, strict=False):
        y = theirs.get(name, np.zeros(0))
        if y.shape[1:] != output.source_shape or _excess(output, ours[output.layer], y, 0):
            raise MismatchError(
                f"output '{name}' differs from that of the model which the file carries. "
                "Export the model again."
            )
    return sum(y.size for y in theirs.values())


def _excess(output: Output, integers: NDArray[Any], theirs: Floats, error: float) -> float:
    """Return how much further an output is from the file's than an `error` in its sums explains."""
    ours = output.model_copy(update={"rounding": None}).dequantize(integers)
    if output.activation not in ("none", "relu"):
        error = 2 * error + _EXPONENTIAL_ROUNDING * max(1, np.abs(ours).max())
    low, high = ours - np.float32(error), ours + np.float32(error)
    if output.rounding:
        slack = ROUNDING * np.abs(theirs)
        low, high = output.rounding(low) - slack, output.rounding(high) + slack
    return float(np.maximum(low - theirs, theirs - high).max().clip(0))


class _Comparison:
    def __init__(
        self, reader: Reader, graph: Graph, folded: Folded, batch: Floats, tally: Tally
    ) -> None:
        self.reader, self.graph, self.folded = reader, graph, folded
        self.batch, self.tally = batch, tally
        self.tensors: Tensors = dict(reader.executor.run(batch))
        self.sites = {d.node: site for d in folded.decisions if (site := reader.site(d.node))}
        self.magnitudes: dict[Node, Column] = {}
        for node in graph.nodes:
            self.magnitudes[node] = self._magnitude(node) * np.ones((node.shape[0], 1))

    def run(self) -> None:
        model = self.folded.model
        decisions = {id(decision.op): decision for decision in self.folded.decisions}
        stored = {INPUT: model.input.quantize(self.batch)}
        entry = decisions[id(model.input)]
        if not entry.pooled:
            stored[INPUT] = self._settle(entry, stored[INPUT])
        for layer in model.layers:
            decision = decisions.get(id(layer.quantize))
            if decision is None:
                codes = golden.run_layer(layer, stored, model.types)
            elif decision.pooled or layer.pool is None:
                codes = self._settle(decision, golden.run_layer(layer, stored, model.types))
            else:
                unpooled = golden.run_layer(
                    layer.model_copy(update={"pool": None}), stored, model.types
                )
                pool = Layer(name=layer.name, source=INPUT, pool=layer.pool)
                codes = golden.run_layer(pool, {INPUT: self._settle(decision, unpooled)})
            stored[layer.name] = codes
        for name, result, output in zip(
            self.reader.outputs, self.graph.results, model.outputs, strict=True
        ):
            allowed = ROUNDING * self.magnitudes[result.node].max()
            if excess := _excess(output, stored[output.layer], self.tensors[name], allowed):
                raise MismatchError(
                    f"output '{name}' differs from the file's by {excess:g} more than rounding "
                    f"explains. {_REFUSAL}"
                )

    def _settle(self, decision: Decision, ours: NDArray[Any]) -> NDArray[np.int32]:
        """Return the file's integers for a quantizer, once ours have been found to match them."""
        node, site = decision.node, self.sites.get(decision.node)
        op, step = node.op, decision.op.encoding.step
        assert isinstance(op, Quantizer)
        if site is None:
            return ours

        def rows(x: NDArray[Any]) -> NDArray[Any]:
            return np.moveaxis(x, 1, 0).reshape(x.shape[1], -1)

        def integers(values: NDArray[Any]) -> NDArray[Any]:
            return np.rint((values - decision.bias) / decision.scale)

        def in_node(tensor: NDArray[Any]) -> NDArray[Any]:
            """A quantizer that the fold did before a slice has NaN where the slice drops it."""
            x = site.view.gather(tensor)
            return rows(node.twin.pull(x) if node.twin else x)

        mine, theirs = rows(ours), integers(in_node(self._given(node)))
        theirs = np.where(np.isnan(theirs), mine, theirs)
        differs = mine != theirs
        self.tally.codes += differs.size
        self.tally.differing += int(differs.sum())
        if differs.any():
            before = in_node(self.tensors[site.input or site.output])
            error = ROUNDING * self.magnitudes[node.inputs[0]]
            ends = [
                integers(evaluate([op], before + e) * op.scale + op.bias) for e in (-error, error)
            ]
            # The file's code must lie in that range too, or its quantizer was misread.
            near = np.minimum(*ends) <= np.minimum(mine, theirs)
            near &= np.maximum(mine, theirs) <= np.maximum(*ends)
            wrong = differs & ~(near & (np.abs(mine - theirs) == step))
            if wrong.any() and site.view.node not in self.reader.context.sites:
                raise NeedsCalibration(
                    f"node '{node.name}' cannot be deployed: its arithmetic is nearly a quantizer "
                    "but not quite, as a sign that sometimes gives 0 is."
                )
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0])
                raise MismatchError(
                    f"node '{node.name}', channel {at[0]}: the file turns {before[at]:g} into "
                    f"{theirs[at]:g}, and the integer model gives {mine[at]}. {_REFUSAL}"
                )
        settled = theirs.reshape(ours.shape[1], len(ours), *ours.shape[2:])
        return np.moveaxis(settled, 0, 1).astype(np.int32)

    def _given(self, quantizer: Node) -> Floats:
        site = self.sites[quantizer]
        return site.values(self.tensors[site.output])

    def _magnitude(self, node: Node) -> Column:
        """Return, per channel, a bound on the summed magnitudes of all that was added since a
        quantizer.
        """
        op, x = node.op, [self.magnitudes[operand] for operand in node.inputs]
        match op:
            case Source():
                return column(np.abs(self.batch).max())
            case Quantizer() if node in self.sites:
                return column(np.abs(self._given(node)).max())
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
            case Product():
                return x[0] * x[1]
            case Blend():
                return x[0] * np.abs(op.matrix).sum(axis=1).max()
            case Features():
                return x[0].repeat(node.shape[0] // len(x[0]), axis=0)
            case Pick() | DepthToSpace() | SpaceToDepth():
                fill = np.abs(op.fill).max() if isinstance(op, Pick) else 0
                return column(max(fill, np.vstack(x).max()))
        return x[0]
