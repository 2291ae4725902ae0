"""The FPGA families that bitmill builds for."""

from bitmill_boards.board import Board
from bitmill_boards.families.base import Family
from bitmill_boards.families.ecp5 import Ecp5
from bitmill_boards.families.gowin import Gowin
from bitmill_boards.families.ice40 import Ice40
from bitmill_boards.families.xc7 import Xc7

FAMILIES: dict[str, Family] = {"ice40": Ice40(), "ecp5": Ecp5(), "gowin": Gowin(), "xc7": Xc7()}


def of(board: Board) -> Family:
    return FAMILIES[board.family]
