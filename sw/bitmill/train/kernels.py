"""One-pass CPU kernels over channels-last bfloat16 tensors, compiled from a formula by LLVM."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bitmill.cpu.codegen.ir import Function, Value
from bitmill.cpu.codegen.memory import Buffer
from bitmill.cpu.codegen.types import Type
from bitmill.cpu.runtime import native

LANES = 16
_PIXELS_IN_A_ROW = 16
"""With fewer pixels in a row, each addition to a sum would wait for the one before it."""

_FLOATS, _HALVES = Type(32, LANES, real=True), Type(16, LANES)

Formula = Callable[..., tuple[Value | None, ...]]
"""A formula takes an element of each tensor, then its channel's constants, all as float32.

It returns the result's element, or None, and then any terms that are to be summed by channel.
"""


def suits(x: Tensor) -> bool:
    """Return whether `run` takes this tensor."""
    return (
        x.is_cpu
        and x.dtype == torch.bfloat16
        and x.dim() == 4
        and x.numel() > 0
        and x.is_contiguous(memory_format=torch.channels_last)
        and _row_length(x) % LANES == 0
    )


def run(formula: Formula, tensors: Sequence[Tensor], constants: Sequence[Tensor] = ()) -> Any:
    """Return the formula's result as a tensor, or None, then each term's sum for every channel."""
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
    function((ctypes.c_ssize_t * 2)(x.numel() // length, length), *addresses)
    return result, *table[len(constants) :].sum(1)


def _row_length(x: Tensor) -> int:
    return x.shape[1] * math.gcd(x.numel() // x.shape[1], _PIXELS_IN_A_ROW)


@cache
def _compile(formula: Formula, tensors: int, constants: int) -> tuple[Any, bool, int, Any]:
    """Return the function, whether it writes a result, its number of sums, and its library."""
    isa = native.instruction_set(None)
    code = Function(isa.pointer_bits)
    writes, terms = _write(code, formula, tensors, constants)
    text = "\n".join([*sorted(code.declarations), f"define void @kernel{code.text()}"])
    library = native.load(f"{text}\nattributes #0 = {{ nounwind }}", isa, "kernel")
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(code.arguments))
    return signature(library["kernel"]), writes, terms, library


def _write(code: Function, formula: Formula, tensors: int, constants: int) -> tuple[bool, int]:
    """Write a loop over rows of elements. The table has such a row for each constant and sum."""
    sizes, table, result, *operands = buffers = [Buffer(0) for _ in range(3 + tensors)]
    for buffer in buffers:
        code.arguments[buffer] = f"%a{len(code.arguments)}"
    rows, length = (code.load(code.word, sizes.at(k * code.word.bits // 8)) for k in (0, 1))
    width = code.index(length)
    for row in code.loop(0, code.index(rows)):
        start = code.index(code.scalar(row) * length)
        for column in code.loop(0, width, LANES):
            element = (start + column) * 2
            y, *terms = formula(
                *(_widened(code.load(_HALVES, operand.at(element))) for operand in operands),
                *(code.load(_FLOATS, table.at((width * k + column) * 4)) for k in range(constants)),
            )
            if y is not None:
                code.store(_narrowed(y), result.at(element))
            for k, term in enumerate(terms, constants):
                assert term is not None
                total = table.at((width * k + column) * 4)
                code.store(code.load(_FLOATS, total) + term, total)
    return y is not None, len(terms)


def _widened(halves: Value) -> Value:
    return (halves.resize(32, signed=False) << 16).cast("bitcast", _FLOATS)


def _narrowed(floats: Value) -> Value:
    """Round to the nearest bfloat16, with ties to even."""
    bits = floats.view(32)
    return (bits + (bits.shifted_down(16) & 1) + 0x7FFF).shifted_down(16).resize(16)
