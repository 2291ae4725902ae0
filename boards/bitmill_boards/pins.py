"""How a board is wired: its pins, singly and in the groups that a PHY or a memory needs."""

from typing import Annotated, ClassVar, NamedTuple, Self

from pydantic import Field, StringConstraints, model_validator

from bitmill.support.record import Record, require

Word = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./:-]*$")]
"""A name that is safe in a command, a constraint file and a Tcl script."""
Sites = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9]+( +[A-Za-z0-9]+)*$")]
"""One or more pins, separated by spaces, from the least significant bit up."""

LONGEST_DELAY_NS = 3.175
"""The longest delay that an ECP5 can add at a pin."""


class Pin(Record):
    site: Word
    attributes: dict[Word, Word] = Field(default_factory=dict)
    """Its settings, as the constraint file spells them, such as ``IO_TYPE = "LVCMOS33"``."""
    negative: Word | None = None
    """The other site of a differential oscillator."""


class Led(Pin):
    active_low: bool = False


class Pins(Record):
    oscillator: Pin
    rx: Pin | None = None
    """The UART's line into the FPGA."""
    tx: Pin | None = None


class Port(NamedTuple):
    """A port of the top level, with a pin for each bit."""

    pins: tuple[Pin, ...]
    clock_mhz: float | None = None
    """Its frequency, if it is a clock input."""


class PinGroup(Record):
    """The signals of one chip, which share their `attributes`."""

    widths: ClassVar[dict[str, tuple[int, ...]]]
    """The signals, and how many pins each may have."""

    attributes: dict[Word, Word] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, allowed in self.widths.items():
            if sites := self.sites(name):
                counts = " or ".join(map(str, allowed))
                require(len(sites) in allowed, f"{name} has {len(sites)} pins, and needs {counts}")
        return self

    def sites(self, name: str) -> list[str]:
        return (getattr(self, name) or "").split()

    def ports(self, prefix: str) -> dict[str, Port]:
        """Return a port for each signal that is wired."""
        return {
            f"{prefix}_{name}": Port(tuple(self._pin(name, site) for site in self.sites(name)))
            for name in self.widths
            if self.sites(name)
        }

    def _pin(self, name: str, site: str) -> Pin:
        return Pin(site=site, attributes=self.attributes)


class Rgmii(PinGroup):
    """A gigabit Ethernet PHY that comes up without being configured."""

    widths: ClassVar = {
        "rx_clk": (1,), "rx_ctl": (1,), "rx_data": (4,),
        "tx_clk": (1,), "tx_ctl": (1,), "tx_data": (4,), "reset_n": (1,),
    }  # fmt: skip

    rx_clk: Sites
    rx_ctl: Sites
    rx_data: Sites
    tx_clk: Sites
    tx_ctl: Sites
    tx_data: Sites
    reset_n: Sites | None = None
    """The PHY's reset. Leave it out where the FPGA's own clock comes from the PHY."""
    rx_delay_ns: float = Field(default=2, ge=0, le=LONGEST_DELAY_NS)
    """The delay that the FPGA adds to the data that it receives."""
    tx_delay_ns: float = Field(default=2, ge=0, le=LONGEST_DELAY_NS)
    """The delay that the FPGA adds to the clock that it sends."""
    pull_up_rx_data: bool = False
    """Whether to pull `rx_data` up, for a PHY that reads its mode there as it leaves reset."""

    def _pin(self, name: str, site: str) -> Pin:
        pull = {"PULLMODE": "UP"} if self.pull_up_rx_data and name == "rx_data" else {}
        return Pin(site=site, attributes=self.attributes | pull)


class Sdram(PinGroup):
    """Single-data-rate SDRAM. Signals that the board ties off are left out."""

    widths: ClassVar = {
        "clk": (1,), "ras_n": (1,), "cas_n": (1,), "we_n": (1,), "a": (11, 12, 13), "ba": (1, 2),
        "dq": (8, 16, 32), "cke": (1,), "cs_n": (1,), "dqm": (1, 2, 4),
    }  # fmt: skip

    clk: Sites
    ras_n: Sites
    cas_n: Sites
    we_n: Sites
    a: Sites
    ba: Sites
    dq: Sites
    cke: Sites | None = None
    cs_n: Sites | None = None
    dqm: Sites | None = None
    column_bits: int = Field(ge=8, le=10)
    """The width of a column address. A row address has as many bits as `a` has pins."""

    @property
    def bits(self) -> int:
        """The chip's capacity in bits."""
        address_bits = self.column_bits + len(self.sites("ba")) + len(self.sites("a"))
        return len(self.sites("dq")) << address_bits


class Flash(PinGroup):
    """The SPI flash from which the FPGA is configured. An ECP5 or a Xilinx part needs no `clk`."""

    widths: ClassVar = dict.fromkeys(("cs_n", "clk", "copi", "cipo", "wp_n", "hold_n"), (1,))

    cs_n: Sites
    copi: Sites
    cipo: Sites
    clk: Sites | None = None
    wp_n: Sites | None = None
    hold_n: Sites | None = None
    address: int | None = Field(default=None, ge=1, lt=1 << 24, multiple_of=1 << 16)
    """Of a stand-alone design's model. By default it lies past the part's longest bitstream."""


class CameraPins(PinGroup):
    """A parallel camera. `xclk` is a clock for the sensor: the design's, divided to 25 MHz."""

    widths: ClassVar = {"pclk": (1,), "href": (1,), "vsync": (1,), "data": (8,), "xclk": (1,)}

    pclk: Sites
    href: Sites
    vsync: Sites
    data: Sites
    xclk: Sites | None = None
