"""Counting the levels that a value reaches by a multiplication, where they are evenly spaced.

An imported 8-bit quantizer has 255 levels a channel, which lie on a line but for their rounding.
The line decides nearly every value. One that falls too near a level is compared with that level.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Value, Variable
from bitmill.cpu.codegen.memory import Offset
from bitmill.cpu.codegen.types import F32, ROUNDER, ROUNDER_BITS
from bitmill.cpu.kernels.epilogue import PerChannel


def _line(levels: NDArray[Any]) -> tuple[Any, ...] | None:
    """Fit a line that puts level k at k.

    Return its slope, intercept, last level and doubt, or None.

    It is checked in the kernel's own float32 arithmetic, on each side of every level.
    """
    steps, edges = np.arange(len(levels)), levels - 0.5
    spacing = np.polyfit(steps, edges, 1)[0] if levels[-1] > levels[0] else 1
    slope, intercept = np.array([1 / spacing, steps.mean() - edges.mean() / spacing], np.float32)
    reached, missed = (
        x.astype(np.float32) * slope + intercept - steps.astype(np.float32)
        for x in (levels, levels - 1)
    )
    doubt = max(-reached.min(), missed.max(), 0)
    return (slope, intercept, steps[-1], doubt) if doubt < 0.45 else None


class EvenLevels:
    def __init__(self, levels: list[NDArray[Any]], lines: list[Any], lanes: int) -> None:
        most = max(map(len, levels))
        self._levels = PerChannel([np.resize(own, most) for own in levels], lanes)
        self._lines = PerChannel(lines, lanes, np.float32)

    @classmethod
    def of(cls, levels: list[NDArray[Any]], lanes: int) -> Self | None:
        """Fit lines to each channel's ascending levels, of which it has at least one."""
        lines = [_line(own.astype(np.int64)) for own in levels]
        return cls(levels, lines, lanes) if all(lines) else None

    def count(self, x: Value, block: Offset) -> Value:
        code, x, lanes = x.code, x.resize(32), x.type.lanes
        slope, intercept, last, doubt = (self._lines.load(code, block, k) for k in range(4))
        place = x.cast("sitofp", F32._replace(lanes=lanes)) * slope + intercept
        inside = place.compare("gt", 0).select(place, 0)
        rounded = inside.compare("lt", last).select(inside, last) + ROUNDER
        nearest = rounded.view(32) - ROUNDER_BITS
        distance = place - (rounded - ROUNDER)
        count = Variable(nearest - distance.compare("gt", 0).resize(32))
        near = distance.intrinsic("fabs").compare("le", doubt)
        with code.when(near.reduce("or")):
            offsets = nearest * (4 * lanes) + code.constant(32, range(0, 4 * lanes, 4))
            level = code.gather(32, self._levels.at(block), offsets)
            count.value = nearest - x.compare("ge", level).resize(32)
        return count.value
