"""The AXI4-Lite register map. Every register has 32 bits."""

from enum import IntEnum

from amaranth.lib import data

ADDRESS_BITS = 6
IDENTITY = int.from_bytes(b"BML1")


class Register(IntEnum):
    """Byte addresses."""

    IDENTITY = 0x00
    DESIGN = 0x04
    MODEL = 0x08
    COMMAND = 0x0C
    STATUS = 0x10
    ENTRY = 0x14
    STOP = 0x18
    BATCHES = 0x1C
    CYCLES = 0x20
    POSITION = 0x24
    MEMORY_BASE = 0x28


COMMAND = data.StructLayout({"run": 1, "obey": 1, "acknowledge": 1, "reset": 1})
STATUS = data.StructLayout({"busy": 1, "done": 1, "bus_error": 1})
BATCH_BITS = 16
PAGE_BITS = 12
"""MEMORY_BASE is a multiple of 4 KiB."""


def command(name: str) -> int:
    """Return the word that gives one command."""
    return int(COMMAND.const({name: 1}).as_bits())
