"""The single-port RAM of an iCE40 UltraPlus, which synthesis finds inside the core."""

from bitmill_boards.memories.base import Memory
from bitmill_hw.design import Backing


class Spram(Memory):
    def __str__(self) -> str:
        return f"{self.board.spram_kib} KiB SPRAM"

    def backing(self) -> Backing:
        return Backing(kind="internal", words=self.board.spram_kib * 8192 // self.board.bus_bits)
