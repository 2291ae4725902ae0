"""Packets in a stream of bytes, as RFC 1055 has them."""

END, ESCAPE, ESCAPED_END, ESCAPED_ESCAPE = 0xC0, 0xDB, 0xDC, 0xDD

DELIMITER = bytes([END])
_CODES = (
    (bytes([ESCAPE]), bytes([ESCAPE, ESCAPED_ESCAPE])),
    (DELIMITER, bytes([ESCAPE, ESCAPED_END])),
)


def encode(packet: bytes) -> bytes:
    """Return the bytes of a packet, up to and including its delimiter."""
    for special, code in _CODES:
        packet = packet.replace(special, code)
    return packet + DELIMITER


def decode(encoded: bytes) -> bytes:
    """Return the packet that came between two delimiters."""
    for special, code in reversed(_CODES):
        encoded = encoded.replace(code, special)
    return encoded
