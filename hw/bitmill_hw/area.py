"""The area model: what a design takes on each FPGA family."""

from dataclasses import dataclass

from bitmill_hw import isa
from bitmill_hw.design import Design, Family, ceil_div
from bitmill_hw.isa import Memory


@dataclass(frozen=True)
class Fabric:
    lut_share: float
    """Its LUTs for each LUT4 of the same logic."""
    block_bits: int
    """Of a block RAM, without parity."""
    block_shapes: tuple[tuple[int, int], ...]
    """The depths and widths that a block RAM can take, with one port to read and one to write."""


_BLOCK_18K = ((512, 36), (1024, 18), (2048, 9), (4096, 4), (8192, 2), (16384, 1))
FABRICS: dict[Family, Fabric] = {
    "ecp5": Fabric(1.0, 16384, _BLOCK_18K),
    "gowin": Fabric(1.0, 16384, _BLOCK_18K),
    "ice40": Fabric(1.0, 4096, ((256, 16), (512, 8), (1024, 4), (2048, 2))),
    "xc7": Fabric(0.7, 16384, _BLOCK_18K),
}


@dataclass(frozen=True)
class Area:
    luts: int
    multipliers: int
    blocks: int
    """Block RAMs. On Xilinx parts these are the 18-kbit halves."""
    memory_kib: float
    """The capacity of those blocks."""


def memory_shapes(design: Design) -> dict[Memory, list[int]]:
    """The width of each RAM that makes up each memory."""
    return {
        Memory.ACTIVATIONS: [design.word_bits],
        Memory.WEIGHTS: [len(group) * design.array.lanes for group in design.column_groups],
        Memory.PARAMETERS: [design.units * isa.parameter(design).size],
        Memory.STEPS: [isa.STEP.size],
        Memory.PROGRAM: [design.bus_bits],
    }


def _luts(design: Design) -> float:
    array, bits = design.array, design.accumulator_bits
    cell = 1.45 * array.lanes + 2.7 * bits
    head = 4.5 * array.lanes + 2 * bits + 0.6 * design.code_bits * array.columns
    unit = (2 + design.comparators) * bits + 5 * design.code_bits + 420 * design.affine
    row = head + design.units * unit
    if design.packer:
        row += 1.3 * design.packer.taps * design.packer.pixel_bits
    if design.delta_bits:
        row += 4 * design.delta_bits + 70 * design.units
    control = 1300 + (600 if design.has_axi_master else 150 if design.backing else 0)
    return control + array.rows * (row + array.columns * cell)


def estimate(design: Design) -> Area:
    fabric = FABRICS[design.family]
    blocks = sum(
        min(
            ceil_div(isa.depth(design, memory), block_depth) * ceil_div(width, block_width)
            for block_depth, block_width in fabric.block_shapes
        )
        for memory, widths in memory_shapes(design).items()
        for width in widths
    )
    return Area(
        luts=round(fabric.lut_share * _luts(design)),
        multipliers=design.affine * design.array.rows * design.units,
        blocks=blocks,
        memory_kib=blocks * fabric.block_bits / 8192,
    )
