"""What bitmill knows of a board: plain data, which a user can also give as a TOML file."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, StringConstraints, model_validator

from bitmill.errors import BitmillError
from bitmill.record import Record, first_problem, require
from bitmill_hw.design import BusBits, Family

Word = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./-]*$")]
"""Safe in a command, a constraint file and a Tcl script."""
UsbId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{4}:[0-9a-f]{4}$")]

_BAUD_TOLERANCE = 0.02
_FEWEST_CYCLES_A_BIT = 4


class Pin(Record):
    site: Word
    attributes: dict[Word, Word] = Field(default_factory=dict)
    """As the family's constraint file spells them, such as ``IO_TYPE = "LVCMOS33"``."""


class Pins(Record):
    oscillator: Pin
    rx: Pin
    """Into the FPGA."""
    tx: Pin


class Bridge(Record):
    """The chip between a board's USB socket and its UART."""

    usb_ids: tuple[UsbId, ...]
    mark: str | None = None
    """Part of the USB maker or product name that this board is known to give."""


class Board(Record):
    name: Word
    family: Family
    device: Word
    """As the place-and-route tool names it: ``up5k``, ``85k``, or a whole part number."""
    package: Word | None = None
    """On Gowin parts, the die: ``GW2A-18C``."""
    speed: Word | None = None

    luts: int = Field(ge=1)
    """On iCE40, logic cells."""
    block_rams: int = Field(ge=1)
    """Of 4 kbit on iCE40, and of 18 kbit elsewhere."""
    multipliers: int = Field(default=0, ge=0)
    spram_kib: int = Field(default=0, ge=0)
    fill: float = Field(default=0.6, gt=0, le=1)
    """The share of the LUTs that a design may take, and still route at `clock_mhz`."""
    bus_bits: BusBits = 32

    host: Literal["uart", "pynq"] = "uart"
    pins: Pins | None = None
    held_high: tuple[Pin, ...] = ()
    """Pins that must be driven high for the board to keep running."""
    bridge: Bridge | None = None
    oscillator_mhz: float = Field(gt=0)
    pll_pad: bool = False
    """On iCE40: the oscillator is on the pad that belongs to the PLL."""
    clock_mhz: float = Field(gt=0)
    baud: int = Field(default=3_000_000, ge=300)
    frame_bytes: Literal[64, 128, 256, 512, 1024] = 1024
    """The link's buffer holds one request and one reply of this size."""
    loader: Word | None = None
    """The board's name in openFPGALoader."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.package or self.family == "xc7", f"{self.family} boards need a package")
        if self.host == "pynq":
            require(self.family == "xc7", "PYNQ runs on Zynq parts, whose family is xc7")
            return self
        require(self.pins, "a board with a UART needs its pins")
        clock = f"a clock of {self.clock_mhz:g} MHz"
        require(
            self.divisor >= _FEWEST_CYCLES_A_BIT,
            f"{self.baud:,} baud is too fast for {clock}, as a bit takes at least "
            f"{_FEWEST_CYCLES_A_BIT} cycles",
        )
        nearest = self.clock_mhz * 1e6 / self.divisor
        require(
            abs(nearest / self.baud - 1) <= _BAUD_TOLERANCE,
            f"{clock} cannot make {self.baud:,} baud: the nearest rate is {nearest:,.0f}",
        )
        return self

    @property
    def divisor(self) -> int:
        """Cycles in a UART bit."""
        return round(self.clock_mhz * 1e6 / self.baud)

    def replace(self, **fields: Any) -> Self:
        """A checked copy with some fields changed."""
        try:
            return type(self)(**dict(self) | fields)
        except pydantic.ValidationError as error:
            raise BitmillError(f"board '{self.name}': {first_problem(error)}.") from None


def pins_of(platform: Any) -> Pins:
    """The default clock and the first UART of an Amaranth platform."""

    def pin(signal: Any, *inherited: Any) -> Pin:
        attributes = {k: str(v) for x in (*inherited, signal) for k, v in x.attrs.items()}
        return Pin(site=signal.ios[0].names[0], attributes=attributes)

    uart = platform.lookup("uart")
    lines = {line.name: pin(line, uart) for line in uart.ios if line.name in ("rx", "tx")}
    return Pins(oscillator=pin(platform.lookup(platform.default_clk)), **lines)
