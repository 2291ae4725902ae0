"""What the generator needs to know of each instruction set."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bitmill.cpu.codegen import translation
from bitmill.cpu.codegen.ir import Value
from bitmill.cpu.codegen.memory import Buffer
from bitmill.cpu.codegen.types import Type

Binary = Callable[[Value, Value], Value]
Ternary = Callable[[Value, Value, Value], Value]


def _select(mask: Value, ones: Value, zeros: Value) -> Value:
    return mask & ones | (mask ^ -1) & zeros


def _truth_table(function: Callable[[int, int, int], int]) -> Ternary:
    """Make any function of three bits into one AVX-512 instruction."""

    def apply(a: Value, b: Value, c: Value) -> Value:
        table = a.code.literal(Type(32), function(0xF0, 0xCC, 0xAA) & 0xFF)
        return a.code.call("llvm.x86.avx512.pternlog.d.512", a.type, a, b, c, table)

    return apply


def _narrow(x: Value) -> Value:
    return x.intrinsic("smax", -32768).intrinsic("smin", 32767).resize(16)


def _narrow_avx512(x: Value) -> Value:
    if x.type.lanes != 32:
        return _narrow(x)
    halves = x.shuffle(range(16)), x.shuffle(range(16, 32))
    packed = x.code.call("llvm.x86.avx512.packssdw.512", Type(16, 32), *halves)
    return packed.view(64).shuffle([0, 2, 4, 6, 1, 3, 5, 7]).view(16)


def _add_bytes(total: Value, counts: Value) -> Value:
    pairs = counts.view(16)
    quads = ((pairs & 255) + (pairs >> 8 & 255)).view(32)
    return total + (quads & 0xFFFF) + (quads >> 16)


def _add_bytes_avx2(total: Value, counts: Value) -> Value:
    pairs = _multiply_bytes_avx2(counts, counts.like(1))
    return _dot_pairs_avx2(total, pairs, pairs.like(1))


def _add_bytes_pairwise(name: str) -> Binary:
    def add(total: Value, counts: Value) -> Value:
        pairs = total.code.call(f"{name}.v8i16.v16i8", Type(16, 8), counts)
        return total + total.code.call(f"{name}.v4i32.v8i16", total.type, pairs)

    return add


def _dot_pairs(total: Value, inputs: Value, weights: Value) -> Value:
    """Add two 16-bit products in each lane, in a form that LLVM makes x86's pmaddwd."""
    products, count = inputs.resize(32) * weights.resize(32), inputs.type.lanes
    return total + (products.shuffle(range(0, count, 2)) + products.shuffle(range(1, count, 2)))


def _dot_pairs_avx2(total: Value, inputs: Value, weights: Value) -> Value:
    return total + total.code.call("llvm.x86.avx2.pmadd.wd", total.type, inputs, weights)


