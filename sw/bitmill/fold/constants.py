"""Finding layers that no weights and no input could make vary, such as a sign after a ReLU."""

from bitmill.fold.float_steps import Linear, Quantizer, Rectifier, Step, column
from bitmill.fold.graph import (
    Average,
    Blend,
    Convolution,
    Graph,
    Node,
    Pick,
    Product,
    SampleTernary,
    Source,
    Sum,
)
from bitmill.fold.refusals import blame
from bitmill.support.record import require

_FAR = 2.0**60
"""Stands for no bound."""
_ANYTHING = (-_FAR, _FAR)


def refuse_constant_layers(graph: Graph) -> None:
    """Refuse layers that ignore their input.

    Only a graph's structure counts: an untrained network may well be constant on its data.
    """
    ranges: dict[Node, tuple[float, float]] = {}
    for node in graph.nodes:
        given = [ranges[operand] for operand in node.inputs]
        low, high = ranges[node] = _range(node, given)
        if low == high and given[0] != _ANYTHING:
            least, most = given[0]
            within = f"at least {least:g}" if most > _FAR**0.5 else f"from {least:g} to {most:g}"
            with blame(graph.noun, node.name):
                require(
                    False,
                    f"its result never changes, because all that '{node.inputs[0].name}' gives it "
                    f"is {within}. Remove the activation before it, or put a batch norm between",
                )


def _range(node: Node, given: list[tuple[float, float]]) -> tuple[float, float]:
    """Bounds on a node's values that hold whatever is learned."""
    match op := node.op:
        case Source() | Convolution() | Linear(learned=True) | Rectifier():
            return _ANYTHING
        case SampleTernary():
            return -1, 1
        case Step():
            ((low, high),) = given
            y = op.extremes(node.shape[0], low, high).clip(-_FAR, _FAR)
            constant = y.min() == y.max()
            return _ANYTHING if constant and not isinstance(op, Quantizer) else (y.min(), y.max())
        case Sum() | Product():
            ends = op.apply(column(given[0]), column(given[1]).T).clip(-_FAR, _FAR)
            return ends.min(), ends.max()
        case Average() if any(op.window.padding):
            given = [*given, (0, 0)]
        case Pick() if op.fills:
            given = [*given, (op.fill.min(), op.fill.max())]
        case Blend() if op.matrix.min() < 0:
            return _ANYTHING
    return min(low for low, _ in given), max(high for _, high in given)
