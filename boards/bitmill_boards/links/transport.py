"""The host's end of the bridge: the driver's registers and jobs, as commands in a session."""

from bitmill.closing import Closing
from bitmill_boards.links.packets import COMMAND, Operation, Sizes
from bitmill_boards.links.session import Session, Wire
from bitmill_hw import registers
from bitmill_hw.registers import Register

_PATIENCE = 4
"""How many times its modelled cycles a job may go without progress before it counts as hung."""
_GRACE_CYCLES = 100_000
_READ_AFTER_A_JOB = Register.STATUS, Register.CYCLES
"""The driver always asks for these, and fetching them with the output saves two round trips."""
_REGISTER_SHIFT, _MORE_SHIFT = COMMAND["register"].offset, COMMAND["more"].offset


class PacketTransport(Closing):
    """A `Transport` over any wire. Raises `Silent` if nothing answers.

    Writes wait to travel with the next read or job. After an interruption, the next call opens a
    new session, which drops whatever the board had not carried out.
    """

    def __init__(self, wire: Wire, sizes: Sizes, bus_bits: int) -> None:
        self._wire, self._sizes, self._word = wire, sizes, bus_bits // 8
        self._commands: list[bytes | memoryview] = []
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
        self._commands.append(self._command(Operation.READ, register))
        return int.from_bytes(self._flush(_GRACE_CYCLES), "little")

    def write(self, register: int, value: int) -> None:
        self._fetched.clear()
        word = value.to_bytes(self._word, "little")
        self._commands.append(self._command(Operation.WRITE, register) + word)

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        if not self._in_step:
            # An interrupted job would take this one's input, and answer with its own output.
            self.write(Register.COMMAND, registers.command("reset"))
        self.write(Register.COMMAND, command)
        view, most = memoryview(data), self._word << COMMAND["more"].width
        for start in range(0, len(view), most):
            part = view[start : start + most]
            more = len(part) // self._word - 1
            self._commands += self._command(Operation.STREAM, more=more), part
        self._commands.append(self._command(Operation.FINISH))
        self._commands += (self._command(Operation.READ, x) for x in _READ_AFTER_A_JOB)
        answers = self._flush(_PATIENCE * cycles + _GRACE_CYCLES)
        end = len(answers) - len(_READ_AFTER_A_JOB) * self._word
        for register, start in zip(
            _READ_AFTER_A_JOB, range(end, len(answers), self._word), strict=True
        ):
            self._fetched[register] = int.from_bytes(answers[start : start + self._word], "little")
        return answers[:end]

    def close(self) -> None:
        try:
            if self._commands and self._in_step:
                self._flush(_GRACE_CYCLES)
        finally:
            self._wire.close()

    def _command(self, operation: Operation, register: int = 0, more: int = 0) -> bytes:
        word = operation | register >> 2 << _REGISTER_SHIFT | more << _MORE_SHIFT
        return word.to_bytes(self._word, "little")

    def _flush(self, patience: int) -> bytes:
        commands, self._commands = b"".join(self._commands), []
        self._fetched.clear()
        if not self._in_step:
            ended, self._session = self._session, Session(self._wire, self._sizes)
            self._earlier_retries += ended.retries
            self._earlier_cycles += ended.cycles
        self._in_step = False
        answers = self._session.transfer(commands, patience)
        self._in_step = True
        return answers
