"""Adding two tensors: exactly where their scales allow it, else on a calibrated 16-bit scale."""

from fractions import Fraction

import numpy as np

from bitmill.fold.float_steps import Clip, Column, column
from bitmill.fold.graph import Graph, Move, Node, Sum
from bitmill.fold.refusals import require_exact
from bitmill.fold.rounding import Rounder, wide_scale
from bitmill.fold.store import Store, can_hold, whole_affine
from bitmill.fold.value import Value
from bitmill.model import ACCUMULATOR, WIDE, MaxPool

_COARSEST = 8
"""A shortcut keeps its scale for a sum that would have chosen one up to this many times finer."""
_FLOAT_ROUNDING = 5e-7


def peaks_ahead(graph: Graph) -> dict[Node, float]:
    """Return, for each node, the largest value in the chain of adds that it leads into, or else 0.

    Storing a shortcut on a scale that holds this lets every add of the chain take it as it is.
    """
    peaks = dict.fromkeys(graph.nodes, 0.0)
    for node in reversed(graph.nodes):
        if isinstance(node.op, Sum):
            seen = (n.observed.peaks.max() for n in (node, *node.inputs) if n.observed)
            peaks[node] = max([peaks[node], *seen])
        if isinstance(node.op, Sum | Clip | MaxPool | Move):
            for operand in node.inputs:
                peaks[operand] = max(peaks[operand], peaks[node])
    return peaks


def add(rounder: Rounder, a: Value, b: Value, node: Node, peak: float) -> Value:
    """Return the sum, fused into the layer of an operand that is still open."""
    if b.layer.gather and not (b.layer.quantize or b.layer.add) and not a.layer.gather:
        a, b = b, a
    exact = _add_exactly(rounder.store, a, b, node)
    if exact is not None:
        return exact
    require_exact(
        rounder.calibrated,
        "the two tensors that it adds have no common scale within 16 bits. Pass both through one "
        "shared quantizer, and export again",
    )
    scale = wide_scale(peak)
    for kept, other in (b, a), (a, b):
        unit = kept.unit if kept.type.encoding == WIDE and can_hold(kept) else None
        if unit is not None and 1 - 1e-9 <= unit / scale <= _COARSEST:
            a, b, scale = other, kept, unit
            break
    b, a = (_on_scale(rounder, operand, scale) for operand in (b, a))
    return rounder.store.add(a, b, node.name).meaning(node, scale)


def _on_scale(rounder: Rounder, value: Value, scale: float) -> Value:
    if value.unit and abs(value.unit / scale - 1) < 1e-9 and can_hold(value):
        return rounder.store.hold(value)
    return rounder.wide_at(value, scale)


def _add_exactly(store: Store, a: Value, b: Value, node: Node) -> Value | None:
    if not (can_hold(a) and can_hold(b) and a.straight and b.straight):
        return None
    (scale_a, bias_a), (scale_b, bias_b) = a.straight, b.straight
    size_a, size_b = (max(1, *map(abs, x.clipped().bounds)) for x in (a, b))
    factors = []
    for pair in np.hstack([scale_a, scale_b]).tolist():
        if (found := _whole_ratio(pair[0], pair[1], size_a, size_b)) is None:
            return None
        factors.append(found)
    factor_a, factor_b, unit = map(column, zip(*factors, strict=True))
    b, a = _times(store, b, factor_b), _times(store, a, factor_a)
    return store.add(a, b, node.name).meaning(node, unit, bias_a + bias_b)


def _whole_ratio(a: float, b: float, size_a: int, size_b: int) -> tuple[int, int, float] | None:
    """Whole m and n, and a unit, such that a = m·unit, b = n·unit and the sum fits 16 bits."""
    if b == 0:
        return 1, 0, a
    most = int(WIDE.high / (abs(a / b) * size_a + size_b) + 1e-6)
    if most < 1:
        return None
    for limit in (2**power for power in range(most.bit_length() + 1)):
        ratio = Fraction(a / b).limit_denominator(min(limit, most))
        m, n = ratio.as_integer_ratio()
        if abs(ratio - a / b) <= _FLOAT_ROUNDING * abs(a / b):
            return (m, n, b / n) if abs(m) * size_a + n * size_b <= WIDE.high else None
    return None


def _times(store: Store, value: Value, factor: Column) -> Value:
    """Return a tensor of the value's integers times whole factors."""
    if (factor == 1).all():
        return store.hold(value)
    bare = value.type.encoding == ACCUMULATOR and value.clipped().bounds == value.bounds
    if not bare or value.pool_at is not None:
        value = store.hold(value)
    ends = factor * value.bounds
    op = whole_affine(value, factor, column(0), WIDE, int(ends.min()), int(ends.max()))
    return store.append(value, value.node.name, affine=op)
