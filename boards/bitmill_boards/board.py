"""What bitmill knows of a board: plain data, which a user can also give as a TOML file."""

from ipaddress import IPv4Address
from typing import Any, Literal, Self

import pydantic
from pydantic import Field, model_validator

from bitmill.errors import BitmillError
from bitmill.support.record import Record, first_problem, require
from bitmill_boards import parts
from bitmill_boards.bridges import Bridge
from bitmill_boards.pins import CameraPins, Flash, Led, Pin, Pins, Rgmii, Sdram, Word
from bitmill_hw.design import BusBits, Family

Host = Literal["uart", "ethernet", "pynq"]

_BAUD_TOLERANCE = 0.02
_FEWEST_CYCLES_A_BIT = 4
_USUAL_BAUDS = {12_000_000: 8, 3_000_000: 4, 2_000_000: 4, 1_000_000: 4, 921_600: 4, 115_200: 4}
"""The usual rates, each with the fewest cycles for a bit. The fastest needs room for slow edges."""
_FASTEST_SDRAM_MHZ = 125


class Board(Record):
    """A board's FPGA, its link to the host, and any memory beside the FPGA.

    The resources default to those of the part.
    """

    name: Word
    family: Family
    device: Word
    """The part, as place-and-route names it: ``up5k``, ``85k``, or a whole part number."""
    package: Word | None = None
    """The part's package. On Gowin parts this is the die, such as ``GW2A-18C``."""
    speed: Word | None = None

    luts: int = Field(ge=1)
    """The part's look-up tables. On iCE40 these are logic cells."""
    block_rams: int = Field(ge=1)
    """The part's block RAMs, which have 4 kbit each on iCE40, and 18 kbit elsewhere."""
    multipliers: int = Field(default=0, ge=0)
    spram_kib: int = Field(default=0, ge=0)
    fill: float = Field(default=0.6, gt=0, le=1)
    """The share of the LUTs that a design may take, and still route at `clock_mhz`."""
    bus_bits: BusBits = 32

    host: Host = "uart"
    pins: Pins | None = None
    held_high: tuple[Pin, ...] = ()
    """Pins that must be driven high for the board to keep running."""
    oscillator_mhz: float = Field(gt=0)
    pll_pad: bool = False
    """Whether an iCE40's oscillator is on the pad that belongs to the PLL."""
    clock_mhz: float = Field(gt=0)

    bridge: Bridge | None = None
    baud: int = Field(default=3_000_000, ge=300)
    frame_bytes: Literal[64, 128, 256, 512, 1024] = 1024
    """The longest payload on a UART. The link's buffers hold five or six of them."""
    rgmii: Rgmii | None = None
    ip: IPv4Address = IPv4Address("169.254.66.77")
    sdram: Sdram | None = None

    flash: Flash | None = None
    camera: CameraPins | None = None
    leds: tuple[Led, ...] = ()
    """Only a stand-alone design uses these three."""

    loader: Word | None = None
    """The board's name in openFPGALoader."""
    cable: Word | None = None
    """openFPGALoader's name for the board's own programmer, if `loader` does not imply it."""

    @model_validator(mode="before")
    @classmethod
    def _resources_of_the_part(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        family, device = str(fields.get("family")), str(fields.get("device"))
        if part := parts.find(family, device):
            return {name: getattr(part, name) for name in parts.RESOURCES} | fields
        require("luts" in fields or "device" not in fields, parts.unknown(family, device))
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.package or self.family == "xc7", f"{self.family} boards need a package")
        for name in "rgmii", "sdram":
            require(not getattr(self, name) or self.family == "ecp5", f"{name} needs an ECP5")
        if self.flash:
            require(self.family != "gowin", "bitmill cannot save or write a Gowin board's flash")
            require(self.flash.clk or self.family != "ice40", "an iCE40's flash needs its clk")
        slow_enough = not self.sdram or self.clock_mhz <= _FASTEST_SDRAM_MHZ
        require(slow_enough, f"its SDRAM runs at {_FASTEST_SDRAM_MHZ} MHz at most")
        if self.host == "pynq":
            require(self.family == "xc7", "PYNQ runs on Zynq parts, whose family is xc7")
        elif self.host == "ethernet":
            require(self.rgmii, "it has no RGMII PHY that bitmill can use for Ethernet")
            require(self.pins, "it needs the pin of its oscillator")
            ip = self.ip
            special = ip.is_multicast or ip.is_loopback or ip.is_reserved or not ip.packed[0]
            special |= ip.is_link_local and ip.packed[2:] in (b"\0\0", b"\xff\xff")
            require(not special, f"{ip} cannot be one host's address on a network")
        else:
            require(self.pins and self.pins.rx and self.pins.tx, "it has no pins for a UART")
            self._check_baud()
        return self

    def _check_baud(self) -> None:
        require(
            self.clock_mhz * 1e6 >= _FEWEST_CYCLES_A_BIT * self.baud,
            f"{self.baud:,} baud is too fast for a clock of {self.clock_mhz:g} MHz, as a bit takes "
            f"at least {_FEWEST_CYCLES_A_BIT} cycles",
        )
        if self.bridge:
            nearest = self.bridge.nearest_baud(self.baud)
            require(
                abs(nearest / self.baud - 1) <= _BAUD_TOLERANCE,
                f"its {self.bridge.chip.upper()} cannot make {self.baud:,} baud: the nearest rate "
                f"is {nearest:,.0f}",
            )

    def check_part(self) -> None:
        """Refuse a part that the tools do not know, or claims to more than the part has."""
        claims = {name: getattr(self, name) for name in parts.RESOURCES}
        if problem := parts.problem(self.family, self.device, self.package, self.speed, claims):
            raise BitmillError(f"board '{self.name}': {problem}.")

    def replace(self, **fields: Any) -> Self:
        """Return a checked copy with some fields changed.

        A slower clock may lower the baud rate.
        """
        mhz, cycles = fields.get("clock_mhz"), _USUAL_BAUDS.get(self.baud, _FEWEST_CYCLES_A_BIT)
        if isinstance(mhz, int | float) and mhz * 1e6 < cycles * self.baud:
            fields.setdefault("baud", fastest_baud(mhz, self.baud))
        try:
            return type(self)(**dict(self) | fields)
        except pydantic.ValidationError as error:
            raise BitmillError(f"board '{self.name}': {first_problem(error)}.") from None


