"""The link over gigabit Ethernet, through an RGMII PHY."""

import errno
import ipaddress
import select
import socket
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

import filelock
from amaranth import Cat, ClockDomain, Const, Module, ResetSignal

from bitmill.errors import BitmillError
from bitmill.support import files
from bitmill_boards import top
from bitmill_boards.families import ecp5
from bitmill_boards.links.base import PacketLink
from bitmill_boards.links.gateware.ethernet import DOMAIN, EthernetWire
from bitmill_boards.links.gateware.udp import Station
from bitmill_boards.links.packets import Sizes
from bitmill_boards.links.session import Silent
from bitmill_boards.pins import Port

UDP_PORT = 16973
CLOCK_MHZ = 125

_LEAST_CLOCK_MHZ = 50
"""The core's clock must take a word every four bytes, and have time left to judge each frame."""
_REQUEST_BYTES = 1460
"""With its header, its CRC, UDP and IP, this fills a frame of 1,500 bytes."""
_FRAME_OVERHEAD = 66
_RAM_SHARE = 0.08
_NO_BOARD = errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH


def parse_port(port: str) -> tuple[str, int]:
    """Return the IP address and the UDP port that ``udp://ADDRESS`` or ``udp://ADDRESS:PORT``
    names.
    """
    try:
        url = urlsplit(port)
        if url.scheme != "udp" or not url.hostname or url.path.strip("/"):
            raise ValueError("it is not udp://ADDRESS")
        return socket.gethostbyname(url.hostname), url.port or UDP_PORT
    except (ValueError, OSError) as error:
        raise BitmillError(f"'{port}' does not name an Ethernet board: {error}.") from None


class UdpPort:
    """The host's end of an Ethernet wire. One program of this user has it at a time."""

    bytes_per_second = CLOCK_MHZ * 1e6

    def __init__(self, port: str) -> None:
        self.port, address = port, parse_port(port)
        link_local = ipaddress.ip_address(address[0]).is_link_local
        example = ", such as `ip address add 169.254.0.1/16 dev INTERFACE`" * link_local
        self.advice = (
            "The link must be gigabit, and this computer needs an address on the board's "
            f"network{example}."
        )
        lock = filelock.FileLock(
            files.cache_folder("locks") / "udp-{}-{}.lock".format(*address), thread_local=False
        )
        with ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                raise BitmillError(
                    f"another program is using '{port}'. Close it, and try again."
                ) from None
            self._socket = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            try:
                self._socket.connect(address)
            except OSError as error:
                raise self._failure(error) from None
            self._poll = select.poll()
            self._poll.register(self._socket, select.POLLIN)
            self._resources = stack.pop_all()

    def send(self, packets: list[bytes]) -> None:
        try:
            for packet in packets or [b""]:
                self._socket.send(packet)
        except OSError as error:
            if error.errno != errno.ENOBUFS:  # a full queue is one more way to lose a packet
                raise self._failure(error) from None

    def receive(self, seconds: float) -> list[bytes]:
        packets = []
        try:
            if self._poll.poll(1000 * seconds):
                with suppress(BlockingIOError):
                    for _ in range(64):
                        packets.append(self._socket.recv(2048, socket.MSG_DONTWAIT))
        except OSError as error:
            raise self._failure(error) from None
        return packets

    def close(self) -> None:
        self._resources.close()

    def _failure(self, error: OSError) -> BitmillError:
        kind = Silent if error.errno in _NO_BOARD else BitmillError
        return kind(f"nothing answers on '{self.port}' ({error.strerror}). {self.advice}")


class Ethernet(PacketLink):
    luts = 1900
    round_trip_seconds = 0.0002
    start_seconds = 15

    def __str__(self) -> str:
        return "gigabit Ethernet"

    def check(self) -> None:
        if self.board.clock_mhz < _LEAST_CLOCK_MHZ:
            raise BitmillError(f"gigabit Ethernet needs a --clock of at least {_LEAST_CLOCK_MHZ}.")
        super().check()

    def sizes(self) -> Sizes:
        spare = max(4096, int(_RAM_SHARE * 2048 * self.board.block_rams))
        inbox = min(1 << spare.bit_length() - 1, 1 << 15)
        outbox = max(2048, inbox // 4)
        return Sizes(beat=4, request=_REQUEST_BYTES, reply=1024, inbox=inbox, outbox=outbox)

    def ports(self) -> dict[str, Port]:
        phy = self.board.rgmii
        assert phy is not None
        ports = phy.ports("rgmii")
        ports["rgmii_rx_clk"] = ports["rgmii_rx_clk"]._replace(clock_mhz=CLOCK_MHZ)
        return ports

    def build_wire(self, m: Module, pads: top.Pads) -> Any:
        phy = self.board.rgmii
        assert phy is not None
        # The PHY's receive clock serves both directions, so no second PLL output is needed.
        domain = ClockDomain(DOMAIN, reset_less=True)
        m.domains += domain
        m.d.comb += domain.clk.eq(top.sense(m, pads["rgmii_rx_clk"]))
        m.submodules.ethernet = ethernet = EthernetWire(Station(self.board.ip, UDP_PORT))
        rx, tx = ethernet.rx, ethernet.tx
        low, high = ecp5.ddr_input(m, pads["rgmii_rx_data"], domain.clk, phy.rx_delay_ns)
        valid, valid_xor_error = ecp5.ddr_input(
            m, pads["rgmii_rx_ctl"], domain.clk, phy.rx_delay_ns
        )
        m.d.comb += rx.eq(Cat(low, high, valid, valid ^ valid_xor_error))
        ecp5.ddr_output(m, pads["rgmii_tx_data"], domain.clk, tx.data[:4], tx.data[4:], 0)
        ecp5.ddr_output(m, pads["rgmii_tx_ctl"], domain.clk, tx.valid, tx.valid, 0)
        ecp5.ddr_output(m, pads["rgmii_tx_clk"], domain.clk, Const(1), Const(0), phy.tx_delay_ns)
        if phy.reset_n:
            top.drive(m, pads["rgmii_reset_n"], ~ResetSignal())
        return ethernet.wire

    def open_wire(self, port: str | None) -> UdpPort:
        if port is None or not port.startswith("udp://"):
            raise BitmillError(
                f"this design's link is Ethernet: give --port udp://{self.board.ip}."
            )
        return UdpPort(port)

    def is_virtual(self, port: str) -> bool:
        return ipaddress.ip_address(parse_port(port)[0]).is_loopback

    def seconds_on_the_wire(self, packet_bytes: float) -> float:
        return (packet_bytes + _FRAME_OVERHEAD) / UdpPort.bytes_per_second
