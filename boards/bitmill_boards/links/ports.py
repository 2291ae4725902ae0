"""This computer's serial ports: finding them, opening one, and saying why that failed."""

import errno
from contextlib import suppress
from typing import Any

import serial
from serial.tools import list_ports

from bitmill.errors import BitmillError

_READ_SECONDS = 0.01


class PortError(BitmillError):
    """A serial port cannot be opened."""


def open_port(port: str, baud: int) -> serial.Serial:
    try:
        opened = serial.Serial(port, baud, timeout=_READ_SECONDS, write_timeout=10, exclusive=True)
    except (serial.SerialException, ValueError) as error:
        raise PortError(_why_not(port, baud, error)) from None
    # Linux otherwise lets an FTDI bridge sit on each reply for 16 ms. Other ports lack the setting.
    with suppress(ValueError, AttributeError, NotImplementedError):
        opened.set_low_latency_mode(True)
    return opened


def usb_ports() -> list[Any]:
    """pyserial's record of each USB serial port of this computer."""
    return [port for port in sorted(list_ports.comports()) if port.vid]


def serial_ports() -> list[str]:
    """Return the USB serial ports of this computer, each with its description."""
    return [f"{port.device} ({port.description})" for port in usb_ports()]


def _why_not(port: str, baud: int, error: Exception) -> str:
    code = getattr(error, "errno", None)
    if code == errno.EACCES:
        return (
            f"you may not open '{port}'. On Linux, join its group with "
            "`sudo usermod -aG dialout $USER`, and log in again."
        )
    if code in (errno.EBUSY, errno.EAGAIN):
        return f"another program is using '{port}'. Close it, and try again."
    problem = f"'{port}' is not a serial port that can run at {baud:,} baud ({error})"
    if code == errno.ENOENT:
        problem = f"there is no serial port '{port}'"
    if found := serial_ports():
        return f"{problem}. This computer has: {', '.join(found)}."
    return f"{problem}. Plug the board in, or start one with `bitmill virtual-board DESIGN`."
