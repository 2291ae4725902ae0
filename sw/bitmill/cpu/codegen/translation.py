"""Replacing each byte of a vector by its entry in a table of 256, on each instruction set."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bitmill.cpu.codegen.ir import Value
from bitmill.cpu.codegen.memory import Buffer
from bitmill.cpu.codegen.types import Type

Table = NDArray[np.uint8]


def _registers(x: Value, table: Buffer, size: int) -> list[Value]:
    return [x.code.load(Type(8, size), table.at(at)) for at in range(0, table.size, size)]


def _filled(x: Value, lanes: int) -> Value:
    return x.shuffle([k if k < x.type.lanes else None for k in range(lanes)])


def by_gather(x: Value, table: Buffer) -> Value:
    return x.code.gather(8, replace(table.at(), packed=True), x.resize(32, signed=False))


def by_permutes(x: Value, table: Buffer) -> Value:
    """Look bytes up with AVX-512's permute, which takes 128 entries."""
    quarters, indices = _registers(x, table, 64), _filled(x, 64)
    low, high = (
        x.code.call("llvm.x86.avx512.vpermi2var.qi.512", indices.type, first, indices, second)
        for first, second in (quarters[:2], quarters[2:])
    )
    return indices.compare("lt", 0).select(high, low).shuffle(range(x.type.lanes))


def as_differences(table: Table) -> Table:
    """Arrange a table for `by_shuffles`.

    Its two halves lie side by side in rows of 16, and each row is XORed with the one before.
    """
    rows = table.reshape(2, 8, 16).swapaxes(0, 1)
    return np.concatenate([rows[:1], rows[1:] ^ rows[:-1]])


def by_shuffles(x: Value, table: Buffer) -> Value:
    """Look bytes up with AVX2's shuffle, which takes 16 entries and gives 0 if negative.

    Each half of a register serves half the table. An index passes through every row up to its own.
    """
    indices = _filled(x, 16)
    indices = indices.shuffle(range(32), indices ^ 0x80)
    total = indices.like(0)
    for row in _registers(x, table, 32):
        total ^= x.code.call("llvm.x86.avx2.pshuf.b", row.type, row, indices)
        indices = indices.intrinsic("ssub.sat", 16)
    lanes = range(x.type.lanes)
    return total.shuffle(lanes) | total.shuffle([16 + k for k in lanes])


def by_neon_tables(x: Value, table: Buffer) -> Value:
    """Look bytes up with AArch64's tables, which take 64 entries and give 0 past them."""
    rows, total = _registers(x, table, 16), x.like(0)
    for k in range(4):
        name = f"llvm.aarch64.neon.tbl4.{x.type.suffix}"
        total |= x.code.call(name, x.type, *rows[4 * k : 4 * k + 4], x - 64 * k)
    return total
