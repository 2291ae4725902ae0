"""What every unit has: parameters that can be compared, an area, and perhaps tables."""

from typing import Any, ClassVar, Self

from bitmill.support.record import Record
from bitmill_hw.fabric import Logic
from bitmill_hw.frame import Frame, Memory


class Unit(Record):
    """A unit's parameters, apart from the hardware that they build.

    A larger value of a parameter can do all that a smaller one can, so the unit that a whole
    model needs is the `widest` of those that its layers need.
    """

    title: ClassVar[str]
    """How messages name the unit."""
    wants: ClassVar[dict[str, str]] = {}
    """How a refusal names each parameter, with ``{}`` for its value."""

    def fields(self, frame: Frame) -> dict[str, Any]:
        """Return the shapes of its fields in an instruction."""
        return {}

    def tables(self, frame: Frame) -> dict[Memory, list[int]]:
        """Return the widths of its sections in each table memory's word."""
        return {}

    def copies(self, frame: Frame) -> int:
        """Return how many RAMs hold each of its tables."""
        return 1

    def logic(self, frame: Frame) -> Logic:
        raise NotImplementedError

    def widest(self, other: Self) -> Self:
        if other == self:
            return self
        return self.model_copy(update={key: max(ours, getattr(other, key)) for key, ours in self})

    def lacks(self, need: Self) -> tuple[str, str] | None:
        """Return the first thing that `need` has and this unit has not, and what it has instead."""
        for key, words in self.wants.items():
            have, wanted = getattr(self, key), getattr(need, key)
            if wanted > have:
                return words.format(wanted), words.format(have) if have else "none"
        return None
