"""Lowering the nodes that move elements: concatenation, slices, shuffles, padding, upsampling."""

from dataclasses import replace
from typing import Any

import numpy as np

from bitmill import golden
from bitmill.fold.demands import Demand
from bitmill.fold.float_steps import Column, column
from bitmill.fold.graph import Blend, Move, Node, Pick
from bitmill.fold.rounding import Rounder
from bitmill.fold.staircase import narrowest
from bitmill.fold.store import can_hold
from bitmill.fold.value import Value
from bitmill.fold.view import Index, numbers
from bitmill.model import FILL, WIDE, DepthToSpace, Encoding, Layer, Select, SpaceToDepth

_WHOLE = 1e-4


def channel_sources(node: Node) -> Index:
    """Return, for each channel, the first that it comes from, among those of all the
    node's inputs.
    """
    op, channels = node.op, np.arange(node.shape[0])
    if isinstance(op, Pick | Blend):
        return op.channels if isinstance(op, Pick) and op.channels is not None else channels
    return channels * node.inputs[0].shape[0] // node.shape[0]


def element_sources(node: Node) -> Index:
    """Return, for each element, its number among those of all the node's inputs, or `FILL`."""
    op, shape = node.op, (sum(x.shape[0] for x in node.inputs), *node.inputs[0].shape[1:])
    assert isinstance(op, Move)
    gather = _select(op, fill=np.full(node.shape[0], FILL)) if isinstance(op, Pick) else op
    layer = Layer(name="move", source="numbers", gather=gather)
    return golden.run_layer(layer, {"numbers": numbers(shape)[None]})[0].astype(np.int64)


def shuffle(rounder: Rounder, x: Value, node: Node, demand: Demand | None, peak: float) -> Value:
    """Depth to space, or back."""
    op, channels = node.op, channel_sources(node)
    x = rounder.straighten(
        x, demand and replace(demand, per_channel=isinstance(op, SpaceToDepth)), peak
    )
    assert x.straight is not None
    if isinstance(op, DepthToSpace):
        blocks = np.reshape(x.straight, (2, node.shape[0], -1))
        if not np.allclose(blocks, blocks[:, :, :1], rtol=1e-9, atol=0):
            x = rounder.wide(x, peak)
    x = rounder.store.hold(x, narrow=can_hold(x, narrow=True))
    assert x.straight is not None
    scale, bias = (numbers[channels] for numbers in x.straight)
    return rounder.store.append(x, node.name, x.bounds, gather=op).meaning(node, scale, bias)


def pick(
    rounder: Rounder, parts: list[Value], node: Node, demand: Demand | None, peak: float
) -> Value:
    """Return one `Select`. Its parts share an encoding, but each channel keeps its own scale."""
    op, store = node.op, rounder.store
    assert isinstance(op, Pick)
    filled = op.fills
    parts = [rounder.straighten(x, demand, peak) for x in parts]
    scale, bias, fill = _meaning(parts, node)
    if filled and not (
        np.abs(fill - np.rint(fill)).max() < _WHOLE and np.abs(fill).max() <= WIDE.high
    ):
        parts = [rounder.wide(x, max(peak, np.abs(op.fill).max())) for x in parts]
        scale, bias, fill = _meaning(parts, node)
    fill = np.rint(fill).ravel()
    ends = [end for x in parts for end in x.clipped().bounds] + filled * [fill.min(), fill.max()]
    bounds = int(min(ends)), int(max(ends))
    encoding = _common_encoding(parts, bounds, fill if filled else fill[:0])
    first, *others = (store.commit(store.encode(x, encoding)) for x in parts)
    names = tuple(x.layer.source for x in others)
    select = _select(op, others=names, fill=fill if filled and fill.any() else None)
    return store.join(first, others, node.name, select, bounds).meaning(node, scale, bias)


def _select(op: Pick, **fields: Any) -> Select:
    return Select(channels=op.channels, rows=op.rows, columns=op.columns, **fields)


def _meaning(parts: list[Value], node: Node) -> tuple[Column, Column, Column]:
    """Return the scale and the bias of each picked channel, and the integer that stands for its
    fill.
    """
    assert isinstance(node.op, Pick)
    channels, fill = channel_sources(node), node.op.fill
    scale, bias = np.hstack([x.straight or () for x in parts])[:, channels]
    added = column(channels == FILL).astype(bool)
    # A channel that is all fill takes a scale like the others', so that one unit can serve all.
    unit = np.abs(scale[~added]).max() or 1
    whole = np.abs(fill / unit - np.rint(fill / unit)) < _WHOLE
    scale, bias = np.where(added, unit, scale), np.where(added, np.where(whole, 0, fill), bias)
    return scale, bias, (fill - bias) / np.where(scale, scale, np.where(fill == bias, 1, 1e-30))


def _common_encoding(parts: list[Value], bounds: tuple[int, int], fill: Column) -> Encoding:
    first = parts[0].type.encoding
    fits = (
        first.low <= bounds[0]
        and bounds[1] <= first.high
        and not ((fill - first.low) % first.step).any()
    )
    if fits and first.bits <= WIDE.bits and all(x.type.encoding == first for x in parts):
        return first
    return narrowest(*bounds) or WIDE
