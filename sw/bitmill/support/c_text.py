"""Users' text in generated C."""

import re

_PLAIN = re.compile(rb"[\w ,.'()+:;=-]")


def string_literal(text: str) -> str:
    """Quote text for C, so that nothing can end the string, start a trigraph or join a digit."""
    pieces = (bytes([byte]) for byte in text.encode(errors="replace"))
    return '"' + "".join(b.decode() if _PLAIN.match(b) else f"\\{b[0]:03o}" for b in pieces) + '"'
