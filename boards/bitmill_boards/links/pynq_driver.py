"""Drives a bitmill overlay on a PYNQ board, as root. It needs only Python 3.10, NumPy and pynq.

    from bitmill_pynq import Network

    net = Network()
    scores = net(images)

Run as a program, it serves `bitmill --port ssh://USER@HOST` on its standard input and output.
"""

import fcntl
import os
import struct
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np

SETTINGS: dict[str, Any] = {}
"""The design's clock, memory, identity and registers. `bitmill generate` fills them in."""

GREETING = b"bitmill is ready\n"
REQUEST = struct.Struct("<BQQQI")
"""An operation, three arguments, and the length of the bytes that follow."""
REPLY = struct.Struct("<BI")
"""An outcome, and the length of the bytes that follow."""
OPEN, READ, WRITE, EXCHANGE = range(4)
DONE, TIMED_OUT, FAILED = range(3)

_LONGEST_TRANSFER = 1 << 25
_PATIENCE = 20
"""How many times its modelled cycles a job may take. The processor shares the memory."""
_GRACE_SECONDS = 1.0
_CLOCK_TOLERANCE = 1e-3
# The AXI DMA's registers.
_RECEIVE_LENGTH, _DMA_CONTROL, _DMA_RESET = 0x58, 0x00, 0b100


class DriverError(RuntimeError):
    """Something that the user can put right."""


class Accelerator:
    """Loads the overlay, and reaches the core's registers and streams. Only one can be open."""

    _latest: ClassVar["Accelerator | None"] = None

    def __init__(self, bitstream: str | Path, settings: dict[str, Any] = SETTINGS) -> None:
        import pynq

        if Accelerator._latest:  # a notebook's cell may be run again
            Accelerator._latest.close()
        self._settings, self._allocate = settings, pynq.allocate
        self.registers, self.commands = settings["registers"], settings["commands"]
        self._memory: Any = None
        self._core: Any = None
        self._lock = os.open(pynq.__file__, os.O_RDONLY)
        Accelerator._latest = self
        try:
            self._start(pynq, Path(bitstream))
        except BaseException:
            self._core = None
            self.close()
            raise

    def _start(self, pynq: Any, bitstream: Path) -> None:
        settings = self._settings
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DriverError("another program is using the accelerator. Close it.") from None
        for path in bitstream, bitstream.with_suffix(".hwh"):
            if not path.is_file():
                raise DriverError(f"'{path}' is missing. Copy it from the design's folder.")
        overlay = pynq.Overlay(str(bitstream.resolve()))
        self._core, self._dma = overlay.core, overlay.dma
        # PYNQ applies only the overlay's dividers, to whatever its own PLL runs at.
        pynq.Clocks.fclk0_mhz = settings["clock_mhz"]
        if abs(pynq.Clocks.fclk0_mhz / settings["clock_mhz"] - 1) > _CLOCK_TOLERANCE:
            raise DriverError(
                f"the fabric's clock is {pynq.Clocks.fclk0_mhz:g} MHz, and the design needs "
                f"{settings['clock_mhz']:g}. Generate it with a --clock that this board can make."
            )
        if self.read(self.registers["DESIGN"]) != settings["design"]:
            raise DriverError(f"'{bitstream.name}' is of another design. Run Vivado again.")
        if settings["memory_bytes"]:
            self._memory = pynq.allocate(settings["memory_bytes"], np.uint8)
            self._memory.flush()
            self.write(self.registers["MEMORY_BASE"], self._memory.physical_address)

    def read(self, register: int) -> int:
        return int(self._open_core().read(int(register)))

    def write(self, register: int, value: int) -> None:
        self._open_core().write(int(register), int(value))

    def status(self, name: str) -> bool:
        return bool(self.read(self.registers["STATUS"]) & self._settings["status"][name])

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        """Start a job, send it `data`, and return its output. Raises `TimeoutError` if it hangs."""
        if reply_size >= 2 * _LONGEST_TRANSFER:
            raise DriverError(f"the DMA engine cannot take {reply_size:,} bytes of output at once.")
        self._end_job()
        sender, receiver = self._dma.sendchannel, self._dma.recvchannel
        seconds = _GRACE_SECONDS + _PATIENCE * cycles / (1e6 * self._settings["clock_mhz"])
        with (
            self._allocate(max(1, len(data)), np.uint8) as source,
            self._allocate(max(1, reply_size), np.uint8) as sink,
        ):
            source[: len(data)] = np.frombuffer(data, np.uint8)
            sink.flush()  # or a dirty cache line could later land on the output
            sent, deadline = 0, time.monotonic() + seconds
            try:
                if reply_size:
                    receiver.transfer(sink)
                self.write(self.registers["COMMAND"], command)
                while not self.status("done"):
                    if sent < len(data) and (sent == 0 or sender.idle):
                        size = min(_LONGEST_TRANSFER, len(data) - sent)
                        sender.transfer(source, sent, size)
                        sent += size
                    _check(deadline)
                if self.status("bus_error") or not reply_size:
                    return b""
                # The core is done when it has sent its last word, a little before that is stored.
                while not receiver.idle:
                    _check(deadline)
                sink.invalidate()
                return bytes(sink[: self._dma.read(_RECEIVE_LENGTH)].tobytes())
            finally:
                # An unfinished transfer must not outlive its buffers.
                deadline = time.monotonic() + _GRACE_SECONDS
                self._dma.write(_DMA_CONTROL, _DMA_RESET)
                while self._dma.read(_DMA_CONTROL) & _DMA_RESET:
                    _check(deadline)
                sender.start()
                receiver.start()

    def close(self) -> None:
        """Stop the core, and give its memory back."""
        if Accelerator._latest is not self:
            return
        if self._core is not None:
            self._end_job()
            self.write(self.registers["MODEL"], 0)
        if self._memory is not None:
            self._memory.freebuffer()
        os.close(self._lock)
        self._core = self._memory = Accelerator._latest = None

    def _open_core(self) -> Any:
        if self._core is None:
            raise DriverError("the accelerator was closed, or opened again elsewhere.")
        return self._core

    def _end_job(self) -> None:
        """End the job.

        One that was interrupted must take no more input, and write to no more memory.
        """
        deadline = time.monotonic() + _GRACE_SECONDS
        if self.status("busy"):
            self.write(self.registers["COMMAND"], self.commands["reset"])
        while self.status("busy"):
            _check(deadline)


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError


