"""A PYNQ board's driver, run through ssh on its standard input and output."""

import re
import shlex
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from bitmill.errors import BitmillError
from bitmill.support.closing import Closing
from bitmill_boards import sources
from bitmill_boards.links import pynq_driver as driver

_PORT = re.compile(r"ssh://(?P<login>(?:\w[\w.-]*@)?\w[\w.-]*)(?::(?P<port>\d{1,5}))?/?")
_LOADER = (
    "import sys; s = sys.stdin.buffer; exec(compile(s.read(int(s.readline())), 'driver', 'exec'))"
)
# Only a login shell would set PYNQ's environment up by itself.
_START = (
    "for f in /etc/profile.d/pynq_venv.sh /etc/profile.d/xrt_setup.sh; "
    f'do [ -r "$f" ] && . "$f"; done; exec python3 -c {shlex.quote(_LOADER)}'
)
_AS_ROOT = f'$([ "$(id -u)" = 0 ] || echo sudo -n) bash -c {shlex.quote(_START)}'
_LAST_LINES = 5
_CLOSING_SECONDS = 5


class SshTransport(Closing):
    """Sends the folder's driver and overlay to the board, and leaves nothing there.

    After an interruption, the next call starts the driver again.
    """

    retries, simulated_cycles = 0, None

    def __init__(self, port: str, folder: Path, bitstream: Path) -> None:
        if not (found := _PORT.fullmatch(port)):
            raise BitmillError(f"'{port}' does not name a PYNQ board. Give --port ssh://USER@HOST.")
        options = ["-p", found["port"]] if found["port"] else []
        self._command = [
            "ssh",
            "-T",
            "-o",
            "ServerAliveInterval=5",
            *options,
            found["login"],
            _AS_ROOT,
        ]
        self._port, self._folder, self._bitstream = port, folder, bitstream
        self._resources, self._in_step = ExitStack(), False
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def read(self, register: int) -> int:
        return int.from_bytes(self._ask(driver.READ, register), "little")

    def write(self, register: int, value: int) -> None:
        self._ask(driver.WRITE, register, value)

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        return self._ask(driver.EXCHANGE, command, reply_size, int(cycles), data)

    def close(self) -> None:
        self._resources.close()

    def _start(self) -> None:
        self.close()
        source, handoff = (
            (self._folder / name).read_bytes()
            for name in (sources.DRIVER_FILE, sources.HANDOFF_FILE)
        )
        bits = self._bitstream.read_bytes()
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
            )
        except FileNotFoundError:
            raise BitmillError(f"'{self._port}' needs ssh, which is not on PATH.") from None
        self._resources.callback(self._stop)
        assert self._process.stdin and self._process.stdout
        self._requests: IO[bytes] = self._process.stdin
        self._replies: IO[bytes] = self._process.stdout
        self._send(b"%d\n%s" % (len(source), source))
        if driver.GREETING not in self._replies:  # a shell's start-up files may print first
            raise self._ended()
        self._in_step = True
        self._ask(driver.OPEN, len(bits), data=bits + handoff)

    def _stop(self) -> None:
        """At the end of its input, the driver stops the core and frees its memory."""
        with suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()
        try:
            self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _ask(
        self, operation: int, first: int, second: int = 0, third: int = 0, data: bytes = b""
    ) -> bytes:
        if not self._in_step:
            self._start()
        self._in_step = False
        self._send(driver.REQUEST.pack(operation, first, second, third, len(data)) + data)
        outcome, length = driver.REPLY.unpack(self._receive(driver.REPLY.size))
        answer = self._receive(length)
        self._in_step = True
        if outcome == driver.TIMED_OUT:
            raise TimeoutError
        if outcome == driver.FAILED:
            raise BitmillError(f"on '{self._port}': {answer.decode(errors='replace')}")
        return answer

    def _send(self, content: bytes) -> None:
        try:
            self._requests.write(content)
            self._requests.flush()
        except BrokenPipeError:
            raise self._ended() from None

    def _receive(self, size: int) -> bytes:
        if len(content := self._replies.read(size)) < size:
            raise self._ended()
        return content

    def _ended(self) -> BitmillError:
        self._stop()
        self._log.seek(0)
        said = "\n".join(self._log.read().decode(errors="replace").splitlines()[-_LAST_LINES:])
        return BitmillError(
            f"the driver on '{self._port}' is not running:\n{said}\nIt needs root: log in as root, "
            "or as a user whom sudo asks for no password."
        )
