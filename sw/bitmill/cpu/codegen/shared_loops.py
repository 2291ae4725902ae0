"""Dividing a kernel's loops into parts, so that several threads can work on one sample."""

from collections.abc import Iterator

from bitmill.cpu.codegen.ir import Function
from bitmill.cpu.codegen.memory import Buffer, Offset
from bitmill.cpu.codegen.types import I32

_FRACTION_BITS = 16
WHOLE = 1 << _FRACTION_BITS
PART = Buffer(0)
"""The start and end of the part of a kernel that a call computes, as int32 shares of `WHOLE`.

A kernel that reads it is called for each part, on any thread. Any other is called once.
"""


def share(code: Function, extent: int) -> tuple[Offset, Offset]:
    """Return the start and stop of this call's part of ``range(extent)``."""
    start, stop = (
        code.load(I32, PART.at(at), settled=True).intrinsic("smin", WHOLE).resize(64) * extent
        >> _FRACTION_BITS
        for at in (0, 4)
    )
    return code.index(start), code.index(stop)


def shared_loop(code: Function, stop: int, step: int = 1) -> Iterator[Offset]:
    """Loop from 0 as `Function.loop` does, but only over this call's part."""
    first, last = share(code, -(-stop // step))
    return code.loop(first * step, last * step, step)


def shared_rows(code: Function, planes: int, rows: int) -> Iterator[tuple[Offset, Offset, Offset]]:
    """Yield each plane in this call's part of a stack, and the start and stop of its rows."""
    start, stop = share(code, planes * rows)
    with code.when(code.scalar(start).compare("lt", code.scalar(stop))):
        first, last = (code.index(code.scalar(end) / rows) for end in (start, stop + rows - 1))
        for plane in code.loop(first, last) if planes > 1 else [0]:
            top = plane * rows
            yield plane, code.clamp(start - top, low=0), code.clamp(stop - top, high=rows)
