"""The ways to turn pending float steps into integers: thresholds, or a calibrated affine."""

from dataclasses import dataclass, replace

import numpy as np

from bitmill.fold import staircase
from bitmill.fold.claims import KNEE_ERROR
from bitmill.fold.graph import Node, Observed, require_exact
from bitmill.fold.steps import Column, Curve, Quantizer, column
from bitmill.fold.store import Store, can_hold
from bitmill.fold.value import Value, moved_pool
from bitmill.model import WIDE, Affine, Encoding, Input, Threshold, signed, unsigned
from bitmill.record import require

HEADROOM = 2
"""How many times the largest calibrated value a 16-bit tensor can hold."""


@dataclass(frozen=True, eq=False)
class Decision:
    """Ties the op that implements one of the source's quantizers to that quantizer."""

    op: Threshold | Input
    node: Node
    scale: Column
    bias: Column
    """The node's value is ``integer * scale + bias``."""
    pooled: bool = False
    """Whether the source quantizes after the layer's pool."""


class Rounder:
    """Makes a value's integers stand directly for its float value, on some scale."""

    def __init__(self, store: Store, calibrated: bool) -> None:
        self.store, self.calibrated = store, calibrated
        self.decisions: list[Decision] = []
        self._limits: list[tuple[Affine, tuple[int, ...]]] = []

    def limits(self) -> dict[str, tuple[int, ...]]:
        """The integers at which each rounded layer saturates, where the source would not."""
        by_op = {id(op): limits for op, limits in self._limits}
        return {
            name: (WIDE.low, WIDE.high) if layer.add else by_op[id(layer.affine)]
            for name, layer in self.store.layers.items()
            if id(layer.affine) in by_op and not layer.quantize
        }

    def hold(self, value: Value) -> Value:
        """A tensor that a layer can read: the same integers if they fit, else 16-bit ones."""
        return self.store.hold(value) if can_hold(value) else self.wide(value)

    def quantize(self, value: Value, node: Node, rounded: bool = False) -> Value:
        """Apply a quantizer by thresholds, which is exact."""
        op = node.op
        assert isinstance(op, Quantizer)
        value = self._pool_can_wait(value)
        steps, x = [*value.steps, op], value.type
        encoding = op.encoding
        if encoding is None:
            low, high = staircase.extremes(steps, x.channels, *value.bounds)
            encoding = staircase.narrowest(low.min(), high.max())
            require(encoding, "it gives more than 8 bits. Quantize to at most 8")
            assert encoding is not None
        threshold = staircase.thresholds(steps, encoding, x.channels, *value.bounds)
        self.decisions.append(
            Decision(threshold, node, op.scale, op.bias, value.pool_at is not None)
        )
        value = self._pool(self.store.append(value, node.name, quantize=threshold))
        return self.store.claims.gives(value.meaning(node, op.scale, op.bias), rounded)

    def narrow(self, value: Value, per_channel: bool) -> Value:
        """Round to 8 bits, on the calibrated range."""
        self._require_calibration("the tensor that it reads has no quantizer of at most 8 bits")
        value = self._pool_can_wait(value)
        extremes = np.hstack(value.extremes)
        encoding, bound = unsigned(8) if extremes.min() >= 0 else signed(8), np.abs(extremes).max()
        scale = eight_bit_scale(value.observed, encoding, per_channel, bound)
        if any(isinstance(step, Curve) for step in value.steps):
            return self._round_by_thresholds(value, uniform(scale, encoding))
        if _one_affine(value, scale, encoding) is None:
            shared = eight_bit_scale(value.observed, encoding, False, bound)
            scale = shared if _one_affine(value, shared, encoding) else scale
        return self._affine(value, scale, encoding)

    def wide(self, value: Value, peak: float = 0) -> Value:
        """Round to 16 bits, on one scale that leaves room for its own values and for `peak`."""
        self._require_calibration(
            "the tensor that it reads cannot be held exactly in 16 bits, and has no quantizer"
        )
        return self.wide_at(value, wide_scale(max(peak, value.observed.peaks.max())))

    def wide_at(self, value: Value, scale: float) -> Value:
        value = self._pool_can_wait(value)
        if any(isinstance(step, Curve) for step in value.steps):
            # Thresholds give 8 bits at most, so each channel spends them on its own range.
            seen, (least, most) = value.observed, value.extremes
            margin = (seen.high - seen.low) / 4 + scale
            low, high = np.maximum(seen.low - margin, least), np.minimum(seen.high + margin, most)
            step = np.maximum((high - low) / unsigned(8).high, scale / 2)
            value = self._round_by_thresholds(value, uniform(step, unsigned(8), low))
        return self._affine(value, column(scale), WIDE)

    def _round_by_thresholds(self, value: Value, op: Quantizer) -> Value:
        return self.quantize(value, replace(value.node, op=op), rounded=True)

    def _require_calibration(self, cause: str) -> None:
        require_exact(self.calibrated, f"{cause}. Put one before it, and export again")

    def _affine(self, value: Value, scale: Column, encoding: Encoding) -> Value:
        op = _one_affine(value, scale, encoding)
        if op:
            low, high = (bound / scale for bound in value.extremes)
            cut = [encoding.low] * bool(low.min() < encoding.low - 1)
            self._limits.append(
                (op, (*cut, *[encoding.high] * bool(high.max() > encoding.high + 1)))
            )
            rounded = self._pool(self.store.append(value, value.node.name, affine=op))
            return self.store.claims.gives(rounded.meaning(value.node, scale), rounded=True)
        # Store as many steps as one affine can do, and go on from there.
        for count in range(len(value.pending), 0, -1):
            head = value.until(count)
            unit = column(wide_scale(head.observed.peaks.max()))
            if _one_affine(head, unit, WIDE):
                break
        rest = self._affine(head, unit, WIDE).then(*value.pending[count:])
        return self._affine(rest, scale, encoding)

    def _pool_can_wait(self, value: Value) -> Value:
        """Do a pending pool now, if the steps after it turn."""
        at = value.pool_at
        if at is None or value.direction(slice(at, None)).all():
            return value
        return self.hold(value.until(at + 1)).then(*value.pending[at + 1 :])

    def _pool(self, value: Value) -> Value:
        """Do a pending pool on integers that have been through all the steps."""
        at = value.pool_at
        if at is None:
            return value
        pool = moved_pool(value.pending[at], value.direction(slice(at, None)))
        return value.extended(value.bounds, pool=pool)


def _one_affine(value: Value, scale: Column, encoding: Encoding) -> Affine | None:
    fine = value.type.encoding == WIDE
    slack = np.inf if fine else KNEE_ERROR * value.observed.peaks.max()
    line = value.line
    return None if line is None else line.affine(scale, encoding, *value.bounds, slack)


def wide_scale(peak: float) -> float:
    return float(HEADROOM * peak or 1) / WIDE.high


def eight_bit_scale(
    seen: Observed, encoding: Encoding, per_channel: bool, bound: float = np.inf
) -> Column:
    """The scale on which a tensor's chosen range fills an encoding. No value passes `bound`."""
    reach = np.minimum(seen.reach if per_channel else column(seen.shared_reach.max()), bound)
    return np.where(reach > 0, reach, 1) / encoding.high


def uniform(scale: Column, encoding: Encoding, bias: Column | None = None) -> Quantizer:
    """Rounding to the nearest of evenly spaced values."""
    origin = column(0) if bias is None else bias
    shift, factor = origin.astype(np.float32), (1 / scale).astype(np.float32)
    return Quantizer(
        lambda x: np.rint((x - shift) * factor).clip(encoding.low, encoding.high),
        encoding,
        scale,
        origin,
    )
