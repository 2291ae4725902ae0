"""Offsets that follow no formula, for generated code to look up."""

import numpy as np
from numpy.typing import ArrayLike

from bitmill.cpu.codegen.ir import Function
from bitmill.cpu.codegen.memory import Buffer, Offset
from bitmill.cpu.codegen.types import I32


class OffsetTable:
    """A table of offsets. Entries that are known while writing cost no load."""

    def __init__(self, code: Function, table: ArrayLike) -> None:
        self._code, self._table = code, np.asarray(table, np.int32)
        self._buffer = Buffer.holding(self._table)
        self._uniform = bool((self._table == self._table[0]).all())

    def __getitem__(self, index: Offset) -> Offset:
        if self._uniform:
            return int(self._table[0])
        if isinstance(index, int):
            return int(self._table[index])
        return self._code.index(self._code.load(I32, self._buffer.at(index * 4)))
