"""The host's end of the link: a transport for the driver, over a serial port."""

import time
from typing import Any

from bitmill.closing import Closing
from bitmill.errors import BitmillError
from bitmill_boards import frames
from bitmill_boards.board import Board
from bitmill_boards.frames import Kind
from bitmill_boards.ports import open_port
from bitmill_hw import registers
from bitmill_hw.registers import Register

_ATTEMPTS = 16
_PROBES = 3
_FIRST_WAIT_SECONDS = 0.5
_LEAST_WAIT_SECONDS = 0.04
_LATENCY_BYTES = 64
"""A round trip takes about as long as its own bytes and this many more."""
_TURNAROUND_SECONDS = 0.001
"""Of a USB bridge, at best."""

_LEAST_CHECKS = 8
_PATIENCE = 4
"""How many times its modelled cycles a job may go without progress before it counts as hung."""
_GRACE_CYCLES = 100_000
_POLLS_BETWEEN_CHECKS = 16


class Silent(BitmillError):
    """Nothing answers on a port."""


def seconds_to_move(board: Board, sent: int, received: int) -> float:
    """The link's modelled time for a stretch of a long run."""
    trips = (sent + received) / board.frame_bytes
    on_the_wire = (sent + received) * (1 + 2 / 256) + 2 * frames.OVERHEAD * trips
    return 10 * on_the_wire / board.baud + trips * _TURNAROUND_SECONDS


class SerialLink(Closing):
    """Sends one request at a time, and repeats it until its reply comes back whole.

    The board obeys a request once, however often it arrives. Raises `Silent` if nothing answers.
    """

    def __init__(self, port: str, board: Board, bus_bits: int) -> None:
        self.port = port
        self.retries = 0
        """Requests that had to be sent again."""
        self._board, self._word_bytes = board, bus_bits // 8
        self._tag, self._in_step, self._unread = 0, False, b""
        self._job_open = False
        self._pace: float | None = None
        """Seconds a byte, as measured: a simulated board is thousands of times slower."""
        self._serial = open_port(port, board.baud)
        try:
            self._resynchronize(_PROBES)
        except BaseException:
            self.close()
            raise

    def read(self, register: int) -> int:
        return int.from_bytes(self._ask(Kind.READ, register)[1][:4], "little")

    def write(self, register: int, value: int) -> None:
        self._ask(Kind.WRITE, register, value.to_bytes(self._word_bytes, "little"))

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        if self._job_open:
            # An interrupted job would take this one's input, and answer with its own output.
            self.write(Register.COMMAND, registers.command("reset"))
        self._job_open = True
        self.write(Register.COMMAND, command)
        output, sent, holding = bytearray(), 0, False
        idle_polls = idle_cycles = count = 0
        limit = _PATIENCE * cycles + _GRACE_CYCLES
        try:
            while len(output) <= reply_size:
                payload = b"" if holding else data[sent : sent + self._board.frame_bytes]
                sent += len(payload)
                reply, part = self._ask(Kind.STREAM, payload=payload)
                output += part
                if reply.done:
                    break
                holding = reply.holding
                idle_polls = 0 if payload or part else idle_polls + 1
                # A hang is judged by the board's own clock, which a simulation slows down too.
                if idle_polls == 0:
                    idle_cycles = 0
                elif idle_polls % _POLLS_BETWEEN_CHECKS == 0:
                    before, count = count, self.read(Register.CYCLES)
                    if idle_polls > _POLLS_BETWEEN_CHECKS:
                        least = _POLLS_BETWEEN_CHECKS * self._board.frame_bytes
                        # The board also counts while it waits for a host that has been paused.
                        idle_cycles += max(min(count - before, limit // _LEAST_CHECKS), least)
                    if idle_cycles > limit:
                        raise TimeoutError
        except BaseException:
            self._in_step = False
            raise
        self._in_step, self._job_open = not reply.holding, not reply.done
        return bytes(output)

    def close(self) -> None:
        self._serial.close()

    def _resynchronize(self, attempts: int = _ATTEMPTS) -> None:
        """The board may take the first request for a repeat of another host's, but not both."""
        self._trip(Kind.CLEAR, 0, b"", attempts)
        self._trip(Kind.CLEAR, 0, b"", _ATTEMPTS)

    def _ask(self, kind: Kind, register: int = 0, payload: bytes = b"") -> tuple[Any, bytes]:
        if not self._in_step:
            self._resynchronize()
        return self._trip(kind, register, payload, _ATTEMPTS)

    def _trip(self, kind: Kind, register: int, payload: bytes, attempts: int) -> tuple[Any, bytes]:
        self._in_step = False
        self._tag = (self._tag + 1) % (1 << frames.TAG_BITS)
        header = frames.REQUEST.const({"tag": self._tag, "kind": kind, "register": register >> 2})
        request = frames.encode(bytes([header.as_bits(), *payload]), frames.REQUEST_SEED)
        size = len(request) + _LATENCY_BYTES
        wait = _FIRST_WAIT_SECONDS if self._pace is None else 3 * self._pace * size
        wait += _LEAST_WAIT_SECONDS + 10 * size / self._board.baud
        for attempt in range(attempts):
            began = time.monotonic()
            try:
                self._serial.write(request)
                body = self._await_reply(wait * 1.4**attempt)
            except OSError as error:
                raise BitmillError(
                    f"lost the serial port '{self.port}' ({error}). Check the cable, and try again."
                ) from None
            if body:
                if attempt == 0:
                    pace = (time.monotonic() - began) / (size + len(body))
                    self._pace = max(pace, 0.9 * (self._pace or 0) + 0.1 * pace)
                self._in_step = True
                return frames.REPLY.from_bits(body[0] % (1 << frames.REPLY.size)), body[1:]
            self.retries += 1
        if self._pace is None:
            raise Silent(
                f"nothing answers on '{self.port}' at {self._board.baud:,} baud. Program the board "
                "with `bitmill deploy`. If it has two ports, the UART is usually the second."
            )
        raise Silent(
            f"the board on '{self.port}' stopped answering. Check the cable and the power. If "
            "this keeps happening, generate the design with a lower --baud."
        )

    def _await_reply(self, wait: float) -> bytes | None:
        """Late replies to earlier requests are passed over, and so are damaged ones."""
        deadline = time.monotonic() + wait
        room = 4 * (self._board.frame_bytes + frames.OVERHEAD)
        while time.monotonic() < deadline:
            arrived = self._serial.read(max(1, self._serial.in_waiting))
            # The board cannot listen while it talks. Endless chatter earns no more time.
            if arrived and (room := room - len(arrived)) > 0:
                deadline = max(deadline, time.monotonic() + wait)
            *whole, self._unread = (self._unread + arrived).split(bytes([frames.FLAG]))
            for frame in whole:
                body = frames.decode(frame, frames.REPLY_SEED)
                if body and body[0] % (1 << frames.TAG_BITS) == self._tag:
                    return body
        return None
