"""Where a stand-alone design keeps its model. Each place has its gateware and its cost."""

from typing import Literal

from amaranth.lib import wiring
from amaranth.lib.wiring import Out
from pydantic import Field

from bitmill.support.record import Record
from bitmill_boards.standalone.gateware.stores import SPI, FlashReader, RomReader
from bitmill_hw.fabric import Area, Fabric, Ram, ceil_div, ram_area

FLASH_BYTES = 1 << 24
"""What an address of three bytes reaches."""


class FlashStore(Record):
    """An SPI flash. Another model needs no other bitstream."""

    kind: Literal["flash"] = "flash"
    address: int = Field(ge=0, lt=FLASH_BYTES)

    def __str__(self) -> str:
        return f"in flash at {self.address:#x}"

    def members(self) -> dict[str, wiring.Member]:
        return {"flash": Out(SPI)}

    def reader(self, image: bytes, clock_mhz: float) -> wiring.Component:
        return FlashReader(self.address, clock_mhz)

    def area(self, fabric: Fabric, image_bytes: int) -> Area:
        return Area(round(50 * fabric.logic_share))


class BitstreamStore(Record):
    """Block RAM that the bitstream fills, beside the core's own memories."""

    kind: Literal["bitstream"] = "bitstream"

    def __str__(self) -> str:
        return "in the bitstream"

    def members(self) -> dict[str, wiring.Member]:
        return {}

    def reader(self, image: bytes, clock_mhz: float) -> wiring.Component:
        return RomReader(image)

    def area(self, fabric: Fabric, image_bytes: int) -> Area:
        words = max(1, ceil_div(image_bytes, 4))
        return Area(round(80 * fabric.logic_share)) + ram_area(fabric, Ram(words, 32, 32))
