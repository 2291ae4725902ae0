"""The ways to turn pending float steps into integers: thresholds, an affine or a table."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitmill.fold import curves, staircase
from bitmill.fold.claims import KNEE_ERROR
from bitmill.fold.demands import Demand
from bitmill.fold.float_steps import Column, Floats, Linear, Quantizer, Step, column
from bitmill.fold.graph import Node, Observed
from bitmill.fold.many_codes import instead_of_thresholds
from bitmill.fold.refusals import require_exact
from bitmill.fold.store import Store, can_hold
from bitmill.fold.stretching import stretch
from bitmill.fold.value import Value, moved_pool
from bitmill.model import (
    WIDE,
    Affine,
    Encoding,
    Input,
    Lookup,
    Multiply,
    Threshold,
    signed,
    unsigned,
)
from bitmill.support.record import require

HEADROOM = 2
"""How many times the largest calibrated value a 16-bit tensor can hold."""
_DIP_MARGIN = 1.25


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
        """Return the integers at which each rounded layer saturates, where the source would not."""
        by_op = {id(op): limits for op, limits in self._limits}
        return {
            name: (WIDE.low, WIDE.high) if layer.add else by_op[id(layer.affine)]
            for name, layer in self.store.layers.items()
            if id(layer.affine) in by_op and not layer.quantize
        }

    def hold(self, value: Value) -> Value:
        """Return a tensor that a layer can read: the same integers if they fit, else
        16-bit ones.
        """
        return self.store.hold(value) if can_hold(value) else self.wide(value)

    def quantize(self, value: Value, node: Node, rounded: bool = False) -> Value:
        """Apply a quantizer by thresholds, which is exact, unless a calibrated graph has better."""
        op = node.op
        assert isinstance(op, Quantizer)
        value = self._pool_can_wait(value)
        if op.spacing is not None and op.encoding and value.line is not None:
            # One affine costs far less than 255 thresholds, and misses only values near a tie.
            return self._affine(value, op.spacing, op.encoding).meaning(node, op.scale, op.bias)
        steps, x = [*value.steps, op], value.type
        encoding = op.encoding
        if encoding is None:
            low, high = staircase.extremes(steps, x.channels, *value.bounds)
            encoding = staircase.narrowest(low.min(), high.max())
            require(encoding, "it gives more than 8 bits. Quantize to at most 8")
            assert encoding is not None
        if self.calibrated and (fast := instead_of_thresholds(value, op, encoding)):
            inexact = isinstance(fast, Affine)
            stage: dict[str, Any] = {"affine" if inexact else "quantize": fast}
            value = self._pool(self.store.append(value, node.name, **stage))
            value = value.meaning(node, op.scale, op.bias)
            return self.store.claims.gives(value, rounded or inexact, codes=int(inexact))
        threshold = staircase.thresholds(steps, encoding, x.channels, *value.bounds)
        self.decisions.append(
            Decision(threshold, node, op.scale, op.bias, value.pool_at is not None)
        )
        value = self._pool(self.store.append(value, node.name, quantize=threshold))
        return self.store.claims.gives(value.meaning(node, op.scale, op.bias), rounded)

    def straighten(self, value: Value, demand: Demand | None, peak: float = 0) -> Value:
        """Return integers that can be held and that only a scale and a bias await; 8-bit if
        demanded.
        """
        exact = value.straight is not None and can_hold(value, narrow=demand is not None)
        if demand is None:
            return value if exact else self.wide(value, peak)
        unsuited = demand.signed and value.clipped().bounds[1] > signed(8).high
        return value if exact and not unsuited else self.narrow(value, demand)

    def narrow(self, value: Value, demand: Demand) -> Value:
        """Round to 8 bits, on the calibrated range."""
        self._require_calibration("the tensor that it reads has no quantizer of at most 8 bits")
        value = self._before_last_table(value)
        if (table := curves.table_of(value)) is not None:
            encoding, unit, bias = curves.result_grid(
                table.min(), table.max(), demand.zero_point, demand.signed
            )
            return self._look_up(value, table, encoding, unit, bias)
        extremes = np.hstack(value.extremes)
        encoding = signed(8) if demand.signed or extremes.min() < 0 else unsigned(8)
        bound = np.abs(extremes).max()
        scale = eight_bit_scale(value.observed, encoding, demand.per_channel, bound)
        if curves.first_curve(value) is not None:
            return self._round_by_thresholds(value, uniform(scale, encoding))
        if encoding.low and demand.zero_point and isinstance(value.layer.gather, Multiply):
            # A gated activation dips a little below 0, which is not worth half of the codes.
            dip = (-_DIP_MARGIN * value.observed.low / (scale * encoding.high)).max()
            if dip < 0.5 and not demand.signed:
                zero = math.ceil(255 * max(dip, 0) / (1 + dip))
                step = scale * encoding.high / (255 - zero)
                return self.store.claims.gives(self._from_origin(value, -zero * step, step), True)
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
        value = self._before_last_table(value)
        if (table := curves.table_of(value)) is not None:
            return self._look_up(value, table, WIDE, scale, 0)
        if curves.first_curve(value) is not None:
            # Thresholds give 8 bits at most, so each channel spends them on its own range.
            seen, (least, most) = value.observed, value.extremes
            margin = (seen.high - seen.low) / 4 + scale
            low, high = np.maximum(seen.low - margin, least), np.minimum(seen.high + margin, most)
            step = np.maximum((high - low) / unsigned(8).high, scale / 2)
            value = self._round_by_thresholds(value, uniform(step, unsigned(8), low))
        return self._affine(value, column(scale), WIDE)

    def _before_last_table(self, value: Value) -> Value:
        """Round the operand of each curve that all channels share, so that a table can do it."""
        while (at := curves.first_curve(value)) is not None and curves.table_of(value) is None:
            head, node, rest = value.until(at), value.pending[at], value.pending[at + 1 :]
            assert isinstance(node.op, Step)
            if (table := curves.table_of(head.then(node))) is not None:
                scale = wide_scale(np.abs(table).max() / HEADROOM)
                value = self._look_up(head.then(node), table, WIDE, scale, 0).then(*rest)
                continue
            low, high = curves.operand_range(node.op, head.observed, node.observed)
            x = np.tile(np.linspace(low, high, 256, dtype=np.float32), (value.type.channels, 1))
            if curves.lopsided(node.observed) or not curves.alike(node.op.apply(x)):
                break
            step = column(high - low) / unsigned(8).high
            value = self._from_origin(head, column(low), step).then(node, *rest)
        return self._pool_can_wait(value)

    def _from_origin(self, value: Value, origin: Column, step: Column) -> Value:
        """Round to unsigned 8-bit integers, of which 0 stands for `origin`."""
        seen = value.observed
        seen = replace(seen, low=seen.low - origin, high=seen.high - origin)
        moved = replace(value.node, op=Linear.of(bias=-origin), observed=seen, key=object())
        codes = self._affine(self._pool_can_wait(value.then(moved)), step, unsigned(8))
        return codes.meaning(value.node, step, origin)

    def _look_up(
        self, value: Value, table: Floats, encoding: Encoding, scale: float, bias: float
    ) -> Value:
        results = ((table - bias) / scale).clip(encoding.low, encoding.high)
        op = Lookup(table=np.rint(results), encoding=encoding)
        bounds = math.floor(results.min()), math.ceil(results.max())
        value = self._pool(self.store.append(value, value.node.name, bounds, quantize=op))
        return self.store.claims.gives(value.meaning(value.node, scale, bias), rounded=True)

    def _round_by_thresholds(self, value: Value, op: Quantizer) -> Value:
        return self.quantize(value, replace(value.node, op=op), rounded=True)

    def _require_calibration(self, cause: str) -> None:
        require_exact(self.calibrated, f"{cause}. Put one before it, and export again")

    def _affine(self, value: Value, scale: Column, encoding: Encoding) -> Value:
        op = _one_affine(value, scale, encoding)
        if op and (stretched := stretch(self.store, value, op)):
            return self._affine(stretched, scale, encoding)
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
    # Small exact sums are wide too, but a second layer could put their knee more precisely.
    fine = value.type.encoding == WIDE and np.ptp(value.bounds) > WIDE.high // 8
    slack = np.inf if fine else KNEE_ERROR * value.observed.peaks.max()
    line = value.line
    return None if line is None else line.affine(scale, encoding, *value.bounds, slack)


def wide_scale(peak: float) -> float:
    return float(HEADROOM * peak or 1) / WIDE.high


def eight_bit_scale(
    seen: Observed, encoding: Encoding, per_channel: bool, bound: float = np.inf
) -> Column:
    """Return the scale on which a tensor's chosen range fills an encoding.

    No value passes `bound`.
    """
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
