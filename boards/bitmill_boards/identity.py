"""The number by which a board says what it was built from.

It covers the folder's Verilog and constraints as they are, the board's clock and link, and the
design's parameters and instruction set. The top level holds it as a constant, which is renewed
whenever the files are read for a build.
"""

import hashlib
import re
from collections.abc import Mapping

from bitmill_boards.board import Board
from bitmill_hw.design import Design

MODULE = "bitmill_identity"
ADDRESS = 0x3C
"""The top level answers for this register, which the core does not have."""
VERILOG = f"module {MODULE} (output [31:0] value);\n  assign value = 32'h00000000;\nendmodule\n"

_CONSTANT = re.compile(rb"(module %s [^=]*= 32'h)[0-9a-f]{8}" % MODULE.encode())


def of(board: Board, design: Design, contents: Mapping[str, bytes]) -> int:
    """Return the identity of a design with these source files. Their line endings do not count."""
    blank = stamped(contents, 0)
    lines = [(name, blank[name].splitlines()) for name in sorted(blank)]
    described = design.hash, board.device, board.clock_mhz, board.host, lines
    return int.from_bytes(hashlib.sha256(repr(described).encode()).digest()[:4])


def stamped(contents: Mapping[str, bytes], identity: int) -> dict[str, bytes]:
    """Copy source files, writing this identity into the module that holds it."""
    return {name: _CONSTANT.sub(rb"\g<1>%08x" % identity, text) for name, text in contents.items()}
