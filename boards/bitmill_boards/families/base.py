"""What every FPGA family offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from amaranth import Instance, Value

from bitmill_boards.board import Board
from bitmill_boards.pins import Pin, Port


@dataclass(frozen=True)
class Flow:
    """The tools' commands. They run in a folder, on relative paths."""

    synthesize: str
    """For Yosys."""
    place: Sequence[str] = ()
    """Empty where there is no open place-and-route."""
    pack: Sequence[str] = ()
    survey: Sequence[str] = ()
    """For a quick placement that shows where the blocks are."""
    blocks: Mapping[str, int] = field(default_factory=dict)
    """By cell type, how many the part has of each block that `floorplan` places."""


@dataclass(frozen=True)
class PllSetting:
    """An instance of a PLL, between the nets ``oscillator``, ``clock`` and ``locked``."""

    mhz: float
    cell: str
    parameters: Mapping[str, object]
    ports: Mapping[str, str]
    before: str = ""
    """Verilog that precedes the instance."""


class Family(ABC):
    """A family's PLL, constraints and tools."""

    constraints_file: ClassVar[str]
    bitstream_file: ClassVar[str]
    defaults: ClassVar[dict[str, Any]]
    """The fields that its built-in boards share."""
    resources: ClassVar[dict[str, str]] = {}
    """What nextpnr calls each resource."""
    loads_through_flash: ClassVar[bool] = False
    """Whether openFPGALoader can configure it only by overwriting its flash."""

    def longest_bitstream(self, board: Board) -> int:
        """Return the length of the longest bitstream in bytes, or a little more."""
        return 1 << 20

    def configuration_clock(self, level: Value) -> Instance:
        """Return the cell that drives the flash's clock, where that is on no ordinary pin."""
        raise NotImplementedError

    @abstractmethod
    def pll_settings(self, board: Board) -> Iterator[PllSetting]:
        """Yield every setting within the PLL's ranges.

        Of two for one frequency, the better is first.
        """

    @abstractmethod
    def flow(self, board: Board) -> Flow: ...

    @abstractmethod
    def place_pin(self, port: str, pin: Pin) -> list[str]:
        """Return the constraints for one bit of a port."""

    def constrain_timing(self, ports: Mapping[str, Port]) -> list[str]:
        return []

    def oscillator_pins(self, oscillator: Pin) -> tuple[Pin, ...]:
        """Return the pins that the top level must name. Most tools infer a pair's other half."""
        return (oscillator,)

    def files(self, board: Board, ports: Mapping[str, Port], verilog: list[str]) -> dict[str, str]:
        """Return what the tools need beside these Verilog files, by name."""
        lines = [
            line
            for name, port in ports.items()
            for bit, pin in enumerate(port.pins)
            for line in self.place_pin(f"{name}[{bit}]" if port.pins[1:] else name, pin)
        ]
        return {self.constraints_file: "\n".join(lines + self.constrain_timing(ports)) + "\n"}


def settings_of(pin: Pin) -> str:
    return " ".join(f"{name}={value}" for name, value in pin.attributes.items())
