"""Running the source network on real inputs, to see the range of each tensor."""

from collections.abc import Callable, Sequence

import numpy as np

from bitmill.fold import ranges
from bitmill.fold.float_steps import Floats, Step, column
from bitmill.fold.graph import Formula, Graph, Node, Observed
from bitmill.fold.plain import wants_examples
from bitmill.fold.refusals import blame
from bitmill.fold.view import View
from bitmill.support.record import require

Watch = Callable[[View, Floats], None]
"""Is shown a batch of one of the source's tensors, which it must copy in order to keep."""
Run = Callable[[Floats, Watch], Sequence[Floats]]
"""Runs the source network on a batch, shows each tensor to a `Watch`, and returns the outputs."""

_ELEMENTS_AT_ONCE = 1 << 22
_FEWEST_AT_ONCE = 4
_EXAMPLE_ELEMENTS = 1 << 19


def batches(graph: Graph, samples: Floats) -> list[Floats]:
    """Slices small enough that the largest tensor stays near the cache."""
    size = max(_FEWEST_AT_ONCE, _ELEMENTS_AT_ONCE // max(node.size for node in graph.nodes))
    return np.array_split(samples, -(-len(samples) // size))


def run_by_node(
    graph: Graph, run: Run, batch: Floats, show: Callable[[Node, Floats], None]
) -> Sequence[Floats]:
    """Run the source, and show each node of the graph that it computes once, as NCHW."""
    waiting = set(graph.nodes)

    def watch(view: View, tensor: Floats) -> None:
        if view.node in waiting and view.whole and not view.ended:
            waiting.remove(view.node)
            show(view.node, view.gather(tensor))

    return run(batch, watch)


class Observer:
    """Gathers what each node holds, over any number of samples."""

    def __init__(self, graph: Graph, run: Run) -> None:
        self._graph, self._run, self._count = graph, run, 0
        self._totals: dict[Node, tuple[Floats, Floats, Floats]] = {}
        self._records = {
            operand: ranges.Records(operand.shape)
            for node in graph.nodes
            if not isinstance(node.op, Step | Formula)
            for operand in node.inputs
        }
        self._zeros: dict[Node, Floats | int] = {
            x: 0 for node in graph.nodes if isinstance(node.op, Formula) for x in node.inputs
        }
        self._exemplary = {node.inputs[0] for node in graph.nodes if wants_examples(node.op)}

    def observe(self, samples: Floats) -> None:
        for batch in batches(self._graph, samples):
            run_by_node(self._graph, self._run, batch, self._add)
            self._count += len(batch)

    def peaks(self) -> Floats:
        """Return the largest magnitude so far of each tensor that may be rounded."""
        return np.array([record.peak.max() for record in self._records.values()])

    def calibrate(self) -> None:
        """Record on the graph what has been seen so far, and the ranges that follow from it."""
        for node in self._graph.nodes:
            node.observed = None
            if node in self._totals:
                low, high, total = self._totals[node]
                mean, zeros = (column(x) / self._count for x in (total, self._zeros.get(node, 0)))
                node.observed = Observed.of(column(low), column(high), mean, zeros)
        ranges.choose(self._graph, self._records)
        self._graph.calibrated = True

    def _add(self, node: Node, y: Floats) -> None:
        if node in self._exemplary and node.examples is None:
            node.examples = y[: 1 + _EXAMPLE_ELEMENTS // node.size].copy()
        y = y.reshape(*y.shape[:2], -1)
        low, high = y.min(axis=2), y.max(axis=2)
        with blame(self._graph.noun, node.name):
            require(np.isfinite([low, high]).all(), "it gives NaN or infinity")
        if node in self._records:
            self._records[node].add(y, np.maximum(-low, high))
        if node in self._zeros:
            self._zeros[node] += np.count_nonzero(y == 0, axis=(0, 2)) / y.shape[2]
        low, high = low.min(axis=0), high.max(axis=0)
        total = y.mean(axis=2).sum(axis=0, dtype=np.float64)
        least, most, before = self._totals.get(node, (low, high, 0))
        self._totals[node] = np.minimum(low, least), np.maximum(high, most), total + before
