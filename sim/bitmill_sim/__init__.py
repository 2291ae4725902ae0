"""The accelerator in simulation, under cocotb and Verilator."""

from typing import TYPE_CHECKING

from bitmill.support import lazy

if TYPE_CHECKING:
    from bitmill_sim.comparison import Report, simulate
    from bitmill_sim.engine import Engine
    from bitmill_sim.virtual_board import VirtualBoard

__all__ = ["Engine", "Report", "VirtualBoard", "simulate"]

__getattr__ = lazy.attributes(
    __name__,
    {
        "Engine": ".engine",
        "Report": ".comparison",
        "VirtualBoard": ".virtual_board",
        "simulate": ".comparison",
    },
)
