"""The chips between a board's USB socket and its UART."""

from typing import Literal, NamedTuple

from bitmill.support.record import Record

ChipName = Literal["ft2232h", "ft231x", "ft232r", "bl702", "cp2102", "cp2103"]

_FTDI_STEPS = 8
_CP210X_BAUDS = (
    300, 600, 1200, 1800, 2400, 4000, 4800, 7200, 9600, 14_400, 16_000, 19_200, 28_800, 38_400,
    51_200, 56_000, 57_600, 64_000, 76_800, 115_200, 128_000, 153_600, 230_400, 250_000, 256_000,
    460_800, 500_000, 576_000, 921_600,
)  # fmt: skip
"""From Silicon Labs' AN205, as Linux's driver has it. Any other rate becomes one of these."""


class _Chip(NamedTuple):
    usb_ids: tuple[str, ...]
    fastest_baud: int
    divides: bool
    """Whether it can only divide its fastest rate: by 1, 1.5, or from 2 up in steps of 1/8."""
    bauds: tuple[int, ...] = ()
    """Its only rates, if it has a table of them."""


_CHIPS: dict[ChipName, _Chip] = {
    "ft2232h": _Chip(("0403:6010", "0403:6011"), 12_000_000, True),  # and the FT4232H
    "ft231x": _Chip(("0403:6015",), 3_000_000, True),
    "ft232r": _Chip(("0403:6001",), 3_000_000, True),
    "bl702": _Chip(("0403:6010",), 2_000_000, False),  # Sipeed's, which poses as an FT2232
    "cp2102": _Chip(("10c4:ea60",), 921_600, False, _CP210X_BAUDS),
    "cp2103": _Chip(("10c4:ea60",), 921_600, False, _CP210X_BAUDS),
}


class Bridge(Record):
    """A board's USB-to-serial chip, which limits the baud rate and identifies the board."""

    chip: ChipName
    mark: str | None = None
    """Part of the USB maker or product name that this board is known to give."""
    programs: bool = True
    """Whether the same USB device also programs the FPGA."""

    @property
    def usb_ids(self) -> tuple[str, ...]:
        return _CHIPS[self.chip].usb_ids

    @property
    def fastest_baud(self) -> int:
        return _CHIPS[self.chip].fastest_baud

    def nearest_baud(self, baud: int) -> float:
        """Return the nearest rate that the chip can make."""
        fastest = self.fastest_baud
        if bauds := _CHIPS[self.chip].bauds:
            return min(bauds, key=lambda rate: abs(rate - baud))
        if not _CHIPS[self.chip].divides:
            return min(baud, fastest)
        divisors = 1, 1.5, max(2, round(_FTDI_STEPS * fastest / baud) / _FTDI_STEPS)
        return min((fastest / divisor for divisor in divisors), key=lambda rate: abs(rate - baud))
