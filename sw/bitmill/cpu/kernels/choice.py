"""Which kernel computes a convolution: the one that a cycle estimate favours."""

from typing import Any

from bitmill.cpu.codegen.isa import InstructionSet
from bitmill.cpu.kernels.bit_convolution import BitConvolution
from bitmill.cpu.kernels.byte_convolution import ByteConvolution
from bitmill.cpu.kernels.depthwise import Depthwise
from bitmill.cpu.kernels.table_convolution import TableConvolution
from bitmill.cpu.kernels.winograd_convolution import WinogradConvolution
from bitmill.cpu.kernels.without_dots import (
    ShortConvolution,
    SmallProductConvolution,
    WideningConvolution,
)
from bitmill.model import Conv, TensorType

KERNELS: tuple[Any, ...] = (
    Depthwise,
    BitConvolution,
    TableConvolution,
    ByteConvolution,
    ShortConvolution,
    SmallProductConvolution,
    WideningConvolution,
    WinogradConvolution,
)
"""Subclasses of `Convolution`, each made from an op, the layout that it `reads` and an ISA."""

_CACHE_BITS_PER_CYCLE = 256


def cycles(op: Conv, x: TensorType, isa: InstructionSet, samples: int = 1) -> dict[Any, float]:
    """Return the rough cost of one sample on each kernel that can compute the layer."""
    filters, height, width = op.result(x).shape
    registers = -(-filters // isa.lanes) * height * width
    loading = filters * op.weights.terms / _CACHE_BITS_PER_CYCLE / samples
    return {
        kernel: max(cost.cycles * registers, cost.weight_bits * loading)
        for kernel in KERNELS
        if (cost := kernel.cost(op, x, isa))
    }


def choose(op: Conv, x: TensorType, isa: InstructionSet, samples: int) -> Any:
    costs = cycles(op, x, isa, samples)
    return min(costs, key=costs.__getitem__)
