"""The fold: one walk over the graph that leaves each op in the fewest layers it can."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np

from bitmill.fold import mixing, moves, products, sums
from bitmill.fold.claims import Claim, Claims
from bitmill.fold.constants import refuse_constant_layers
from bitmill.fold.demands import demands
from bitmill.fold.entry import Entry, Raw
from bitmill.fold.float_steps import Clip, Quantizer, Step, column
from bitmill.fold.formulas import recognize
from bitmill.fold.graph import (
    Average,
    Blend,
    Convolution,
    Features,
    Formula,
    Graph,
    Node,
    Pick,
    Product,
    Result,
    SampleTernary,
    Source,
    Sum,
)
from bitmill.fold.refusals import blame, require_exact
from bitmill.fold.rewrites import derive_observations, rewrite
from bitmill.fold.rounding import Decision, Rounder
from bitmill.fold.store import Store, can_hold, whole_affine
from bitmill.fold.value import Value
from bitmill.model import (
    ACCUMULATOR,
    INPUT,
    WIDE,
    DepthToSpace,
    Flatten,
    MaxPool,
    Model,
    Output,
    SpaceToDepth,
    Ternarize,
)


@dataclass(frozen=True)
class Folded:
    model: Model
    decisions: list[Decision]
    """Where each quantizer went."""
    limits: dict[str, tuple[int, ...]]
    """For each layer with a calibrated range, the integers at which it saturates."""
    claims: Claims
    """What the integers stand for, which the proof holds against the source."""


def fold(graph: Graph) -> Folded:
    """Return the integer model of a graph. Only a calibrated graph is ever rounded."""
    if not graph.rewritten:
        recognize(graph)
        refuse_constant_layers(graph)
        rewrite(graph)
    derive_observations(graph)
    folder = _Folder(graph)
    values = folder.values
    for node in graph.nodes:
        with blame(graph.noun, node.name):
            value = folder.lower(node, *(values[operand] for operand in node.inputs))
            values[node] = folder.share(value, node)
    outputs = []
    for result in graph.results:
        with blame(graph.noun, result.node.name):
            outputs.append(folder.output(values[result.node], result))
    assert folder.entry.input is not None
    layers = tuple(folder.store.layers.values())
    model = Model(input=folder.entry.input, layers=layers, outputs=tuple(outputs))
    return Folded(model, folder.rounder.decisions, folder.rounder.limits(), folder.store.claims)


class _Folder:
    def __init__(self, graph: Graph) -> None:
        self.store = Store()
        self.rounder = Rounder(self.store, graph.calibrated)
        self.entry = Entry(graph, self.rounder)
        self.calibrated = graph.calibrated
        self.values: dict[Node, Value | Raw] = {}
        self.peaks_ahead = sums.peaks_ahead(graph)
        self.demands = demands(graph)
        self.readers: dict[Node, list[object]] = defaultdict(list)
        for node in graph.nodes:
            for operand in node.inputs:
                self.readers[operand].append(node.op)
        for result in graph.results:
            self.readers[result.node].append(result)

    def lower(self, node: Node, *operands: Value | Raw) -> Value | Raw:
        op = node.op
        if isinstance(op, Source):
            return Raw()
        if isinstance(first := operands[0], Raw) and first.accepts(node):
            return (
                self.entry.quantize(first, node) if isinstance(op, Quantizer) else first.then(node)
            )
        require_exact(
            self.calibrated or not isinstance(op, Convolution) or op.encoding is not None,
            "its weights are floats. Train with a weight quantizer of at most 8 bits, or give the "
            "PyTorch network to bitmill.convert, which calibrates it",
        )
        x, *others = (self._integers(operand, op) for operand in operands)
        demand, peak = self.demands[node], self.peaks_ahead[node]
        match op:
            case Quantizer():
                return self.rounder.quantize(x, node)
            case Step():
                return x.then(node)
            case MaxPool():
                return (x if x.pool_at is None else self.rounder.hold(x)).then(node)
            case Convolution():
                if not (self.calibrated or can_hold(x, narrow=True)):
                    node = products.through_average(node)
                    x = self._integers(self.values[node.inputs[0]])
                return products.convolve(self.rounder, x, node)
            case Sum():
                return sums.add(self.rounder, x, others[0], node, peak)
            case Average():
                return self._average(x, node, op)
            case Features():
                return self._features(x, node)
            case SampleTernary():
                return self._ternarize(x, node, op)
            case Product():
                return mixing.multiply(self.rounder, x, others[0], node)
            case Blend():
                return mixing.blend(self.rounder, x, node, demand)
            case Pick():
                return moves.pick(self.rounder, [x, *others], node, demand, peak)
            case DepthToSpace() | SpaceToDepth():
                return moves.shuffle(self.rounder, x, node, demand, peak)
            case Formula():
                raise AssertionError("formulas are recognized before the fold")
            case _:
                assert_never(op)

    def share(self, value: Value | Raw, node: Node) -> Value | Raw:
        """Store a value that several nodes read, so that it is computed once."""
        readers = self.readers[node]
        if len(readers) == 1:
            return value
        if isinstance(value, Raw):
            return self.entry.calibrated(value) if self.calibrated else value
        takes_wide = all(isinstance(reader, Average | Product) for reader in readers)
        if (demand := self.demands[node]) and not (
            takes_wide and value.straight and can_hold(value)
        ):
            value = self.rounder.straighten(value, demand)
            return self.store.commit(self.store.hold(value, narrow=True))
        if value.type.encoding == ACCUMULATOR:
            if self.calibrated and self.peaks_ahead[node]:
                value = self.rounder.wide(value, self.peaks_ahead[node])
            elif all(isinstance(reader, Convolution) for reader in readers):
                return value  # They round it alike, and the store merges equal layers.
            elif not (can_hold(value) or self.calibrated):
                return value  # Each reader repeats the sum, which keeps it exact.
        if can_hold(value) or self.calibrated:
            value = self.store.claims.gives(self.rounder.hold(value))
        return self.store.commit(value)

    def output(self, given: Value | Raw, result: Result) -> Output:
        value, activation = self._integers(given), result.activation
        last = value.node.op
        closing = isinstance(last, Clip) and (last.low, last.high) == (0, np.inf)
        storable = self.calibrated or (value.straight is not None and can_hold(value))
        if closing and activation == "none" and not storable:
            value, activation = value.until(-1), "relu"
        if value.straight is None:
            require_exact(
                self.calibrated,
                "an output can only be scaled and shifted after its last sum or quantizer. End "
                "the network before this step, or with a quantizer",
            )
            value = self.rounder.wide(value)
        elif value.pool_at is not None or value.clipped().bounds != value.bounds:
            value = self.rounder.hold(value)
        assert value.straight is not None
        scale, bias = value.straight
        self.store.claims.outputs.append(Claim.of(value))
        if not value.layer.ops and value.layer.source == INPUT:
            copy = whole_affine(value, column(1), column(0), WIDE, *value.bounds)
            value = self.store.append(value, result.node.name, affine=copy)
        return Output(
            layer=self.store.commit(value).layer.source,
            scale=scale.ravel(),
            bias=bias.ravel(),
            source_shape=result.shape,
            channels_last=result.channels_last,
            activation=activation,
            axis=result.axis,
            rounding=result.rounding,
        )

    def _integers(self, value: Value | Raw, reader: object = None) -> Value:
        if isinstance(value, Value):
            return value
        return self.entry.calibrated(value, reader if isinstance(reader, Convolution) else None)

    def _average(self, x: Value, node: Node, op: Average) -> Value:
        window, form = op.window, x.straight
        if form and can_hold(x) and not (any(window.padding) and products.has_bias(*form)):
            x = self.store.hold(x)
        elif form and can_hold(x, narrow=True) and not self.calibrated:
            x, padding = products.remove_zero_point(self.store, x, window.padding, node.name)
            window = window.model_copy(update={"padding": padding})
        else:
            x = self.rounder.wide(x)
        assert x.straight is not None
        (scale, bias), size = x.straight, math.prod(window.kernel)
        bounds = size * min(x.bounds[0], 0), size * max(x.bounds[1], 0)
        self.store.claims.reads(window, x)
        summed = self.store.append(x, node.name, bounds, gather=window)
        return summed.meaning(node, scale / size, bias)

    def _features(self, x: Value, node: Node) -> Value:
        x = self.rounder.hold(x)
        channels = np.arange(x.type.channels).repeat(x.type.size // x.type.channels)
        pending = []
        for earlier in x.pending:
            assert isinstance(earlier.op, Step)
            op, seen = earlier.op.taken(channels, x.type.channels), earlier.observed
            pending.append(replace(earlier, op=op, observed=seen and seen.taken(channels)))
        flat = self.store.append(x, node.name, x.bounds, gather=Flatten())
        return replace(flat, pending=tuple(pending))

    def _ternarize(self, x: Value, node: Node, op: SampleTernary) -> Value:
        x = self.store.hold(x) if x.unit and can_hold(x) else self.rounder.wide(x)
        if x.layer.gather or x.layer.add or x.layer.pool:
            x = self.store.commit(x)
        factor = op.ratio / x.type.size
        shift = int(np.clip(math.floor(math.log2(WIDE.high / (factor or 1))), 0, 62))
        ternarize = Ternarize(multiplier=round(factor * 2**shift), shift=shift)
        ternary = self.store.append(x, node.name, quantize=ternarize)
        layer = ternary.layer.model_copy(update={"name": node.name})
        return self.store.commit(replace(ternary, layer=layer)).meaning(node, 1)
