"""What the finisher's parts share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from amaranth import Module, Value

from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.pipeline import delay_wide
from bitmill_hw.units.slots import Timeline
from bitmill_hw.units.unit import Unit

Lanes = list[list[Value]]
"""A value for each lane, as ``[row][channel]``."""


@dataclass(frozen=True)
class Surroundings:
    """What a part is built into. Times count from a slot's first tag."""

    m: Module
    frame: Frame
    timeline: Timeline
    fills: dict[Memory, Any]
    parameters: Callable[[str, int], Any]
    """Each channel's entry in a named section of the affine memory, at a time."""
    other: Callable[[int], Lanes]
    """The second tensor's values at a time."""


class Part(Unit):
    """A stage of the finisher, which works on all lanes at once and never stalls."""

    def latency(self, frame: Frame) -> int:
        raise NotImplementedError

    def entries(self, frame: Frame) -> dict[str, Any]:
        """Return the layouts of its sections of the affine memory, for one channel."""
        return {}

    def tables(self, frame: Frame) -> dict[Memory, list[int]]:
        sections = [layout.size * frame.channels for layout in self.entries(frame).values()]
        return {Memory.AFFINES: sections} if sections else {}

    def build(self, around: Surroundings, time: int, lanes: Lanes) -> Lanes:
        """Return its results, `latency` cycles after the `lanes` that it is given at `time`."""
        raise NotImplementedError


def each(lanes: Lanes, work: Callable[[Any, int, int], Value]) -> Lanes:
    """Apply ``work(value, row, channel)`` to every lane."""
    return [[work(x, row, channel) for channel, x in enumerate(xs)] for row, xs in enumerate(lanes)]


def later(m: Module, lanes: Lanes, cycles: int, name: str) -> Lanes:
    return each(lanes, lambda x, *_: delay_wide(m, x, cycles, name=name))
