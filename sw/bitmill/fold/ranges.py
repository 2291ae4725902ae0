"""Choosing the range that 8 bits span in each channel, by holding each sample out in turn.

A narrow range rounds finely, but clips what calibration did not see. Only the sample that holds a
channel's record can pass a range that the other samples set, so keeping that sample and the
runner-up's peak gives the exact leave-one-out error of every rule.
"""

import itertools
from dataclasses import replace

import numpy as np

from bitmill.fold.float_steps import Column, Floats, Linear, Quantizer, column
from bitmill.fold.graph import Convolution, Graph, Node, Pick, Shape
from bitmill.fold.moves import channel_sources
from bitmill.model import DepthToSpace

_NARROWINGS = (0.0, 0.25, 0.5)
"""From 0, one range for the tensor, towards 1, each channel's own peak. Past one half, the weights
that read a small channel would lose more than it gains."""
_HEADROOMS = (1.0, 1.2, 1.5)
_NARROWEST = 1 / 16
_CLIPPING_WEIGHT = 4
"""Errors of clipping all point the same way, so they do more harm than as much rounding noise."""


class Records:
    """For each channel of a tensor, the two samples that go furthest from 0."""

    def __init__(self, shape: Shape) -> None:
        channels, height, width = shape
        self.samples = 0
        self.peak, self.runner_up = np.full((2, channels), -np.inf)
        self.holder = np.zeros(channels, np.int64)
        """The number of the sample that reaches `peak`."""
        self.magnitudes = np.zeros((channels, height * width), np.float32)
        """That sample's values in the channel."""

    def add(self, y: Floats, peaks: Floats) -> None:
        """Take in ``[sample, channel, place]`` values, and their largest magnitudes by place."""
        best, beaten = peaks.argmax(axis=0), np.flatnonzero(peaks.max(axis=0) > self.peak)
        self.holder[beaten] = self.samples + best[beaten]
        self.samples += len(y)
        self.magnitudes[beaten] = np.abs(y[best[beaten], beaten])
        ranked = np.partition(np.vstack([peaks, self.peak, self.runner_up]), -2, axis=0)
        self.runner_up, self.peak = ranked[-2:].copy()


def choose(graph: Graph, records: dict[Node, Records]) -> None:
    """Add the gains to what was observed, and the reaches of each recorded node."""
    gains = _gains(graph)
    for node, gain in gains.items():
        node.observed = node.observed and replace(node.observed, gain=gain)
    for node, record in records.items():
        if node in gains and node.observed is not None and record.peak.any():
            levels = 255 if node.observed.low.min() >= 0 else 127
            shared = _best(record, np.ones_like(record.peak), levels, (0.0,))
            gain = gains[node].ravel()
            if (gain * record.peak).any():
                own = _best(record, gain.clip(gain.max() * 1e-15), levels, _NARROWINGS)
            else:
                own = shared
            # A few samples may all be mild ones, which holding one of them out cannot show.
            caution = 1 + 0.5 / np.sqrt(record.samples)
            reach = caution * np.minimum(own, max(_HEADROOMS) * record.peak.max())
            node.observed = replace(node.observed, reach=reach, shared_reach=caution * shared)


def _best(record: Records, gain: Floats, levels: int, narrowings: tuple[float, ...]) -> Column:
    """Return the ranges of the rule that errs least on held-out samples, each channel times its
    gain.
    """
    peak, runner_up = record.peak * gain, record.runner_up * gain
    if record.samples == 1:
        return column(peak.max() / gain)
    champion = record.holder == record.holder[peak.argmax()]
    largest = np.where(champion, np.where(champion, runner_up, peak).max(), peak.max())
    channel, place = np.nonzero(record.magnitudes > column(record.runner_up))
    exposed = record.magnitudes[channel, place] * gain[channel]
    rounded = np.count_nonzero(record.magnitudes, axis=1)

    def reach(peak: Floats, largest: Floats, narrowing: float, headroom: float) -> Floats:
        own = peak**narrowing * largest ** (1 - narrowing)
        return headroom * np.maximum(own, _NARROWEST * largest)

    def error(rule: tuple[float, float]) -> float:
        clipped = (exposed - reach(runner_up, largest, *rule)[channel]).clip(0)
        noise = rounded @ np.square(reach(peak, peak.max(), *rule) / levels) / 12
        return float(_CLIPPING_WEIGHT * np.square(clipped).sum() / record.samples + noise)

    rule = min(itertools.product(narrowings, _HEADROOMS), key=error)
    return column(reach(peak, peak.max(), *rule) / gain)


def _gains(graph: Graph) -> dict[Node, Column]:
    """Estimate how much noise in each channel moves the outputs.

    With it, a small channel that large weights read is rounded as finely as any other.
    """
    power = {node: np.zeros((node.shape[0], 1)) for node in graph.nodes}
    for result in graph.results:
        power[result.node] += 1
    for node in reversed(graph.nodes):
        if isinstance(node.op, Pick):
            counts, sources = [x.shape[0] for x in node.inputs], channel_sources(node)
            joined = np.bincount(sources + 1, power[node].ravel(), sum(counts) + 1)[1:]
            shares = np.split(column(joined), np.cumsum(counts)[:-1])
        else:
            shares = [_power_before(node, operand, power[node]) for operand in node.inputs]
        for operand, share in zip(node.inputs, shares, strict=True):
            power[operand] += share
    return {node: np.sqrt(numbers) for node, numbers in power.items()}


def _power_before(node: Node, operand: Node, power: Column) -> Column:
    match op := node.op:
        case Linear():
            return power * op.scale**2
        case Convolution():
            weights = op.weights.reshape(op.groups, -1, *op.weights.shape[1:])
            squares = np.einsum("gfcyx,gfcyx->gfc", weights, weights, dtype=np.float64)
            return column((power * op.scale**2).reshape(op.groups, 1, -1) @ squares)
        case Quantizer() if node.observed and operand.observed:
            return power * (node.observed.peaks.max() / (operand.observed.peaks.max() or 1)) ** 2
        case DepthToSpace():
            return power.repeat(operand.shape[0] // len(power), axis=0)
    return column(power.reshape(operand.shape[0], -1).mean(axis=1))
