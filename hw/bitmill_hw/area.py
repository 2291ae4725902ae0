"""The area model: what a design takes on each FPGA family. ``bench/boards.py`` checks it."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from bitmill_hw import isa
from bitmill_hw.design import Design, Family, ceil_div
from bitmill_hw.gateware.memory import tail_words
from bitmill_hw.isa import Memory, Opcode

LUT_RAM_WORDS = 16
"""The depth of a RAM that is made of one cell's LUTs."""

_BYTE_BITS = 9
"""Of a block RAM's write enables."""
_MOST_LUTS_AS_RAM = 3_000


class Ram(NamedTuple):
    """A word is written in parts, which cannot share a write enable."""

    depth: int
    bits: int
    part_bits: int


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

    def blocks(self, ram: Ram) -> tuple[int, int]:
        """The fewest blocks for a RAM, and the LUTs that choose among them."""
        parts, rest = divmod(ram.bits, ram.part_bits)
        options = []
        for depth, width in self.block_shapes:
            # An iCE40 block has an enable for each of its 16 bits, but in no other shape.
            lane = 1 if width == 16 else min(width, _BYTE_BITS)
            lanes = parts * ceil_div(ram.part_bits, lane) + ceil_div(rest, lane)
            banks = ceil_div(ram.depth, depth)
            options.append((banks * ceil_div(lanes * lane, width), banks - 1))
        blocks, choices = min(options)
        return blocks, round(self.logic_share * ram.bits * (0.7 * choices + 0.3 * bool(choices)))

    def ram_luts(self, ram: Ram) -> int:
        depth = ceil_div(ram.depth, LUT_RAM_WORDS) * LUT_RAM_WORDS
        return round(depth * ram.bits / self.lut_ram_bits)


_BLOCK_18K = ((512, 36), (1024, 18), (2048, 9), (4096, 4), (8192, 2), (16384, 1))
FABRICS: dict[Family, Fabric] = {
    "ecp5": Fabric(1.0, 1.15, 7, 16384, _BLOCK_18K),
    "gowin": Fabric(1.0, 1.2, 7, 16384, _BLOCK_18K),
    "ice40": Fabric(1.0, 1.0, 0, 4096, ((256, 16), (512, 8), (1024, 4), (2048, 2))),
    "xc7": Fabric(0.68, 0.85, 40, 16384, _BLOCK_18K),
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
    in_luts: tuple[Memory, ...] = ()
    """The memories that take LUTs instead of blocks."""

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
        memory: [Ram(isa.depth(design, memory), bits, parts[memory]) for bits in widths[memory]]
        for memory in Memory
    }


def logic_luts(design: Design) -> int:
    """Without the memories."""
    array, bits, fabric = design.array, design.accumulator_bits, FABRICS[design.family]
    cells = array.rows * (array.columns * (1.45 * array.lanes + 2.7 * bits) + 3 * array.lanes)
    unit = (2 + design.comparators) * bits + 5 * design.code_bits + 400 * design.affine
    row = 1.5 * array.lanes + 2 * bits + 0.6 * design.code_bits * array.columns
    row += design.units * unit
    row += 1.1 * _window_bits(design)
    if design.delta_bits:
        row += 4 * design.delta_bits + 70 * design.units
    control = 400 + 2.2 * isa.operands(design, Opcode.COMPUTE).size
    control += 600 if design.has_axi_master else 150 if design.backing else 0
    luts = fabric.array_share * cells + fabric.logic_share * (control + array.rows * row)
    return round(luts + (_lone_flip_flops(design) if design.family == "ice40" else 0))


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


def estimate(design: Design, memory_kib: float | None = None) -> Area:
    """Small memories move into LUTs, if that brings the block RAM down to `memory_kib`."""
    fabric = FABRICS[design.family]
    area = Area(logic_luts(design), design.affine * design.array.rows * design.units, 0, 0)
    if design.backing and design.backing.kind == "internal" and design.family != "ice40":
        area += in_blocks(fabric, Ram(design.backing.words, design.bus_bits, design.bus_bits))
    room = None if memory_kib is None else memory_kib - area.memory_kib
    return area + place_memories(fabric, rams(design), room)


def place_memories(fabric: Fabric, shapes: dict[Memory, list[Ram]], kib: float | None) -> Area:
    """The fewest LUTs with which the memories stay within `kib` of blocks, or come nearest."""
    nothing = Area(0, 0, 0, 0)
    blocks = {m: sum((in_blocks(fabric, ram) for ram in shapes[m]), nothing) for m in shapes}
    options = [sum(blocks.values(), nothing)]
    if kib is None or options[0].memory_kib <= kib or not fabric.lut_ram_bits:
        return options[0]
    for memory, freed in blocks.items():
        if (luts := sum(map(fabric.ram_luts, shapes[memory]))) <= _MOST_LUTS_AS_RAM:
            move = Area(luts - freed.luts, 0, -freed.blocks, -freed.memory_kib, (memory,))
            options += [option + move for option in options]
    return min(options, key=lambda option: (max(option.memory_kib, kib), option.luts))


@cache
def in_blocks(fabric: Fabric, ram: Ram) -> Area:
    tail = tail_words(ram.depth) if fabric.lut_ram_bits else 0
    blocks, luts = fabric.blocks(ram._replace(depth=ram.depth - tail))
    if tail:
        luts += fabric.ram_luts(ram._replace(depth=tail)) + ram.bits
    return Area(luts, 0, blocks, blocks * fabric.block_bits / 8192)
