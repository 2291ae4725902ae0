"""Changes to a graph that keep its function, and let the fold store fewer and narrower tensors."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from bitmill.fold.curves import GATE_REACH, Gate, uneven
from bitmill.fold.float_steps import Curve, Floats, Quantizer, Step, column
from bitmill.fold.graph import (
    Blend,
    Convolution,
    Features,
    Graph,
    Move,
    Node,
    Observed,
    Pick,
    Product,
    Twin,
)
from bitmill.fold.moves import channel_sources, element_sources
from bitmill.model import FILL

_PROBE = np.linspace(-GATE_REACH, GATE_REACH, 49, dtype=np.float32)


def rewrite(graph: Graph) -> None:
    _leave_sigmoids_to_the_host(graph)
    _hoist_steps(graph)
    _merge_zero_padding(graph)
    derive_observations(graph)
    _gate_uneven_curves(graph)
    graph.prune()
    graph.rewritten = True


def _leave_sigmoids_to_the_host(graph: Graph) -> None:
    for place, result in enumerate(graph.results):
        node = result.node
        if isinstance(node.op, Curve) and result.activation == "none":
            y = node.op.apply(np.tile(_PROBE, (node.shape[0], 1)))
            if np.allclose(y, 1 / (1 + np.exp(-_PROBE)), rtol=0, atol=1e-6):
                graph.results[place] = replace(result, node=node.inputs[0], activation="sigmoid")
    graph.prune()


def _hoist_steps(graph: Graph) -> None:
    """Do each step that follows a move before it, in the layer whose sums it can round."""
    readers = Counter(x for node in graph.nodes for x in node.inputs)
    readers.update(result.node for result in graph.results)
    nodes: list[Node] = []

    def place(node: Node) -> None:
        if isinstance(node.op, Step) and isinstance((move := node.inputs[0]).op, Move):
            sources = channel_sources(move)
            fans_out = len(np.unique(sources)) < len(sources) - max(0, (sources == FILL).sum() - 1)
            # Each shared part would need a layer of its own, where one after the move does for all.
            shared = sum(readers[x] > 1 for x in move.inputs) + (move.size < move.inputs[0].size)
            if readers[move] == 1 and not fans_out and (shared <= 1 or not graph.calibrated):
                for part in _swap(node, move):
                    readers[part] = 1
                    place(part)
        nodes.append(node)

    for node in graph.nodes:
        place(node)
    graph.nodes = nodes


def _swap(node: Node, move: Node) -> list[Node]:
    """Make a step's node do the move, and give the new nodes that do the step to its operands."""
    step, op = node.op, move.op
    assert isinstance(step, Step)
    sources, area = element_sources(move).ravel(), node.size // node.shape[0]
    places = np.full(sum(x.size for x in move.inputs) + 1, FILL)
    places[sources] = np.arange(node.size)
    parts, start = [], 0
    for x in move.inputs:
        index, start = places[start : start + x.size].reshape(x.shape), start + x.size
        channels = index.max(axis=(1, 2)).clip(0) // area
        twin = Twin(node, index, channels)
        parts.append(Node(node.name, step.taken(channels, node.shape[0]), (x,), x.shape, twin=twin))
    if isinstance(op, Pick) and op.fills:
        fill = column(step.apply(np.full((node.shape[0], 1), op.fill, np.float32)))
        op = replace(
            op, fill=fill * step.scale + step.bias if isinstance(step, Quantizer) else fill
        )
    node.name, node.op, node.inputs = move.name, op, tuple(parts)
    return parts


def _gate_uneven_curves(graph: Graph) -> None:
    """Compute a curve such as SiLU as x times a gate, where one table would be too coarse.

    A table has one scale for all channels. Trained networks may have a few that dwarf the rest,
    but a gate runs from 0 to 1 in every one.
    """
    quantized: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Quantizer) or (isinstance(node.op, Step) and node in quantized):
            quantized.update(node.inputs)
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, Curve) and node.observed and node not in quantized:
            (x,) = node.inputs
            if uneven(node.observed) and (gate := _gate(node.op, node.shape[0])):
                nodes.append(Node(f"{node.name}.gate", gate, (x,), node.shape))
                node.op, node.inputs = Product(), (x, nodes[-1])
        nodes.append(node)
    graph.nodes = nodes


def _gate(curve: Curve, channels: int) -> Curve | None:
    """Return the curve over x, if that rises from 0 to 1."""

    def gate(x: Floats) -> Floats:
        x = np.where(x == 0, np.float32(1e-4), x)
        return curve.apply(x) / x

    y = gate(np.tile(_PROBE, (channels, 1)))
    rises = np.diff(y).min() > -1e-4 and np.allclose(y[:, [0, -1]], [0, 1], rtol=0, atol=1e-3)
    return Gate(gate) if rises else None


def _merge_zero_padding(graph: Graph) -> None:
    for node in graph.nodes:
        if not (isinstance(node.op, Convolution) and isinstance((pad := node.inputs[0]).op, Pick)):
            continue
        if (margins := pad.op.margins(pad)) and not pad.op.fill.any():
            padding: Any = tuple(np.add(node.op.padding, margins).tolist())
            node.op, node.inputs = replace(node.op, padding=padding), pad.inputs


def derive_observations(graph: Graph) -> None:
    """Work out what calibration would have seen at the nodes that the source does not compute."""
    for node in graph.nodes:
        if node.observed is not None:
            continue
        if node.twin:
            node.observed = node.twin.observed
        elif isinstance(node.op, Features) and (seen := node.inputs[0].observed):
            node.observed = seen.taken(channel_sources(node))
        elif isinstance(node.op, Move | Blend) and all(x.observed for x in node.inputs):
            node.observed = _after_move(node)


def _after_move(node: Node) -> Observed:
    tables = zip(*(vars(x.observed).values() for x in node.inputs), strict=True)
    seen = Observed(*map(np.vstack, tables)).taken(channel_sources(node))
    if isinstance(node.op, Pick) and node.op.fills:
        fill = node.op.fill
        seen = replace(seen, low=np.minimum(seen.low, fill), high=np.maximum(seen.high, fill))
        reaches = (
            np.maximum(reach, np.abs(fill).max()) for reach in (seen.reach, seen.shared_reach)
        )
        seen = replace(seen, reach=next(reaches), shared_reach=next(reaches))
    elif node.shape[0] < node.inputs[0].shape[0] and not isinstance(node.op, Pick):
        before = node.inputs[0].observed
        assert before is not None
        blocks = (numbers.reshape(node.shape[0], -1) for numbers in vars(before).values())
        merges: Any = np.min, np.max, np.mean, np.max, np.max, np.mean, np.mean
        seen = Observed(
            *(column(merge(b, axis=1)) for merge, b in zip(merges, blocks, strict=True))
        )
    return seen
