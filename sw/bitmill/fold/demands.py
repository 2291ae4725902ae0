"""Looking ahead from each node, to round a tensor once in a way that suits all its readers."""

from dataclasses import dataclass

from bitmill.fold.graph import Average, Blend, Convolution, Graph, Move, Node, Pick, Product
from bitmill.model import DepthToSpace, MaxPool


@dataclass(frozen=True)
class Demand:
    """That 8 bits will do, and on what terms."""

    per_channel: bool = True
    """Whether each channel may have its own scale."""
    zero_point: bool = True
    """Whether an integer other than 0 may stand for the value 0."""
    signed: bool = False
    """Whether it must be signed, because it is joined with a tensor that is."""

    @classmethod
    def of(cls, op: Convolution) -> "Demand":
        return cls(per_channel=op.encoding is None or op.weights.shape[1] == 1)

    def __and__(self, other: "Demand") -> "Demand":
        return Demand(
            self.per_channel and other.per_channel,
            self.zero_point and other.zero_point,
            self.signed or other.signed,
        )


def demands(graph: Graph) -> dict[Node, Demand | None]:
    """Return what each node's readers demand of it, or None if one needs more than 8 bits."""
    found: dict[Node, Demand | None] = dict.fromkeys(
        graph.nodes, Demand() if graph.calibrated else None
    )
    found.update(dict.fromkeys(result.node for result in graph.results))
    for node in reversed(graph.nodes):
        own = found[node] = found[node] and _own(node, found[node])
        wanted = _wanted_by(node, own)
        for x in node.inputs:
            found[x] = (before := found[x]) and wanted and before & wanted
    return found


def _own(node: Node, demand: Demand | None) -> Demand | None:
    """A concatenation has one encoding, and padding must be able to hold 0."""
    op = node.op
    if not (demand and isinstance(op, Pick) and node.observed):
        return demand
    several = len(node.inputs) > 1 or op.fills
    return demand & Demand(zero_point=not several, signed=several and node.observed.low.min() < 0)


def _wanted_by(node: Node, own: Demand | None) -> Demand | None:
    match op := node.op:
        case Convolution():
            return Demand.of(op)
        case Product():
            return Demand(zero_point=False)
        case Average():
            return Demand(zero_point=not any(op.window.padding))
        case DepthToSpace():
            return own and own & Demand(per_channel=False)
    return own if isinstance(op, Move | MaxPool | Blend) else None
