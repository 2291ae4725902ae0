"""The accelerator in simulation, under cocotb and Verilator."""

from typing import TYPE_CHECKING

from bitmill.support import lazy

if TYPE_CHECKING:
    from bitmill_sim.comparison import Report, simulate
    from bitmill_sim.engine import Engine
    from bitmill_sim.standalone.board import power_up
    from bitmill_sim.standalone.module import simulate_standalone
    from bitmill_sim.virtual_board import VirtualBoard

__all__ = ["Engine", "Report", "VirtualBoard", "power_up", "simulate", "simulate_standalone"]

__getattr__ = lazy.attributes(
    __name__,
    {
        "Engine": ".engine",
        "Report": ".comparison",
        "VirtualBoard": ".virtual_board",
        "power_up": ".standalone.board",
        "simulate": ".comparison",
        "simulate_standalone": ".standalone.module",
    },
)
