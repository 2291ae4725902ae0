"""The parameters of all that surrounds a core that has no host."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from bitmill.support.record import Record
from bitmill_boards.standalone.camera import Camera
from bitmill_boards.standalone.edges import Format
from bitmill_boards.standalone.stores import BitstreamStore, FlashStore
from bitmill_hw.compiler.instructions import Transfer
from bitmill_hw.compiler.program import Program
from bitmill_hw.compiler.schedule import obeyed_cycles
from bitmill_hw.frame import Memory
from bitmill_hw.units.sequencer import When

_CYCLES_TO_SKIP = 16
_CYCLES_A_PROGRAM_BEAT = 6
"""To page it in from the slowest memory, and to fetch it. Both are generous."""


class Pace(Record):
    """How a program takes its input."""

    latency: PositiveInt = 1
    """The modelled cycles for a single frame."""
    startup: PositiveInt = 16
    """More than the cycles from the start of a run to when it first takes input."""
    steady: bool = True
    """Whether it then takes the whole frame, with no layer's work in between."""

    @classmethod
    def of(cls, program: Program) -> Self:
        inputs = [
            index
            for index, (x, _) in enumerate(program.issued)
            if isinstance(x, Transfer) and not x.outward and x.backing is None
        ]
        before = [pair for pair in program.issued[: inputs[0]] if pair[0].when != When.BEHIND]
        beats = program.addresses[inputs[0]] - program.addresses[0]
        beats += program.design.depth(Memory.PROGRAM) * bool(program.design.backing)
        startup = _CYCLES_TO_SKIP * (inputs[0] + 4) + _CYCLES_A_PROGRAM_BEAT * beats
        startup += 2 * obeyed_cycles(program.machine, before)
        return cls(
            latency=program.cycles(), startup=1 << startup.bit_length(), steady=len(inputs) == 1
        )

    @property
    def patience(self) -> int:
        """The cycles worth waiting for a next frame, to overlap it with the last: up to 3%."""
        return 1 << max(4, self.latency.bit_length() - 6)

    def serves(self, other: Self) -> bool:
        """Return whether a source that cannot wait, and was built for this pace, can keep the
        other.
        """
        return other.startup <= self.startup and (other.steady or not self.steady)


class Standalone(Record):
    """Everything that shapes ``bitmill_standalone.v`` and the camera's front end."""

    format: Format
    store: FlashStore | BitstreamStore = Field(discriminator="kind")
    clock_mhz: PositiveFloat
    """The fastest clock at which the flash's timing holds."""
    digit_bits: Literal[1, 4]
    """Of a score, that the ranker works out in a cycle."""
    queue_bits: NonNegativeInt
    """How much input waits for the core. With none, the core gets a frame as it comes."""
    camera: Camera | None = None
    pace: Pace = Pace()
    image_bytes: NonNegativeInt = 0
    """Of the model that it was generated for."""

    @property
    def takes_steadily(self) -> bool:
        """Whether a frame that begins while it is idle is taken without a long pause."""
        return self.pace.steady or self.queue_bits >= self.format.samples * self.format.code_bits
