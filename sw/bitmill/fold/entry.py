"""The input quantizer: the float steps between the source's input and its first integers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bitmill.fold import staircase
from bitmill.fold.float_steps import Column, Floats, Linear, Quantizer, Step
from bitmill.fold.graph import Convolution, Graph, Node, Source
from bitmill.fold.line import Line
from bitmill.fold.products import has_bias, reads_directly
from bitmill.fold.refusals import require_exact
from bitmill.fold.rounding import Decision, Rounder, eight_bit_scale, uniform
from bitmill.fold.value import Value, moved_pool
from bitmill.fold.view import View
from bitmill.model import INPUT, Input, Layer, MaxPool, Preprocessing, signed, unsigned
from bitmill.support.record import require


@dataclass(frozen=True)
class Raw:
    """The float input, and the steps that it has been through since."""

    pending: tuple[Node, ...] = ()

    def then(self, node: Node) -> Self:
        return replace(self, pending=(*self.pending, node))

    def accepts(self, node: Node) -> bool:
        """Return whether input levels can still express the steps with this one after them."""
        if isinstance(node.op, MaxPool):
            return not any(isinstance(earlier.op, MaxPool) for earlier in self.pending)
        return isinstance(node.op, Step) and bool(node.op.direction.all())


class Entry:
    """Makes the model's one `Input`."""

    def __init__(self, graph: Graph, rounder: Rounder) -> None:
        self.graph, self.source = graph, graph.nodes[0]
        self.decisions, self.claims = rounder.decisions, rounder.store.claims
        self.input: Input | None = None

    def quantize(self, raw: Raw, node: Node, rounded: bool = False) -> Value:
        """Apply one of the source's quantizers to the input, exactly."""
        op, source = node.op, self.source.op
        assert isinstance(op, Quantizer) and isinstance(source, Source)
        require(op.encoding, "it has no range. Put a quantizer of at most 8 bits before it")
        assert op.encoding is not None
        encoding, channels = op.encoding, self.source.shape[0]
        steps = [earlier.op for earlier in raw.pending if isinstance(earlier.op, Step)]
        # Levels only rise, so a falling channel is stored mirrored.
        sign = np.ones((channels, 1))
        for step in steps:
            sign = sign * step.direction
        mirror = (sign < 0) * (encoding.low + encoding.high)
        scale, bias = op.scale * sign, op.bias + op.scale * mirror

        def rising(x: Floats) -> Floats:
            return staircase.evaluate([*steps, op], x) * sign + mirror

        levels = staircase.float_levels(rising, encoding, channels)
        multiplier = _multiplier(op, levels)
        made = Input(
            source_shape=source.shape,
            channels_last=source.channels_last,
            shape=self.source.shape,
            encoding=encoding,
            multiplier=multiplier,
            levels=levels if multiplier is None else None,
        )
        (require if self.graph.calibrated else require_exact)(
            self.input is None or _alike(self.input, made),
            "the network's input is quantized in two ways. Quantize it once, before it branches",
        )
        self.input = made = self.input or made
        bounds = encoding.low, encoding.high
        value = Value(Layer(name=node.name, source=INPUT), made.type, bounds, raw.pending)
        pooled = value.pool_at is not None
        self.decisions.append(Decision(made, node, scale, bias, pooled))
        if (at := value.pool_at) is not None:
            pool = moved_pool(raw.pending[at], value.direction(slice(at)))
            value = value.extended(pool=pool)
        return self.claims.gives(value.meaning(node, scale, bias), rounded, made)

    def calibrated(self, raw: Raw, reader: Convolution | None = None) -> Value:
        """Quantize to 8 bits an input that the source leaves in float."""
        require_exact(
            self.graph.calibrated or self.graph.pixels,
            "it reads the network's input, which has no quantizer. Put one of at most 8 bits on "
            "the input or, if the input is made from 8-bit pixels, say how with --pixel-scale",
        )
        if (pixels := self._pixels(raw, reader)) is not None:
            node = replace(self.source, op=pixels)
            return self.quantize(Raw(), node, rounded=True).then(*raw.pending)
        node = raw.pending[-1] if raw.pending else self.source
        assert node.observed is not None
        encoding = unsigned(8) if node.observed.low.min() >= 0 else signed(8)
        per_channel = reader is not None and reader.encoding is None
        scale = eight_bit_scale(node.observed, encoding, per_channel)
        return self.quantize(raw, replace(node, op=uniform(scale, encoding)), rounded=True)

    def _pixels(self, raw: Raw, reader: Convolution | None) -> Quantizer | None:
        """Return the quantizer that gives back the pixels, unless rounding anew suits `reader`
        better.
        """
        if self.graph.pixels is None:
            return None
        step, origin = self.graph.pixels
        steps = [node.op for node in raw.pending if isinstance(node.op, Step)]
        to_floats = [Linear.of(step, origin), *steps]
        line = Line.through(to_floats, self.source.shape[0], 0, 255)
        if line is not None and (line.bent or line.clipped):
            line = None
        centred = line is not None and not has_bias(line.right, line.at(128))
        zero, encoding = (128, signed(8)) if centred else (0, unsigned(8))
        pixels = uniform(step, encoding, origin + zero * step)
        if reader is None or not self.graph.calibrated:
            return pixels
        return (
            pixels if line and reads_directly(reader, line.right, line.at(zero), encoding) else None
        )


def pixel_grid(rule: Preprocessing, source: View) -> tuple[Column, Column] | None:
    """Return the step and origin that a rule gives each channel of the input, if it
    fits the input.
    """
    shape, colours = source.index.shape, max(len(rule.mean), len(rule.std))
    axes = [axis for axis in (0, -1) if shape[axis] == colours or colours == 1]
    if not axes or not {len(rule.mean), len(rule.std)} <= {1, colours}:
        return None
    colour = np.indices(shape)[axes[0]] % colours
    of_channel = source.gather(colour).reshape(source.node.shape[0], -1)
    if np.ptp(of_channel, axis=1).any():
        return None
    mean, std = (np.resize(v, colours)[of_channel[:, :1]] for v in (rule.mean, rule.std))
    return rule.pixel_scale / std, -mean / std


def _multiplier(op: Quantizer, levels: Floats) -> Floats | None:
    """Return the cheaper form of an input quantizer, if it changes no float's integer."""
    assert op.encoding is not None
    if op.encoding.step != 1 or not (op.scale > 0).all():
        return None
    scale = (op.scale if op.spacing is None else op.spacing) * np.ones((len(levels), 1))
    rounded = staircase.float_levels(uniform(scale, op.encoding).apply, op.encoding, len(levels))
    return np.float32(1 / scale).ravel() if np.array_equal(rounded, levels) else None


def _alike(a: Input, b: Input) -> bool:
    return all(np.array_equal(getattr(a, name), getattr(b, name)) for name in Input.model_fields)
