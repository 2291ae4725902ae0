"""Composing float steps into one bent and clipped line, and putting that in fixed point."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bitmill.fold.float_steps import Clip, Column, Linear, Rectifier, Step
from bitmill.model import WIDE, Affine, Encoding
from bitmill.model.ops import MAX_ACCUMULATOR, MAX_PRE_SHIFT, MAX_SHIFT

_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Line:
    """``clip(level + (x - knee) * (left if x < knee else right), low, high)``, per channel."""

    knee: Column
    level: Column
    left: Column
    right: Column
    low: Column
    high: Column

    @classmethod
    def through(cls, steps: Iterable[Step], channels: int, start: int, end: int) -> Self | None:
        """Return what `steps` do to the integers from `start` to `end`, if one line can say it."""
        zero = np.zeros((channels, 1))
        line: Self | None = cls(zero, zero, zero + 1, zero + 1, zero - np.inf, zero + np.inf)
        for step in steps:
            line = line and line._then(step)
            line = line and line._within(start, end)
        return line

    @property
    def bent(self) -> bool:
        return bool((self.left != self.right).any())

    @property
    def clipped(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).any())

    def at(self, x: Column | int) -> Column:
        """Return the value before clipping."""
        return self.level + (x - self.knee) * np.where(x < self.knee, self.left, self.right)

    def _then(self, step: Step) -> Self | None:
        match step:
            case Linear(scale=scale, bias=bias):
                flat = scale == 0
                ends = np.where(flat, 1, scale) * np.stack([self.low, self.high]) + bias
                return replace(
                    self,
                    level=np.where(flat, bias, self.level * scale + bias),
                    left=self.left * scale,
                    right=self.right * scale,
                    low=np.where(flat, -np.inf, ends.min(axis=0)),
                    high=np.where(flat, np.inf, ends.max(axis=0)),
                )
            case Clip(low=low, high=high):
                return replace(self, low=self.low.clip(low, high), high=self.high.clip(low, high))
            case Rectifier(slope=slope) if not (self.bent or self.clipped):
                return self._bend(np.zeros_like(self.level), slope, 1.0)
        return None

    def _bend(self, level: Column, below: Column | float, above: Column | float) -> Self:
        """Multiply a straight line's slope by one factor below `level` and another above it."""
        slope, flat = self.right, self.right == 0
        excess = self.level - level
        return replace(
            self,
            knee=self.knee - excess / np.where(flat, np.inf, slope),
            level=level + flat * excess * np.where(excess < 0, below, above),
            left=slope * np.where(slope > 0, below, above),
            right=slope * np.where(slope > 0, above, below),
        )

    def _within(self, start: int, end: int) -> Self:
        """Forget the knees and bounds that no integer in the range can reach."""
        left = np.where(self.knee <= start, self.right, self.left)
        right = np.where(self.knee >= end, left, self.right)
        knee = np.where(left == right, 0, self.knee)
        level = self.level + (knee - self.knee) * right
        line = replace(self, knee=knee, level=level, left=left, right=right)
        values = np.hstack([line.at(start), line.at(knee.clip(start, end)), line.at(end)])
        slack = _ROUNDING * np.minimum(np.abs(left), np.abs(right))
        low = np.where(values.min(axis=1, keepdims=True) >= self.low - slack, -np.inf, self.low)
        high = np.where(values.max(axis=1, keepdims=True) <= self.high + slack, np.inf, self.high)
        return replace(line, low=low, high=high)

    def affine(
        self, scale: Column, encoding: Encoding, start: int, end: int, slack: float = np.inf
    ) -> Affine | None:
        """Return the op that gives this line in units of `scale`, if one can clip and bend as it
        does.

        Its knee lies on a whole integer, which may cost an error of `slack` in the line's units.
        """
        line = self._then(Linear.of(1 / scale))
        assert line is not None
        low, high, suffice = line._shared_bounds(encoding, start, end)
        if not suffice:
            floor, ceiling = np.rint(line.low) > low, np.rint(line.high) < high
            if line.bent or (floor & ceiling).any():
                return None
            # A bound that differs between channels, as after ReLU and batch norm, becomes a knee.
            level = np.where(floor, line.low, np.where(ceiling, line.high, line.level))
            line = line._bend(level, np.where(floor, 0.0, 1.0), np.where(ceiling, 0.0, 1.0))
            line = replace(line, low=level - np.inf, high=level + np.inf)._within(start, end)
        error = np.abs((line.knee - np.rint(line.knee)) * (line.right - line.left) / 2) * scale
        if error.max() > slack:
            return None
        return line._fixed_point(encoding, low, high, start, end)

    def _shared_bounds(self, encoding: Encoding, start: int, end: int) -> tuple[int, int, bool]:
        """Return the bounds of all channels, and whether they clip each as its own pair does."""
        values = np.hstack([self.at(start), self.at(self.knee.clip(start, end)), self.at(end)])
        wanted = np.rint(values.clip(self.low, self.high).clip(encoding.low, encoding.high))
        low, high = int(wanted.min()), int(wanted.max())
        return low, high, np.array_equal(np.rint(values).clip(low, high), wanted)

    def _fixed_point(self, encoding: Encoding, low: int, high: int, start: int, end: int) -> Affine:
        left, right = self.left, self.right
        # A straight channel is anchored in the middle of its output, which halves the range of t.
        middle = self.knee + ((low + high) // 2 - self.level) / np.where(right == 0, np.inf, right)
        anchor = np.rint(np.where(left == right, middle, self.knee).clip(start, end))
        # The offset is whole. Both sides share the error of a knee that lies between integers.
        level = self.level + (anchor - self.knee) * (left + right) / 2
        ends = np.hstack([self.at(start), level, self.at(end)])
        stuck = (ends.min(axis=1) >= high)[:, None] | (ends.max(axis=1) <= low)[:, None]
        level = np.where(stuck, level.clip(low, high), level)
        # A slope that crosses the whole range in one step need be no steeper.
        steepest = np.where(stuck, 0, np.where(level == level.clip(low, high), high - low, np.inf))
        left, right = (x.clip(-steepest, steepest) for x in (left, right))

        def reach(slope: Column, room: Column) -> Column:
            """Return how far x goes from the anchor before it ends or the output saturates."""
            rise = np.where(slope > 0, high - level, low - level)
            return np.minimum(room, rise / np.where(slope == 0, np.inf, slope))

        span = np.maximum(reach(right, end - anchor), reach(-left, anchor - start) - 1)
        pre_shift = np.ceil(np.log2(np.maximum(span / WIDE.high, 1))).clip(0, MAX_PRE_SHIFT)
        slopes = np.stack([right, left]) * 2**pre_shift
        room = min(
            WIDE.high / max(np.abs(slopes).max(), 1e-30),
            MAX_ACCUMULATOR / (np.abs(level).max() + 1),
        )
        whole = all(np.array_equal(numbers, np.rint(numbers)) for numbers in (slopes, level))
        shift = 0 if whole else int(np.clip(np.floor(np.log2(room)), 0, MAX_SHIFT))
        if not whole:
            # Designs provide no more pre-shift than the whole range of the operand needs.
            most = np.ceil(np.log2(max(max(-start, end) / WIDE.high, 1)))
            balanced = _balanced_pre_shift(left, right, span, shift)
            pre_shift = np.maximum(pre_shift, np.minimum(balanced, most))
            slopes = np.stack([right, left]) * 2**pre_shift
        positive, negative = np.rint(slopes * 2**shift).clip(-WIDE.high, WIDE.high)
        return Affine(
            offset=(2**pre_shift // 2 - anchor).ravel(),
            pre_shift=pre_shift.ravel(),
            positive=positive.ravel(),
            negative=negative.ravel(),
            bias=np.rint(level * 2**shift).clip(-MAX_ACCUMULATOR, MAX_ACCUMULATOR).ravel(),
            shift=shift,
            encoding=encoding,
            low=low,
            high=high,
        )


def _balanced_pre_shift(left: Column, right: Column, span: Column, shift: int) -> Column:
    """Return the pre-shift at which dropping bits of x errs as much as rounding the slope does.

    The steepest channel sets the shift, which may leave a gentle one a slope of a few units.
    """
    slope = np.maximum(np.abs(left), np.abs(right)) * 2**shift
    slope = np.where(slope == 0, np.inf, slope)
    factor = np.minimum(np.sqrt(span.clip(1) / slope), WIDE.high / slope)
    return np.floor(np.log2(factor.clip(1, 2**MAX_PRE_SHIFT)))
