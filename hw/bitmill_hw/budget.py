"""What a design may use."""

import math
from dataclasses import dataclass, replace
from typing import Self

from bitmill.errors import BitmillError
from bitmill_hw.fabric import FABRICS, Area, Family
from bitmill_hw.frame import Array, Backing, BusBits

DEFAULT_LUTS = 20_000
DEFAULT_MEMORY_KIB = 512
EXTERNAL_MEMORY_BYTES = 1 << 28


@dataclass(frozen=True)
class Budget:
    """What a design may use. A limit of None is no limit."""

    family: Family = "ecp5"
    luts: int | None = None
    """Without a limit or an array, `DEFAULT_LUTS`."""
    memory_kib: float | None = None
    """Of block RAM. With a backing store or no models, it defaults to `DEFAULT_MEMORY_KIB`."""
    multipliers: int | None = None
    bus_bits: BusBits = 64
    backing: Backing | None = None
    needs_backing: bool = False
    """Otherwise the backing store is left out of a design that can do without it."""
    routable: int | None = None
    """The LUTs that leave room to route, where each multiplier's wires count as some."""
    ram_luts: int | None = None
    """The LUTs that may serve as RAM."""

    @property
    def blocks(self) -> float | None:
        """The block RAMs that make up `memory_kib`."""
        return self.memory_kib and self.memory_kib * 8192 / FABRICS[self.family].block_bits

    def with_bus(self, bits: BusBits) -> Self:
        """Return a copy for another bus width, whose backing store holds as many bytes."""
        backing = self.backing and self.backing.model_copy(
            update={"words": self.backing.words * self.bus_bits // bits}
        )
        return replace(self, bus_bits=bits, backing=backing)

    def _needs(self, used: Area) -> list[tuple[float, str, float, float]]:
        wired = used.luts + used.multipliers * FABRICS[self.family].multiplier_wiring
        needs = (
            ("KiB of block RAM", used.memory_kib, self.memory_kib),
            ("LUTs", used.luts, self.luts),
            ("LUTs' worth of wiring", wired, self.routable if wired > used.luts else None),
            ("LUTs as RAM", used.ram_luts, self.ram_luts),
            ("multipliers", used.multipliers, self.multipliers),
        )
        return [
            (need / (have or 0.5), name, need, have)
            for name, need, have in needs
            if have is not None
        ]

    def overshoot(self, used: Area) -> float:
        """Return the largest share of any limit that is used."""
        return max((need[0] for need in self._needs(used)), default=0)

    def refusal(self, array: Array, used: Area) -> "OverBudget | None":
        """Return the error, if there is too much of anything."""
        if self.overshoot(used) <= 1:
            return None
        share, name, need, have = max(self._needs(used))
        return OverBudget(
            f"array {array} needs about {round(need, 1):,.10g} {name}, and the budget is "
            f"{round(have, 1):,.10g}",
            share,
        )


class OverBudget(BitmillError):
    """No design for the models is small enough. `reason` gives the numbers, and `overshoot` is
    what was needed over what there is."""

    def __init__(self, reason: str, overshoot: float = math.inf) -> None:
        self.reason, self.overshoot = reason, overshoot
        super().__init__(
            f"{reason}.\nFor logic, raise --luts, or give no --array. For memory, raise "
            "--memory-kib, or add --external-memory."
        )


class TooSlow(OverBudget):
    """No design is quick enough. The fastest takes `cycles` for a frame."""

    def __init__(self, cycles: float, allowed: float) -> None:
        self.cycles = cycles
        super().__init__(
            f"the fastest design takes {cycles:,.0f} cycles a frame, and the rate that was asked "
            f"for allows {allowed:,.0f}"
        )


def external_memory(bus_bits: int = 64) -> Backing:
    return Backing(kind="axi", words=EXTERNAL_MEMORY_BYTES * 8 // bus_bits)
