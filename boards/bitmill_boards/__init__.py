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
    from bitmill_boards.standalone.design import StandaloneDesign
    from bitmill_boards.standalone_folder import generate_standalone

__all__ = [
    "Board", "BoardDesign", "Engine", "StandaloneDesign", "boards", "build", "deploy", "find_board",
    "generate", "generate_standalone",
]  # fmt: skip

__getattr__ = lazy.attributes(
    __name__,
    {
        "Board": ".board",
        "BoardDesign": ".folder",
        "Engine": ".engine",
        "StandaloneDesign": ".standalone.design",
        "boards": ".catalogue",
        "build": ".bitstream",
        "deploy": ".deployment",
        "find_board": ".catalogue",
        "generate": ".folder",
        "generate_standalone": ".standalone_folder",
    },
)
