"""A model as the bytes that a stand-alone design loads."""

import hashlib
import zlib

from bitmill.errors import BitmillError
from bitmill_boards.standalone.edges import Edges, Format
from bitmill_boards.standalone.parameters import Standalone
from bitmill_boards.standalone.stores import FLASH_BYTES
from bitmill_hw.compiler.program import Program
from bitmill_hw.design import Design
from bitmill_hw.verilog import instruction_hash


def seed(design: Design, held: Format) -> int:
    """Return the seed of the checksums, so that a model which was compiled for another design fails
    them.
    """
    text = f"{design.hash} {instruction_hash(design)} {held.model_dump_json()}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])


def sealed(body: bytes, seed: int) -> bytes:
    """Return a body in the form that `Verifier` takes."""
    parts = len(body).to_bytes(4, "big"), body
    return b"".join(part + zlib.crc32(part, seed).to_bytes(4, "little") for part in parts)


def image(edges: Edges, program: Program, standalone: Standalone) -> bytes:
    """Return the edges' tables, a beat each for the program's entry and stop, and one sequence to
    obey.
    """
    size, held = program.design.bus_bits // 8, standalone.format
    tables = edges.tables(held, standalone.digit_bits)
    ends = (program.addresses[k].to_bytes(size, "little") for k in (0, -1))
    without_ends = (stream[:-size] for stream in program.streams.values())
    body = b"".join([tables, *ends, *without_ends, program.sequence([])])
    if len(body) >= FLASH_BYTES:
        raise BitmillError(
            f"the model takes {len(body):,} bytes, and a stand-alone design loads less than "
            f"{FLASH_BYTES >> 20} MiB. Give a smaller one, or leave --standalone out."
        )
    return sealed(body, seed(program.design, held))
