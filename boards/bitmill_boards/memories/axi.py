"""A Zynq processor's DRAM. The driver on the board sets a part of it aside for the core."""

from bitmill_boards.memories.base import Memory
from bitmill_hw.design import Backing

_BYTES = 1 << 26
"""Half of the contiguous memory that PYNQ's image sets aside."""


class SharedDram(Memory):
    def __str__(self) -> str:
        return f"{_BYTES >> 20} MiB DRAM"

    def backing(self) -> Backing:
        return Backing(kind="axi", words=_BYTES * 8 // self.board.bus_bits)
