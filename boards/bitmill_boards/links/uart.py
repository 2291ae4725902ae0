"""The link over a UART."""

import select
from fractions import Fraction
from pathlib import Path
from typing import Any

from amaranth import Module

from bitmill.errors import BitmillError
from bitmill_boards import top
from bitmill_boards.board import Board
from bitmill_boards.links import slip
from bitmill_boards.links.base import PacketLink
from bitmill_boards.links.gateware.uart import SerialWire
from bitmill_boards.links.packets import Sizes
from bitmill_boards.links.ports import open_port, serial_ports
from bitmill_boards.pins import Port

_BITS_A_BYTE = 10
_ESCAPED_SHARE = 2 / 256
_LONGEST_REPLY = 256
_LONGEST_LINE = 4096
_TIMER_STEPS = 16
"""A bit's length is kept to this fraction of a cycle."""


def bit_cycles(board: Board) -> Fraction:
    """Return the length of a bit on the board's UART."""
    return Fraction(board.clock_mhz * 1e6 / board.baud).limit_denominator(_TIMER_STEPS)


class SerialPort:
    """The host's end of a serial wire."""

    def __init__(self, port: str, baud: int) -> None:
        self.port, self.bytes_per_second = port, baud / _BITS_A_BYTE
        self.advice = (
            "If it has two ports, the UART is usually the second. If the port is right, generate "
            f"the design with a --baud below {baud:,}."
        )
        self._serial, self._unread = open_port(port, baud), b""

    def send(self, packets: list[bytes]) -> None:
        try:
            # The first delimiter ends any half packet that noise or a killed host has left.
            self._serial.write(b"".join([slip.DELIMITER, *map(slip.encode, packets)]))
        except OSError as error:
            raise self._lost(error) from None

    def receive(self, seconds: float) -> list[bytes]:
        try:
            if not select.select([self._serial], [], [], seconds)[0]:
                return []
            arrived = self._serial.read(max(1, self._serial.in_waiting))
        except OSError as error:
            raise self._lost(error) from None
        *whole, rest = (self._unread + arrived).split(slip.DELIMITER)
        self._unread = rest[:_LONGEST_LINE]
        return [slip.decode(packet) for packet in whole]

    def close(self) -> None:
        self._serial.close()

    def _lost(self, error: OSError) -> BitmillError:
        return BitmillError(
            f"lost the serial port '{self.port}' ({error}). Check the cable, and try again."
        )


class Uart(PacketLink):
    luts = 790
    round_trip_seconds = 0.001
    start_seconds = 5

    def __str__(self) -> str:
        return f"{self.board.baud / 1e6:.3g} Mbaud"

    def sizes(self) -> Sizes:
        payload = self.board.frame_bytes
        outbox = payload if payload <= _LONGEST_REPLY else 2 * payload
        reply = min(payload, _LONGEST_REPLY)
        return Sizes(beat=1, request=payload, reply=reply, inbox=4 * payload, outbox=outbox)

    def ports(self) -> dict[str, Port]:
        pins = self.board.pins
        assert pins and pins.rx and pins.tx
        return {"rx": Port((pins.rx,)), "tx": Port((pins.tx,))}

    def build_wire(self, m: Module, pads: top.Pads) -> Any:
        m.submodules.uart = uart = SerialWire(bit_cycles(self.board))
        m.d.comb += uart.rx.eq(top.sense(m, pads["rx"]))
        top.drive(m, pads["tx"], uart.tx)
        return uart.wire

    def open_wire(self, port: str | None) -> SerialPort:
        if port is None or "://" in port:
            found = ", ".join(serial_ports()) or "no USB serial port"
            raise BitmillError(
                f"this design's link is a UART: give the board's serial port with --port. This "
                f"computer has {found}."
            )
        return SerialPort(port, self.board.baud)

    def is_virtual(self, port: str) -> bool:
        return str(Path(port).resolve()).startswith(("/dev/pts/", "/dev/ttys"))

    def seconds_on_the_wire(self, packet_bytes: float) -> float:
        return _BITS_A_BYTE * (packet_bytes * (1 + _ESCAPED_SHARE) + 2) / self.board.baud
