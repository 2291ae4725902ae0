"""The area model: what a design takes on each FPGA family. ``bench/boards.py`` checks it."""

from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

from bitmill_hw import isa
from bitmill_hw.design import Design, Family, ceil_div
from bitmill_hw.isa import Memory, Opcode

LUT_RAM_WORDS = 16
"""The depth of a RAM that is made of one cell's LUTs."""

_BYTE_BITS = 9
"""Of a block RAM's write enables."""
_LONGEST_TAIL = 128


class Ram(NamedTuple):
    """A word is written in parts, which cannot share a write enable."""

    depth: int
    bits: int
    part_bits: int
    in_luts: bool = False


class Bank(NamedTuple):
    """Some of a RAM's words."""

    words: range
    in_luts: bool


@dataclass(frozen=True)
class Fabric:
    array_share: float
    """Its LUTs for each LUT4 that the array takes on ECP5."""
    logic_share: float
    """The same for everything else, against what that takes on iCE40."""
    lut_ram_bits: float
    """What a LUT holds as RAM, counting its share of the multiplexers. 0 if it cannot."""
    block_bits: int
    """Of a block RAM, without parity."""
    block_shapes: tuple[tuple[int, int], ...]
    """The depths and widths that a block RAM can take, with one port to read and one to write."""
    paired: bool = False
    """Whether synthesis takes blocks two at a time, once a RAM needs more than one."""

    def lut_words(self, depth: int) -> int:
        """The words of a RAM that LUTs hold: all of one that is shallower than a block, or a few
        past a whole number of blocks."""
        blocks, rest = divmod(depth, self.block_shapes[0][0])
        return rest if self.lut_ram_bits and (not blocks or rest <= _LONGEST_TAIL) else 0

    def banks(self, depth: int, in_luts: bool) -> list[Bank]:
        """Falling powers of two, so that a block is as deep as it can be and few need choosing."""
        start, stop, banks = 0, 0 if in_luts else depth - self.lut_words(depth), []
        while start < stop:
            size = max(self.block_shapes[0][0], 1 << (stop - start).bit_length() - 1)
            banks.append(Bank(range(start, start := min(start + size, stop)), False))
        return banks + [Bank(range(stop, depth), True)] * (stop < depth)

    def blocks(self, ram: Ram) -> tuple[int, int]:
        """The fewest blocks for a RAM, and the LUTs that choose among them."""
        parts, rest = divmod(ram.bits, ram.part_bits)
        options = []
        for depth, width in self.block_shapes:
            # An iCE40 block has an enable for each of its 16 bits, but in no other shape.
            lane = 1 if width == 16 else min(width, _BYTE_BITS)
            lanes = parts * ceil_div(ram.part_bits, lane) + ceil_div(rest, lane)
            banks = ceil_div(ram.depth, depth)
            options.append((banks * ceil_div(lanes * lane, width), banks))
        blocks, banks = min(options)
        blocks += blocks % 2 if self.paired and blocks > 1 else 0
        return blocks, self.choosing_luts(ram, banks)

    def choosing_luts(self, ram: Ram, banks: int) -> int:
        return round(self.logic_share * ram.bits * (0.7 * banks - 0.4)) if banks > 1 else 0

    def ram_luts(self, ram: Ram) -> int:
        depth = ceil_div(ram.depth, LUT_RAM_WORDS) * LUT_RAM_WORDS
        return round(depth * ram.bits / self.lut_ram_bits)


_BLOCK_18K = ((512, 36), (1024, 18), (2048, 9), (4096, 4), (8192, 2), (16384, 1))
FABRICS: dict[Family, Fabric] = {
    "ecp5": Fabric(1.0, 1.15, 7, 16384, _BLOCK_18K),
    "gowin": Fabric(1.0, 1.2, 7, 16384, _BLOCK_18K),
    "ice40": Fabric(1.0, 1.0, 0, 4096, ((256, 16), (512, 8), (1024, 4), (2048, 2))),
    "xc7": Fabric(0.68, 0.78, 40, 16384, _BLOCK_18K, paired=True),
}


