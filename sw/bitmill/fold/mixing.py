"""Lowering the products of two tensors, and weighted sums along an axis."""

import math
from dataclasses import replace

import numpy as np

from bitmill.fold.demands import Demand
from bitmill.fold.graph import Blend, Node
from bitmill.fold.grids import divisions
from bitmill.fold.products import has_bias
from bitmill.fold.refusals import require_exact
from bitmill.fold.rounding import HEADROOM, Rounder
from bitmill.fold.store import can_hold
from bitmill.fold.value import Value
from bitmill.model import WIDE, Multiply, Resample, signed

_LARGEST_WEIGHT = signed(8).high


def multiply(rounder: Rounder, a: Value, b: Value, node: Node) -> Value:
    """Return the product, exactly if it fits 16 bits."""
    store, wanted = rounder.store, Demand(zero_point=False) if rounder.calibrated else None
    a, b = (store.commit(_without_bias(rounder, _held(rounder, x, wanted))) for x in (a, b))
    assert a.straight and b.straight
    scale = a.straight[0] * b.straight[0]
    ends = [x * y for x in a.bounds for y in b.bounds]
    largest: float = max(map(abs, ends))
    if node.observed is not None:
        seen = node.observed.peaks.max() / np.where(scale, np.abs(scale), np.inf)
        largest = min(largest, HEADROOM * seen.max())
    shift = math.ceil(math.log2(max(1, largest / WIDE.high)))
    require_exact(rounder.calibrated or not shift, "the product of its two tensors passes 16 bits")
    op = Multiply(other=b.layer.source, shift=shift)
    store.claims.reads(op, a)
    low, high = ((np.array([min(ends), max(ends)]) + op.half) >> shift).clip(WIDE.low, WIDE.high)
    product = store.join(a, [b], node.name, op, (int(low), int(high)))
    return store.claims.gives(product.meaning(node, scale * 2**shift), rounded=shift > 0)


def blend(rounder: Rounder, x: Value, node: Node, demand: Demand | None) -> Value:
    """Return one `Resample`, whose weights are exact if they are fractions with a small
    denominator.
    """
    op, store = node.op, rounder.store
    assert isinstance(op, Blend)
    peak = np.abs(op.matrix).max()
    exact = divisions(op.matrix.reshape(1, -1) / peak, 1e-5)
    if exact is not None and exact[0] <= _LARGEST_WEIGHT:
        unit, weights = peak / exact[0], np.rint(op.matrix * exact[0] / peak)
    else:
        require_exact(rounder.calibrated, "its weights are no fractions of at most 8 bits")
        # Rounding the running sums keeps each window's total, and so a flat image flat.
        unit = 1 / math.floor((_LARGEST_WEIGHT - 1) / peak)
        weights = np.diff(np.rint(np.cumsum(op.matrix / unit, axis=1)), axis=1, prepend=0)
    x = _held(rounder, x, demand)
    x = store.hold(x) if np.allclose(op.matrix.sum(axis=1), 1) else _without_bias(rounder, x)
    assert x.straight is not None
    used, size = weights != 0, weights.shape[1]
    firsts = used.argmax(axis=1)
    width = (size - used[:, ::-1].argmax(axis=1) - firsts)[used.any(axis=1)].max()
    starts = np.minimum(firsts, size - width)
    taps = np.take_along_axis(weights, starts[:, None] + np.arange(width), axis=1)
    resample = Resample(axis="y" if op.axis == 1 else "x", starts=starts, weights=taps)
    store.claims.reads(resample, x)
    sums = resample.result(replace(x.type, low=x.bounds[0], high=x.bounds[1]))
    y = store.append(x, node.name, (sums.low, sums.high), gather=resample)
    rounded = not np.allclose(weights * unit, op.matrix, rtol=0, atol=1e-5)
    return store.claims.gives(y.meaning(node, x.straight[0] * unit, x.straight[1]), rounded)


def _held(rounder: Rounder, x: Value, demand: Demand | None) -> Value:
    """Integers that already fit 16 bits are not rounded again."""
    return rounder.straighten(x, None if x.straight and can_hold(x) else demand)


def _without_bias(rounder: Rounder, x: Value) -> Value:
    assert x.straight is not None
    x = rounder.wide(x) if has_bias(*x.straight) else x
    return rounder.store.hold(x, narrow=can_hold(x, narrow=True))
