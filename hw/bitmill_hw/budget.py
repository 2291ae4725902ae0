"""What a design may use."""

from dataclasses import dataclass

from bitmill.errors import BitmillError
from bitmill_hw.area import Area
from bitmill_hw.design import Backing, BusBits, Family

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

    def excess(self, used: Area) -> str | None:
        """What there is too much of, if anything."""
        for name, need, have in (
            ("KiB of block RAM", used.memory_kib, self.memory_kib),
            ("LUTs", used.luts, self.luts),
            ("multipliers", used.multipliers, self.multipliers),
        ):
            if have is not None and need > have:
                return f"about {need:,.0f} {name}, and the budget is {have:,.0f}"
        return None


class OverBudget(BitmillError):
    """No design for the models is small enough. `reason` gives the numbers."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"{reason}.\nRaise --luts or --memory-kib, add --external-memory, or choose a "
            "smaller --array."
        )


def external_memory(bus_bits: int = 64) -> Backing:
    return Backing(kind="axi", words=EXTERNAL_MEMORY_BYTES * 8 // bus_bits)
