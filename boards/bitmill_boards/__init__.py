"""Boards: their descriptions, host links, bitstream builds and programming."""

from typing import TYPE_CHECKING

from bitmill.support import lazy

if TYPE_CHECKING:
    from bitmill_boards.bitstream import build
    from bitmill_boards.board import Board
    from bitmill_boards.catalogue import boards, find_board
    from bitmill_boards.deployment import deploy
    from bitmill_boards.engine import Engine
    from bitmill_boards.folder import BoardDesign, generate

__all__ = ["Board", "BoardDesign", "Engine", "boards", "build", "deploy", "find_board", "generate"]

__getattr__ = lazy.attributes(
    __name__,
    {
        "Board": ".board",
        "BoardDesign": ".folder",
        "Engine": ".engine",
        "boards": ".catalogue",
        "build": ".bitstream",
        "deploy": ".deployment",
        "find_board": ".catalogue",
        "generate": ".folder",
    },
)