def serve(requests: BinaryIO, replies: BinaryIO, folder: Path) -> None:
    """Answer a host until it goes away. Its first request brings the overlay."""
    accelerator: Any = None
    replies.write(b"\n" + GREETING)
    replies.flush()
    try:
        while len(header := requests.read(REQUEST.size)) == REQUEST.size:
            operation, first, second, third, length = REQUEST.unpack(header)
            if len(data := requests.read(length)) < length:
                return
            outcome, answer = DONE, b""
            try:
                if operation == OPEN:
                    (folder / "bitmill.bit").write_bytes(data[:first])
                    (folder / "bitmill.hwh").write_bytes(data[first:])
                    accelerator = Accelerator(folder / "bitmill.bit")
                elif operation == READ:
                    answer = accelerator.read(first).to_bytes(4, "little")
                elif operation == WRITE:
                    accelerator.write(first, second)
                else:
                    answer = accelerator.exchange(first, data, second, third)
            except TimeoutError:
                outcome = TIMED_OUT
            except Exception as error:
                kind = "" if isinstance(error, DriverError) else f"{type(error).__name__}: "
                outcome, answer = FAILED, f"{kind}{error}".encode()
            replies.write(REPLY.pack(outcome, len(answer)) + answer)
            replies.flush()
    finally:
        if accelerator:
            accelerator.close()


if __name__ == "__main__":
    # What a library prints must not pass for a reply.
    with os.fdopen(os.dup(1), "wb") as output, tempfile.TemporaryDirectory() as scratch:
        os.dup2(2, 1)
        serve(sys.stdin.buffer, output, Path(scratch))