@dataclass(frozen=True)
class Area:
    luts: int
    """On iCE40, logic cells."""
    multipliers: int
    blocks: int
    """Block RAMs. On Xilinx parts these are the 18-kbit halves."""
    memory_kib: float
    """The capacity of those blocks."""

    def __add__(self, other: "Area") -> "Area":
        return Area(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def rams(design: Design) -> dict[Memory, list[Ram]]:
    """The RAMs that make up each memory."""
    widths = {
        Memory.ACTIVATIONS: [design.word_bits],
        Memory.WEIGHTS: [len(group) * design.array.lanes for group in design.column_groups],
        Memory.PARAMETERS: [design.units * isa.parameter(design).size],
        Memory.STEPS: [isa.STEP.size],
        Memory.PROGRAM: [design.bus_bits],
    }
    parts = dict.fromkeys(Memory, design.bus_bits) | {Memory.ACTIVATIONS: design.array.columns}
    return {
        memory: [
            Ram(isa.depth(design, memory), bits, parts[memory], memory.name in design.in_luts)
            for bits in widths[memory]
        ]
        for memory in Memory
    }


def logic(design: Design) -> Area:
    """Without the memories."""
    array, bits, fabric = design.array, design.accumulator_bits, FABRICS[design.family]
    cells = array.rows * (array.columns * (1.45 * array.lanes + 2.7 * bits) + 3 * array.lanes)
    unit = (2 + design.comparators) * bits + 5 * design.code_bits + 400 * design.affine
    row = 1.5 * array.lanes + 2 * bits + 0.6 * design.code_bits * array.columns
    row += design.units * unit
    row += 1.1 * _window_bits(design) + 2 * array.word_lanes * design.split
    if design.delta_bits:
        row += 4 * design.delta_bits + 70 * design.units
    control = 400 + 2.2 * isa.operands(design, Opcode.COMPUTE).size
    control += 600 if design.has_axi_master else 150 if design.backing else 0
    luts = fabric.array_share * cells + fabric.logic_share * (control + array.rows * row)
    luts += _lone_flip_flops(design) if design.family == "ice40" else 0
    return Area(round(luts), design.affine * array.rows * design.units, 0, 0)


def _window_bits(design: Design) -> int:
    packer = design.packer
    return packer.words * packer.taps * packer.pixel_bits if packer else 0


def _lone_flip_flops(design: Design) -> float:
    """Those that no LUT feeds. On iCE40 each takes a logic cell all the same."""
    array = design.array
    row = array.columns * (0.4 * array.lanes + design.accumulator_bits) + 3 * array.lanes
    row += 2 * _window_bits(design) + 200 * design.affine * design.units
    registers = (
        isa.operands(design, Opcode.COMPUTE).size + design.units * isa.parameter(design).size
    )
    return 270 + 100 * bool(design.backing) + registers + array.rows * row


def estimate(design: Design) -> Area:
    fabric, shapes = FABRICS[design.family], [*chain(*rams(design).values())]
    if design.backing and design.backing.kind == "internal" and design.family != "ice40":
        shapes.append(Ram(design.backing.words, design.bus_bits, design.bus_bits))
    return sum((ram_area(fabric, ram) for ram in shapes), logic(design))


@cache
def ram_area(fabric: Fabric, ram: Ram) -> Area:
    banks = fabric.banks(ram.depth, ram.in_luts)
    blocks, luts = 0, fabric.choosing_luts(ram, len(banks))
    for bank in banks:
        part = ram._replace(depth=len(bank.words))
        taken, more = (0, fabric.ram_luts(part)) if bank.in_luts else fabric.blocks(part)
        blocks, luts = blocks + taken, luts + more
    return Area(luts, 0, blocks, blocks * fabric.block_bits / 8192)
