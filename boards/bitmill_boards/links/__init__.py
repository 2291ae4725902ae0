"""The ways in which a host reaches a board."""

from bitmill_boards.board import Board, Host
from bitmill_boards.links.base import Link
from bitmill_boards.links.ethernet import Ethernet
from bitmill_boards.links.pynq import Pynq
from bitmill_boards.links.uart import Uart

_LINKS: dict[Host, type[Link]] = {"uart": Uart, "ethernet": Ethernet, "pynq": Pynq}


def of(board: Board) -> Link:
    return _LINKS[board.host](board)
