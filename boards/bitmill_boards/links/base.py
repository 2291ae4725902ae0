"""What every link offers, and what the links that carry packets share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from amaranth import Module, ResetInserter, Value
from amaranth.lib import wiring

from bitmill.model import Model
from bitmill_boards import pll, top
from bitmill_boards.links import packets
from bitmill_boards.links.gateware.bridge import Bridge
from bitmill_boards.links.gateware.framing import Framing
from bitmill_boards.links.packets import Sizes
from bitmill_boards.links.session import Wire
from bitmill_boards.links.transport import PacketTransport
from bitmill_boards.pins import Port
from bitmill_hw.design import Design
from bitmill_hw.driver import Transport
from bitmill_hw.fabric import FABRICS, Area


class Connection(Transport, Protocol):
    """The host's end of a link."""

    @property
    def retries(self) -> int: ...

    @property
    def simulated_cycles(self) -> int | None: ...

    def read(self, register: int) -> int: ...

    def close(self) -> None: ...


class Link(top.Shell):
    """A way for a host to reach a board: its files, its cost and its speed, and the host's end."""

    loads_the_bitstream: ClassVar[bool] = False
    """Whether connecting programs the FPGA."""
    start_seconds: ClassVar[float] = 0
    """How long after programming the board may stay silent."""

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def check(self) -> None:
        """Refuse a board whose clock cannot be made, or cannot serve this link."""

    @abstractmethod
    def connect(self, port: str | None, folder: Path, design: Design) -> Connection: ...

    def host_files(self, design: Design, models: Sequence[Model]) -> dict[str, str]:
        """Return, by name, the files with which a host that lacks bitmill runs these models."""
        return {}

    def is_virtual(self, port: str) -> bool:
        """Return whether a port leads to this computer, so that programming a board
        cannot help it.
        """
        return False


class PacketLink(Link):
    """A wire, the framing and the bridge, in a top level of bitmill's own."""

    luts: ClassVar[int]
    """On iCE40, or what they would be there."""
    round_trip_seconds: ClassVar[float]
    """What a host, its drivers and its cables add to each request and its reply."""

    @abstractmethod
    def sizes(self) -> Sizes: ...

    @abstractmethod
    def ports(self) -> dict[str, Port]: ...

    @abstractmethod
    def build_wire(self, m: Module, pads: top.Pads) -> Any:
        """Add the wire's gateware to the top level. Returns its `wire_signature` interface."""

    @abstractmethod
    def open_wire(self, port: str | None) -> Wire: ...

    @abstractmethod
    def seconds_on_the_wire(self, packet_bytes: float) -> float: ...

    def check(self) -> None:
        pll.pll_verilog(self.board)

    def sources(self) -> tuple[str, ...]:
        return top.source_names(self.board)

    def files(self, design: Design) -> dict[str, str]:
        core = top.instantiated_core(design)
        return top.Top(design, self.board, self.ports(), self._build, core).files(self.sources())

    def area(self) -> Area:
        fabric, sizes = FABRICS[self.board.family], self.sizes()
        blocks = sum(-(-8 * size // fabric.block_bits) for size in (sizes.inbox, sizes.outbox))
        luts = round(fabric.logic_share * self.luts)
        return Area(luts, 0, blocks, blocks * fabric.block_bits / 8192)

    def seconds_to_move(self, sent: float, received: float) -> float:
        sizes, crc = self.sizes(), packets.CRC_BYTES
        request = self.seconds_on_the_wire(sizes.request + sizes.request_header.packer.size + crc)
        reply = self.seconds_on_the_wire(sizes.reply + sizes.reply_header.packer.size + crc)
        requests, replies = sent / sizes.request, received / sizes.reply
        # A request's room comes back only with a later reply, so most of one packet's lies idle.
        requests_in_flight = (sizes.inbox - crc) / sizes.request - 0.75
        replies_in_flight = sizes.outbox // sizes.reply
        return max(
            requests * max(request, (self.round_trip_seconds + request) / requests_in_flight),
            replies * max(reply, (self.round_trip_seconds + reply) / replies_in_flight),
            3 * max(sent, received) / sizes.beat / (1e6 * self.board.clock_mhz),
        )

    def connect(self, port: str | None, folder: Path, design: Design) -> Connection:
        return PacketTransport(self.open_wire(port), self.sizes(), design.bus_bits)

    def _build(
        self, m: Module, pads: top.Pads, core: Any, readable: Mapping[int, Value], enable: Value
    ) -> None:
        wire, sizes = self.build_wire(m, pads), self.sizes()
        m.submodules.framing = framing = Framing(sizes, len(wire.sender))
        bridge = Bridge(8 * sizes.beat, core.signature, readable)
        m.submodules.bridge = ResetInserter(framing.opened)(bridge)
        wiring.connect(m, wire, framing.wire)
        wiring.connect(m, framing.commands, bridge.commands)
        wiring.connect(m, bridge.answers, framing.answers)
        for bus in "s_axi", "s_axis", "m_axis":
            wiring.connect(m, getattr(bridge, bus), getattr(core, bus))
        m.d.comb += [bridge.interrupt.eq(core.interrupt), bridge.enable.eq(enable)]
        m.d.comb += framing.idle.eq(bridge.idle)
