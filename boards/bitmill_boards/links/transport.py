"""The host's end of the bridge: the driver's registers and jobs, as commands in a session."""

from bitmill.support.closing import Closing
from bitmill_boards.links.packets import COMMAND, Operation, Sizes
from bitmill_boards.links.session import Session, Wire
from bitmill_hw.driver import cycle_limit
from bitmill_hw.registers import Register

_LINK_CYCLES = 100_000
"""What the link may add to the time that a job goes without progress."""
_READ_AFTER_A_JOB = Register.STATUS, Register.CYCLES, Register.DESIGN, Register.MODEL
"""The driver asks for these between jobs, and each would take two round trips by itself.

A restart or another host could change them, but would end the session too.
"""
_REGISTER_SHIFT, _MORE_SHIFT = COMMAND["register"].offset, COMMAND["more"].offset
_Commands = list[bytes | memoryview]


class PacketTransport(Closing):
    """A `Transport` over any wire. Raises `Silent` if nothing answers.

    Writes wait to travel with the next read or job. After an interruption, the next call opens a
    new session, which drops whatever the board had not carried out.
    """

    def __init__(self, wire: Wire, sizes: Sizes, bus_bits: int) -> None:
        self._wire, self._sizes, self._word = wire, sizes, bus_bits // 8
        self._writes: _Commands = []
        self._fetched: dict[int, int] = {}
        self._in_step, self._earlier_retries, self._earlier_cycles = True, 0, 0
        try:
            self._session = Session(wire, sizes)
        except BaseException:
            wire.close()
            raise

    @property
    def retries(self) -> int:
        """Requests that had to be sent again."""
        return self._earlier_retries + self._session.retries

    @property
    def simulated_cycles(self) -> int | None:
        """The time that has passed on a virtual board. A real one gives None."""
        return self._earlier_cycles + self._session.cycles if self._session.simulated else None

    def read(self, register: int) -> int:
        if register in self._fetched:
            return self._fetched.pop(register)
        return int.from_bytes(self._flush([self._command(Operation.READ, register)]), "little")

    def write(self, register: int, value: int) -> None:
        self._fetched.clear()
        self._writes.append(self._writing(register, value))

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        word, view = self._word, memoryview(data)
        job: _Commands = [self._writing(Register.COMMAND, command)]
        most = word << COMMAND["more"].width
        for start in range(0, len(view), most):
            part = view[start : start + most]
            job += self._command(Operation.STREAM, more=len(part) // word - 1), part
        job.append(self._command(Operation.FINISH))
        job += (self._command(Operation.READ, register) for register in _READ_AFTER_A_JOB)
        answers = self._flush(job, cycles)
        end = len(answers) - len(_READ_AFTER_A_JOB) * word
        for index, register in enumerate(_READ_AFTER_A_JOB):
            self._fetched[register] = int.from_bytes(answers[end + index * word :][:word], "little")
        return answers[:end]

    def close(self) -> None:
        try:
            if self._writes and self._in_step:
                self._flush([])
        finally:
            self._wire.close()

    def _command(self, operation: Operation, register: int = 0, more: int = 0) -> bytes:
        word = operation | register >> 2 << _REGISTER_SHIFT | more << _MORE_SHIFT
        return word.to_bytes(self._word, "little")

    def _writing(self, register: int, value: int) -> bytes:
        return self._command(Operation.WRITE, register) + value.to_bytes(self._word, "little")

    def _flush(self, commands: _Commands, cycles: int = 0) -> bytes:
        """Send the waiting writes and then these commands, and return all their answers."""
        stream, self._writes = b"".join(self._writes + commands), []
        self._fetched.clear()
        if not self._in_step:
            ended, self._session = self._session, Session(self._wire, self._sizes)
            self._earlier_retries += ended.retries
            self._earlier_cycles += ended.cycles
        self._in_step = False
        answers = self._session.transfer(stream, cycle_limit(cycles) + _LINK_CYCLES)
        self._in_step = True
        return answers
