"""The frames of the host link, declared once for the gateware and the host.

A frame is a header byte, a payload and a CRC-32, escaped as in HDLC, between two flags.
"""

import enum
import zlib

from amaranth.lib import data

FLAG = 0x7E
ESCAPE = 0x7D
ESCAPED_BIT = 0x20
CRC_BYTES = 4
OVERHEAD = 3 + CRC_BYTES
"""Two flags, the header and the CRC."""

# Each direction starts its CRC from its own seed, so a port that echoes never seems to answer.
# The last character is the protocol's version.
REQUEST_SEED = int.from_bytes(b"ask1")
REPLY_SEED = int.from_bytes(b"say1")


class Kind(enum.Enum):
    CLEAR = 0
    """Drop any input that the link still holds."""
    READ = 1
    WRITE = 2
    STREAM = 3
    """Give the payload to the input stream, and answer with what the output stream has."""


TAG_BITS = 2
REQUEST = data.StructLayout({"tag": TAG_BITS, "kind": Kind, "register": 4})
"""A request with the tag of the one before is not obeyed again: only its reply is repeated."""
REPLY = data.StructLayout({"tag": TAG_BITS, "holding": 1, "done": 1})
"""While the link is `holding` input that the core has not taken, it has room for no more."""


def encode(body: bytes, seed: int) -> bytes:
    """The bytes on the wire for a header and its payload."""
    frame = body + zlib.crc32(body, seed).to_bytes(CRC_BYTES, "little")
    for special in ESCAPE, FLAG:
        frame = frame.replace(bytes([special]), bytes([ESCAPE, special ^ ESCAPED_BIT]))
    return bytes([FLAG, *frame, FLAG])


def decode(frame: bytes, seed: int) -> bytes | None:
    """The header and payload of what came between two flags, or None if it is damaged."""
    for special in FLAG, ESCAPE:
        frame = frame.replace(bytes([ESCAPE, special ^ ESCAPED_BIT]), bytes([special]))
    body, crc = frame[:-CRC_BYTES], frame[-CRC_BYTES:]
    return body if body and zlib.crc32(body, seed) == int.from_bytes(crc, "little") else None