def fastest_baud(clock_mhz: float, limit: int) -> int:
    """Return the fastest of the usual rates that a clock allows, up to a limit."""
    allowed = (baud for baud, cycles in _USUAL_BAUDS.items() if cycles * baud <= clock_mhz * 1e6)
    return next((baud for baud in allowed if baud <= limit), limit)


def pins_of(platform: Any) -> Pins:
    """Return the default clock of an Amaranth platform, and its first UART if it has one."""

    def pin(signal: Any, *inherited: Any) -> Pin:
        pads, attributes = signal.ios[0], attributes_of(platform, *inherited, signal)
        if hasattr(pads, "n"):
            return Pin(site=pads.p.names[0], negative=pads.n.names[0], attributes=attributes)
        return Pin(site=pads.names[0], attributes=attributes)

    uart = platform.resources.get(("uart", 0))
    lines = {x.name: pin(x, uart) for x in (uart.ios if uart else ()) if x.name in ("rx", "tx")}
    return Pins(oscillator=pin(platform.lookup(platform.default_clk)), **lines)


def attributes_of(platform: Any, *resources: Any) -> dict[str, str]:
    """Return the attributes of an Amaranth resource and its parts. Some depend on the platform."""
    pairs = (pair for resource in resources for pair in resource.attrs.items())
    return {name: str(value(platform) if callable(value) else value) for name, value in pairs}
