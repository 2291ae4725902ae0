"""The backing stores that boards have."""

from bitmill_boards.board import Board
from bitmill_boards.memories.axi import SharedDram
from bitmill_boards.memories.base import Memory
from bitmill_boards.memories.sdram import SdramMemory
from bitmill_boards.memories.spram import Spram
from bitmill_hw.design import Design


def of(board: Board) -> Memory:
    if board.host == "pynq":
        return SharedDram(board)
    if board.sdram:
        return SdramMemory(board, board.sdram)
    return Spram(board) if board.spram_kib else Memory(board)


def used_by(board: Board, design: Design) -> Memory:
    """Return the board's memory, unless the design does without it."""
    return of(board) if design.backing else Memory(board)
