"""The link's packets and commands, declared once for the gateware and the host.

A packet is a header, a payload and a CRC-32. The payloads of the requests join into one stream of
commands for the board, and those of the replies into one stream of answers.
"""

import enum
import struct
import zlib
from dataclasses import dataclass
from functools import cached_property

from amaranth.lib import data

CRC_BYTES = 4
CRC_RESIDUE = 0x2144DF1C
"""The CRC of any packet that ends in its own."""
# Each direction starts its CRC from its own seed, so a port that echoes never seems to answer.
# The last character is the protocol's version.
REQUEST_SEED = int.from_bytes(b"ask2")
REPLY_SEED = int.from_bytes(b"say2")

STILL_SIMULATING = b"simulating"
"""A virtual board sends this in place of a packet, so that its host keeps waiting."""


class Kind(enum.IntEnum):
    PROBE = 0
    """Is answered, and never obeyed."""
    DATA = 1
    REWIND = 2
    """Like DATA, and the board sends its answers again from `received` on."""
    OPEN = 3
    """Begins the next session, with both streams empty."""


SESSION_BITS = 6
CLOCK_SHIFT = 10
"""A reply's `clock` counts units of 1,024 cycles."""

REQUEST_FIELDS = {"tag": 8, "kind": 2, "session": SESSION_BITS, "received": 16}
"""Then comes `sequence`. The board obeys only the next sequence number of its `session`."""
REPLY_FIELDS = {
    "tag": 8, "obeyed": 1, "idle": 1, "session": SESSION_BITS, "consumed": 16, "position": 16,
    "clock": 16,
}  # fmt: skip
"""Then comes `sequence`, the number that the board awaits.

`received`, `consumed` and `position` count beats, modulo twice the size of their buffer.
"""


class Header:
    """The layout of a header, for the gateware and for the host."""

    def __init__(self, fields: dict[str, int], sequence_bits: int) -> None:
        self.layout = data.StructLayout(fields | {"sequence": sequence_bits})
        words = "H" * ((self.layout.size - sequence_bits) // 16 - 1)
        self.packer = struct.Struct(f"<BB{words}{'H' if sequence_bits == 16 else 'I'}")
        """It is many times faster than the layout. The fields of the second byte are one value."""


def sealed(body: bytes, seed: int) -> bytes:
    return body + zlib.crc32(body, seed).to_bytes(CRC_BYTES, "little")


class Operation(enum.IntEnum):
    """What a command word asks of the bridge."""

    READ = 0
    """Answer with a register, as one bus word."""
    WRITE = 1
    """The next word is a register's value."""
    STREAM = 2
    """The next `more` + 1 words are for the core's input stream."""
    FINISH = 3
    """Wait for the interrupt. Here and in STREAM, the core's output joins the answers."""


COMMAND = data.StructLayout({"operation": 2, "register": 4, "more": 10})


@dataclass(frozen=True)
class Sizes:
    """The sizes in bytes on which the two ends of a link agree."""

    beat: int
    """What the gateware moves in a cycle. Payloads are whole beats."""
    request: int
    """The longest payload of a request."""
    reply: int
    """The same for a reply. It and the buffers are powers of two."""
    inbox: int
    """The board's buffer for commands, which bounds what may be in flight."""
    outbox: int
    """Its buffer for answers, which keeps them until the host has them."""

    @property
    def sequence_bits(self) -> int:
        """A network may deliver a copy very late. A serial line cannot, and its parts are small."""
        return 16 if self.beat == 1 else 32

    @cached_property
    def request_header(self) -> Header:
        return Header(REQUEST_FIELDS, self.sequence_bits)

    @cached_property
    def reply_header(self) -> Header:
        return Header(REPLY_FIELDS, self.sequence_bits)
