"""What a design may use."""

import math
from dataclasses import dataclass

from bitmill.errors import BitmillError
from bitmill_hw.area import Area, estimate
from bitmill_hw.design import Array, Backing, BusBits, Design, Family

DEFAULT_LUTS = 20_000
DEFAULT_MEMORY_KIB = 512
EXTERNAL_MEMORY_BYTES = 1 << 28


@dataclass(frozen=True)
class Budget:
    """What a design may use. A limit of None is no limit."""

    family: Family = "ecp5"
    luts: int | None = None
    """Without a limit or an array, `DEFAULT_LUTS` or the least that runs the models."""
    memory_kib: float | None = None
    """Of block RAM. With a backing store or no models, it defaults to `DEFAULT_MEMORY_KIB`."""
    multipliers: int | None = None
    bus_bits: BusBits = 64
    backing: Backing | None = None
    needs_backing: bool = False
    """Otherwise the backing store is left out of a design that can do without it."""

    def refusal(self, array: Array, used: Area) -> "OverBudget | None":
        """The error, if there is too much of anything."""
        needs = (
            ("KiB of block RAM", used.memory_kib, self.memory_kib),
            ("LUTs", used.luts, self.luts),
            ("multipliers", used.multipliers, self.multipliers),
        )
        refusals = (
            OverBudget(
                f"array {array} needs about {need:,.0f} {name}, and the budget is {have:,.0f}",
                need / have if have else math.inf,
            )
            for name, need, have in needs
            if have is not None and need > have
        )
        return max(refusals, key=lambda refusal: refusal.overshoot, default=None)

    def refuses(self, design: Design) -> "OverBudget | None":
        return self.refusal(design.array, estimate(design))


class OverBudget(BitmillError):
    """No design for the models is small enough. `reason` gives the numbers, and `overshoot` is
    what was needed over what there is."""

    def __init__(self, reason: str, overshoot: float = math.inf) -> None:
        self.reason, self.overshoot = reason, overshoot
        super().__init__(
            f"{reason}.\nRaise --luts or --memory-kib, add --external-memory, or choose a "
            "smaller --array."
        )


def external_memory(bus_bits: int = 64) -> Backing:
    return Backing(kind="axi", words=EXTERNAL_MEMORY_BYTES * 8 // bus_bits)