def _dot_pairs_vnni(total: Value, inputs: Value, weights: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpwssd.{32 * total.type.lanes}"
    return total.code.call(name, total.type, total, inputs, weights)


def _multiply_bytes_avx2(inputs: Value, weights: Value) -> Value:
    return inputs.code.call("llvm.x86.avx2.pmadd.ub.sw", Type(16, 16), inputs, weights)


def _look_up_avx2(table: Value, patterns: Value) -> Value:
    twice = table.shuffle([*range(16)] * 2)
    return table.code.call("llvm.x86.avx2.pshuf.b", patterns.type, twice, patterns)


def _add_halves(name: str) -> Binary:
    return lambda total, x: total + total.code.call(f"{name}.v4i32.v8i16", total.type, x)


def _dot_vnni(total: Value, inputs: Value, weights: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.type.lanes}"
    return total.code.call(name, total.type, total, inputs, weights.view(8))


def _dot_sdot(total: Value, inputs: Value, weights: Value) -> Value:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return total.code.call(name, total.type, total, weights.view(8), inputs)


@dataclass(frozen=True)
class InstructionSet:
    name: str
    machine: str
    """How LLVM's triples begin; empty for any."""
    features: tuple[str, ...] = ()
    pointer_bits: int = 64
    lanes: int = 4
    """32-bit lanes in a register. Each holds one filter's sum."""
    block: int = 8
    """Channels that are computed and stored together."""
    bit_sums: int = 6
    byte_sums: int = 8
    """Registers that the popcount and the int8 kernels can spare for sums."""
    bit_cycles: float = 6
    byte_cycles: float = 4
    """The rough cost of one register's step: 64 binary products a lane, or 4 int8 ones."""
    unrolled_taps: int = 1
    """How many taps' weights fit in registers beside the sums."""
    counts_bytes: bool = True
    """Whether popcounts are per byte, and so must be widened before they overflow."""
    add_bytes: Binary = _add_bytes
    """Adds each lane's four unsigned bytes."""
    broadcasts: bool = True
    """Whether a load can fill every lane for free. If not, activations are stored repeated."""
    loads_fours: bool = False
    """Whether one instruction loads four registers."""
    prefetches: bool = False
    """Whether the inner loop has room to ask for the next block's weights."""
    packs_masks: bool = True
    """Whether LLVM turns a mask into an integer cheaply."""
    constraint: str = ""
    """How inline assembly asks for a vector register."""
    scratch: tuple[str, ...] = ()
    """Registers to hold cells in. Left to choose, LLVM pays a move for each NEON select."""
    narrow: Callable[[Value], Value] = _narrow
    """Saturates lanes of 32 bits to 16."""
    select: Ternary = _select
    twin_cell: Ternary | None = None
    """The paired cell of a0, a0 ^ a1 and one weight for both, if that is one instruction."""
    dot_by_element: bool = False
    """Whether `dot` can take its activations from any one lane of a register."""
    dot: Ternary | None = None
    """Adds, in each lane, four activation bytes times that lane's four signed weight bytes."""
    dot_pairs: Ternary | None = None
    """Adds, in each lane, two products of signed 16-bit halves."""
    add_halves: Binary | None = None
    """Adds each lane's two signed 16-bit halves."""
    multiply_bytes: Binary | None = None
    """In each 16-bit lane, two activation bytes times two signed weight bytes. It may saturate."""
    look_up: Binary | None = None
    """For each byte, that entry of a 16-byte table, or 0 if the byte's top bit is set."""
    translate: Callable[[Value, Buffer], Value] = translation.by_gather
    """For each byte, that entry of a table of 256."""
    arrange_table: Callable[[translation.Table], translation.Table] = np.asarray
    """The table as `translate` reads it."""
    unsigned_bytes: bool = False
    """Whether activation bytes are multiplied as unsigned."""

    def pin(self, value: Value) -> Value:
        return value.pinned(self.constraint) if self.constraint else value

    def block_for(self, channels: int) -> int:
        return min(self.block, max(self.lanes, 8, 1 << (channels - 1).bit_length()))


PORTABLE = InstructionSet("portable", "", byte_cycles=2, dot_pairs=_dot_pairs)
AVX2 = InstructionSet(
    "avx2", "x86_64", ("avx2", "bmi2", "popcnt"), lanes=8, block=16, byte_sums=12, bit_cycles=3.5,
    byte_cycles=1.1, constraint="x", add_bytes=_add_bytes_avx2, dot_pairs=_dot_pairs_avx2,
    multiply_bytes=_multiply_bytes_avx2, look_up=_look_up_avx2, unsigned_bytes=True,
    translate=translation.by_shuffles, arrange_table=translation.as_differences,
)  # fmt: skip
AVX_VNNI = replace(
    AVX2, name="avx2-vnni", features=(*AVX2.features, "avxvnni"), byte_cycles=0.5, dot=_dot_vnni,
    dot_pairs=_dot_pairs_vnni, multiply_bytes=None,
)  # fmt: skip
AVX512 = InstructionSet(
    "avx512", "x86_64",
    (*AVX2.features, *(f"avx512{x}" for x in ("f", "bw", "dq", "vl", "vbmi", "vnni", "vpopcntdq"))),
    lanes=16, block=32, bit_sums=16, byte_sums=28, bit_cycles=1, byte_cycles=0.5, unrolled_taps=3,
    counts_bytes=False, prefetches=True, constraint="v", narrow=_narrow_avx512,
    select=_truth_table(lambda mask, ones, zeros: mask & ones | ~mask & zeros),
    twin_cell=_truth_table(lambda first, differ, weight: differ | ~(first ^ weight)),
    dot=_dot_vnni, dot_pairs=_dot_pairs_vnni, unsigned_bytes=True,
    translate=translation.by_permutes,
)  # fmt: skip
NEON = InstructionSet(
    "neon", "aarch64", ("neon",), block=16, bit_sums=16, byte_sums=16, bit_cycles=2,
    add_bytes=_add_bytes_pairwise("llvm.aarch64.neon.uaddlp"), broadcasts=False, loads_fours=True,
    packs_masks=False, constraint="w", scratch=("{v4}", "{v5}", "{v6}", "{v7}"),
    byte_cycles=2.5, add_halves=_add_halves("llvm.aarch64.neon.saddlp"),
    translate=translation.by_neon_tables,
)  # fmt: skip
NEON_DOT = replace(
    NEON, name="neon-dotprod", features=("neon", "dotprod"), byte_sums=20, byte_cycles=0.6,
    dot_by_element=True, dot=_dot_sdot,
)  # fmt: skip
NEON_ARMV7 = InstructionSet(
    "neon-armv7", "armv7", ("neon",), pointer_bits=32, bit_sums=8, bit_cycles=4,
    add_bytes=_add_bytes_pairwise("llvm.arm.neon.vpaddlu"), packs_masks=False, constraint="w",
    scratch=("{q8}", "{q9}"), add_halves=_add_halves("llvm.arm.neon.vpaddls"),
)  # fmt: skip

INSTRUCTION_SETS = {
    isa.name: isa for isa in (AVX512, AVX_VNNI, AVX2, NEON_DOT, NEON, NEON_ARMV7, PORTABLE)
}
"""The instruction sets by name, with the fastest first."""
