"""One-pass CPU kernels over channels-last bfloat16 tensors, compiled from a formula by LLVM."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from bitmill.cpu.runtime import native

LANES = 16
_PIXELS_IN_A_ROW = 16
"""With fewer, each addition to a sum would wait for the one before it."""

_INDEX = ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


class Value:
    """Some float32 lanes, for a formula to compute with."""

    def __init__(self, builder: ir.IRBuilder, lanes: ir.Value) -> None:
        self._builder, self.lanes = builder, lanes

    def __add__(self, other: "Value | float") -> "Value":
        return self._new(self._builder.fadd(self.lanes, _lanes(other)))

    def __sub__(self, other: "Value | float") -> "Value":
        return self._new(self._builder.fsub(self.lanes, _lanes(other)))

    def __mul__(self, other: "Value | float") -> "Value":
        return self._new(self._builder.fmul(self.lanes, _lanes(other)))

    def __abs__(self) -> "Value":
        bits = self._builder.and_(self._builder.bitcast(self.lanes, _WORDS), _WORDS(0x7FFFFFFF))
        return self._new(self._builder.bitcast(bits, _FLOATS))

    def choose(
        self,
        relation: str,
        bound: "Value | float",
        then: "Value | float",
        otherwise: "Value | float",
    ) -> "Value":
        """`then` where this stands in `relation` to `bound`, else `otherwise`."""
        holds = self._builder.fcmp_ordered(relation, self.lanes, _lanes(bound))
        return self._new(self._builder.select(holds, _lanes(then), _lanes(otherwise)))

    def _new(self, lanes: ir.Value) -> "Value":
        return Value(self._builder, lanes)


Formula = Callable[..., tuple[Value | None, ...]]
"""From an element of each tensor and its channel's constants, to the result and terms to sum."""


def suits(x: Tensor) -> bool:
    """Whether `run` takes this tensor."""
    return (
        x.is_cpu
        and x.dtype == torch.bfloat16
        and x.dim() == 4
        and x.numel() > 0
        and x.is_contiguous(memory_format=torch.channels_last)
        and _row_length(x) % LANES == 0
    )


def run(formula: Formula, tensors: Sequence[Tensor], constants: Sequence[Tensor] = ()) -> Any:
    """The formula's result for every element, or None, then each term's sum for every channel."""
    x = tensors[0]
    assert suits(x) and all(tensor.shape == x.shape for tensor in tensors)
    function, writes, terms, _ = _compile(formula, len(tensors), len(constants))
    channels, length = x.shape[1], _row_length(x)
    operands = [t.to(x.dtype).contiguous(memory_format=torch.channels_last) for t in tensors]
    result = torch.empty_like(x) if writes else None
    table = torch.zeros(len(constants) + terms, length // channels, channels, dtype=torch.float32)
    for row, constant in zip(table, constants, strict=False):
        row.copy_(constant)
    addresses = (t.data_ptr() for t in (table, x if result is None else result, *operands))
    function(x.numel(), length, *addresses)
    return result, *table[len(constants) :].sum(1)


def _row_length(x: Tensor) -> int:
    return x.shape[1] * math.gcd(x.numel() // x.shape[1], _PIXELS_IN_A_ROW)


def _lanes(value: Value | float) -> ir.Value:
    return value.lanes if isinstance(value, Value) else _FLOATS(float(value))


@cache
def _compile(formula: Formula, tensors: int, constants: int) -> tuple[Any, bool, int, Any]:
    """The function, whether it writes a result, its number of sums, and what keeps it loaded."""
    module, writes, terms = _module(formula, tensors, constants)
    library = native.load(str(module.get_global("kernel")), native.instruction_set(None), "kernel")
    arguments = [ctypes.c_int64] * 2 + [ctypes.c_void_p] * (2 + tensors)
    return ctypes.CFUNCTYPE(None, *arguments)(library["kernel"]), writes, terms, library


def _module(formula: Formula, tensors: int, constants: int) -> tuple[ir.Module, bool, int]:
    """One loop over all elements. `column` cycles through the table's rows of `length` floats."""
    module = ir.Module()
    pointers = [ir.FloatType().as_pointer()] + [ir.IntType(16).as_pointer()] * (1 + tensors)
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [_INDEX] * 2 + pointers), "kernel"
    )
    size, length, table, result, *operands = function.args
    entry, loop, end = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(loop)
    ir.IRBuilder(end).ret_void()
    b = ir.IRBuilder(loop)
    index, column = b.phi(_INDEX), b.phi(_INDEX)

    def element(tensor: ir.Value) -> ir.Value:
        return b.bitcast(b.gep(tensor, [index]), _HALVES.as_pointer())

    def cell(row: int) -> ir.Value:
        offset = b.add(b.mul(length, _INDEX(row)), column)
        return b.bitcast(b.gep(table, [offset]), _FLOATS.as_pointer())

    halves = (b.load(element(operand), align=2) for operand in operands)
    values = [b.bitcast(b.shl(b.zext(half, _WORDS), _WORDS(16)), _FLOATS) for half in halves]
    values += [b.load(cell(row), align=4) for row in range(constants)]
    y, *terms = formula(*(Value(b, value) for value in values))
    if y is not None:
        # To the nearest bfloat16, with ties to even.
        bits = b.bitcast(y.lanes, _WORDS)
        half = b.add(b.and_(b.lshr(bits, _WORDS(16)), _WORDS(1)), _WORDS(0x7FFF))
        b.store(b.trunc(b.lshr(b.add(bits, half), _WORDS(16)), _HALVES), element(result), align=2)
    for row, term in enumerate(terms, constants):
        assert term is not None
        b.store(b.fadd(b.load(cell(row), align=4), term.lanes), cell(row), align=4)

    next_index, next_column = b.add(index, _INDEX(LANES)), b.add(column, _INDEX(LANES))
    next_column = b.select(b.icmp_unsigned("<", next_column, length), next_column, _INDEX(0))
    for variable, following in (index, next_index), (column, next_column):
        variable.add_incoming(_INDEX(0), entry)
        variable.add_incoming(following, loop)
    b.cbranch(b.icmp_unsigned("<", next_index, size), loop, end)
    return module, y is not None, len(terms)
