"""A transport for a Zynq board that runs PYNQ, with the overlay that ``vivado.tcl`` builds."""

import time
from typing import Any

import numpy as np

from bitmill.closing import Closing
from bitmill.errors import BitmillError
from bitmill_boards import vivado
from bitmill_boards.folder import BoardDesign
from bitmill_hw import registers
from bitmill_hw.registers import Register

_LONGEST_TRANSFER = 1 << 25
_PATIENCE = 20
"""How many times its modelled cycles a job may take. The processor shares the memory."""
_GRACE_SECONDS = 1.0
_CLOCK_TOLERANCE = 1e-3
# The AXI DMA's registers.
_RECEIVE_LENGTH, _DMA_CONTROL, _DMA_RESET = 0x58, 0x00, 0b100


class PynqLink(Closing):
    """Loads the overlay, and moves the streams through its DMA engine."""

    retries = 0

    def __init__(self, target: BoardDesign) -> None:
        try:
            import pynq
        except ImportError:
            raise BitmillError(
                f"board '{target.board.name}' is driven by its own processor. Copy the design "
                "folder there, and run this as root in PYNQ's Python."
            ) from None
        if not target.bitstream.is_file():
            raise BitmillError(
                f"'{target.bitstream}' is missing. In '{target.folder}', run: "
                f"vivado -mode batch -source {vivado.SCRIPT_FILE}"
            )
        overlay = pynq.Overlay(str(target.bitstream.resolve()))
        # PYNQ applies only the overlay's dividers, to whatever its own PLL runs at.
        pynq.Clocks.fclk0_mhz = target.board.clock_mhz
        if abs(pynq.Clocks.fclk0_mhz / target.board.clock_mhz - 1) > _CLOCK_TOLERANCE:
            raise BitmillError(
                f"the fabric's clock is {pynq.Clocks.fclk0_mhz:g} MHz, and the design needs "
                f"{target.board.clock_mhz:g}. Generate it with a --clock that this board can make."
            )
        self._allocate, self._core, self._dma = pynq.allocate, overlay.core, overlay.dma
        self._hertz, design = target.board.clock_mhz * 1e6, target.design
        self._memory: Any = None
        if design.has_axi_master:
            self._memory = pynq.allocate(design.program_limit * design.bus_bits // 8, np.uint8)
            self._memory.flush()
            self.write(Register.MEMORY_BASE, self._memory.physical_address)

    def read(self, register: Register) -> int:
        return int(self._core.read(int(register)))

    def write(self, register: Register, value: int) -> None:
        self._core.write(int(register), int(value))

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        if reply_size >= 2 * _LONGEST_TRANSFER:
            raise BitmillError(
                f"the DMA engine cannot take {reply_size:,} bytes of output at once."
            )
        sender, receiver = self._dma.sendchannel, self._dma.recvchannel
        deadline = time.monotonic() + _GRACE_SECONDS + _PATIENCE * cycles / self._hertz
        with (
            self._allocate(max(1, len(data)), np.uint8) as source,
            self._allocate(max(1, reply_size), np.uint8) as sink,
        ):
            source[: len(data)] = np.frombuffer(data, np.uint8)
            sent = 0
            self._end_job()
            try:
                if reply_size:
                    receiver.transfer(sink)
                self.write(Register.COMMAND, command)
                while not (status := self._status()).done:
                    if sent < len(data) and (sent == 0 or sender.idle):
                        size = min(_LONGEST_TRANSFER, len(data) - sent)
                        sender.transfer(source, sent, size)
                        sent += size
                    self._check(deadline)
                if status.bus_error:
                    return b""
                # The core is done when it has sent its last word, a little before that is stored.
                while reply_size and not receiver.idle:
                    self._check(deadline)
                sink.invalidate()
                return sink[: self._dma.read(_RECEIVE_LENGTH)].tobytes() if reply_size else b""
            finally:
                # An unfinished transfer must not outlive its buffers.
                self._dma.write(_DMA_CONTROL, _DMA_RESET)
                while self._dma.read(_DMA_CONTROL) & _DMA_RESET:
                    self._check(deadline + _GRACE_SECONDS)
                sender.start()
                receiver.start()

    def close(self) -> None:
        self._end_job()
        self.write(Register.MODEL, 0)
        if self._memory is not None:
            self._memory.freebuffer()
            self._memory = None

    def _end_job(self) -> None:
        """One that was interrupted must take no more input, and write to no more memory."""
        deadline = time.monotonic() + _GRACE_SECONDS
        if self._status().busy:
            self.write(Register.COMMAND, registers.command("reset"))
        while self._status().busy:
            self._check(deadline)

    def _status(self) -> Any:
        return registers.STATUS.from_bits(self.read(Register.STATUS))

    @staticmethod
    def _check(deadline: float) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError
