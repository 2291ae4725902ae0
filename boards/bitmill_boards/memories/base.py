"""What every backing store offers."""

from collections.abc import Mapping
from typing import Any

from amaranth import Const, Module, Value

from bitmill_boards.board import Board
from bitmill_boards.pins import Port
from bitmill_hw.design import Backing
from bitmill_hw.fabric import Area


class Memory:
    """Where a core keeps what does not fit in block RAM. This one has no room at all."""

    def __init__(self, board: Board) -> None:
        self.board = board

    def __str__(self) -> str:
        return ""

    def backing(self) -> Backing | None:
        """Return what the core is told of it."""
        return None

    def area(self) -> Area:
        """Return what it takes in the top level."""
        return Area(0, 0, 0, 0)

    def ports(self) -> dict[str, Port]:
        return {}

    def build(
        self, m: Module, pads: Mapping[str, Any], core: Any
    ) -> tuple[Value, dict[int, Value]]:
        """Add its gateware. Returns whether it is ready, and its registers by address."""
        return Const(1), {}

    def prepare(self, link: Any) -> bool:
        """Make it usable, over a link that has just been opened. Returns whether it was tested."""
        return False
