"""What each FPGA family is made of, and how a RAM maps onto it."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

Family = Literal["ecp5", "ice40", "gowin", "xc7"]

LUT_RAM_WORDS = 16
"""The depth of a RAM that is made of one cell's LUTs."""
_LUT_RAM_BITS = 4

_BYTE_BITS = 9
"""Of a block RAM's write enables."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def index_bits(count: int) -> int:
    """Return the width of an index into `count` things."""
    return max(1, (count - 1).bit_length())


@dataclass(frozen=True)
class Area:
    luts: int
    """On iCE40, logic cells."""
    multipliers: int = 0
    blocks: int = 0
    """Block RAMs. On Xilinx parts these are the 18-kbit halves."""
    memory_kib: float = 0
    """The capacity of those blocks."""
    ram_luts: int = 0
    """Those of the LUTs that serve as RAM."""

    def __add__(self, other: "Area") -> "Area":
        return Area(
            self.luts + other.luts,
            self.multipliers + other.multipliers,
            self.blocks + other.blocks,
            self.memory_kib + other.memory_kib,
            self.ram_luts + other.ram_luts,
        )

    def __mul__(self, copies: int) -> "Area":
        return Area(*(amount * copies for amount in vars(self).values()))


class Logic(NamedTuple):
    """A circuit by what it is made of, from which each family's area follows."""

    adders: float = 0
    """Bits of adders, counters and comparators."""
    choices: float = 0
    """Bits times inputs of multiplexers."""
    gates: float = 0
    """Other functions of up to four inputs."""
    delays: float = 0
    """Flip-flops that no logic feeds."""
    multipliers: int = 0

    def plus(self, other: "Logic") -> "Logic":
        return Logic(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))  # type: ignore[arg-type]


class Ram(NamedTuple):
    """A word is written in parts, which cannot share a write enable."""

    depth: int
    bits: int
    part_bits: int
    in_luts: bool = False

    def width(self, lane: int) -> int:
        """Return the bits that a word takes, where so many share each write enable."""
        parts, rest = divmod(self.bits, self.part_bits)
        return lane * (parts * ceil_div(self.part_bits, lane) + ceil_div(rest, lane))


class Bank(NamedTuple):
    """Some of a RAM's words."""

    words: range
    in_luts: bool


@dataclass(frozen=True, eq=False)
class Fabric:
    prices: Logic
    """The LUTs that one of each kind of logic takes."""
    logic_share: float
    """Its LUTs for each logic cell that control logic takes on iCE40."""
    lut_ram_bits: float
    """What a LUT holds as RAM, counting its share of the multiplexers. 0 if it cannot."""
    block_bits: int
    """Of a block RAM, without parity."""
    block_shapes: tuple[tuple[int, int], ...]
    """The depths and widths that a block RAM can take, with one port to read and one to write."""
    multiplier_bits: int
    """Of a hard multiplier's wider operand."""
    paired: bool = False
    """Whether synthesis takes blocks two at a time, once a RAM needs more than one."""
    bare_multipliers: bool = False
    """Whether synthesis leaves a hard multiplier's registers outside it."""
    multiplier_wiring: int = 0
    """The LUTs that would crowd the router as much as one hard multiplier does."""
    gates_in_adders: bool = False
    """Whether the LUTs of a carry chain can also hold the gates before it."""
    ram_share: float = 1
    """The share of a part's LUTs that can serve as RAM, with room to place them."""

    @property
    def block_words(self) -> int:
        """The depth of a block at its widest."""
        return self.block_shapes[0][0]

    def area(self, logic: Logic) -> Area:
        luts = sum(count * price for count, price in zip(logic, self.prices, strict=True))
        return Area(round(luts), logic.multipliers)

    def banks(self, ram: Ram) -> list[Bank]:
        """Falling powers of two, so that a block is as deep as it can be and few need choosing.

        LUTs may hold the last words, which would fill only a part of their blocks.
        """
        fitting = (words for words, width in self.block_shapes if width >= ram.width(_BYTE_BITS))
        least, start, banks = max(fitting, default=self.block_words), 0, []
        while start < ram.depth:
            size = max(least, 1 << (ram.depth - start).bit_length() - 1)
            words = range(start, start := min(start + size, ram.depth))
            banks.append(Bank(words, ram.in_luts and len(words) < least))
        return banks

    def blocks(self, ram: Ram) -> tuple[int, int]:
        """Return the fewest blocks for a RAM, and the LUTs that choose among them."""
        options = []
        for depth, width in self.block_shapes:
            # An iCE40 block has an enable for each of its 16 bits, but in no other shape.
            lane = 1 if width == 16 else min(width, _BYTE_BITS)
            banks = ceil_div(ram.depth, depth)
            options.append((banks * ceil_div(ram.width(lane), width), banks))
        blocks, banks = min(options)
        blocks += blocks % 2 if self.paired and blocks > 1 else 0
        return blocks, self.choosing_luts(ram, banks)

    def choosing_luts(self, ram: Ram, banks: int) -> int:
        return round(self.prices.choices * ram.bits * banks) if banks > 1 else 0

    def ram_luts(self, ram: Ram) -> int:
        least = LUT_RAM_WORDS * (2 if self.paired else 1)
        return round(
            ceil_div(ram.depth, least) * least * ram.width(_LUT_RAM_BITS) / self.lut_ram_bits
        )


_BLOCK_18K = ((512, 36), (1024, 18), (2048, 9), (4096, 4), (8192, 2), (16384, 1))
_BLOCK_4K = ((256, 16), (512, 8), (1024, 4), (2048, 2))
FABRICS: dict[Family, Fabric] = {
    "ecp5": Fabric(
        Logic(1.2, 0.6, 1.0, 0),
        1.15,
        7,
        16384,
        _BLOCK_18K,
        18,
        bare_multipliers=True,
        multiplier_wiring=40,
    ),
    # A Gowin's LUT RAM takes a whole tile, flip-flops and all, and only one tile in four can.
    "gowin": Fabric(
        Logic(1.54, 0.83, 1.34, 0),
        1.2,
        8,
        16384,
        _BLOCK_18K,
        18,
        bare_multipliers=True,
        ram_share=0.2,
    ),
    "ice40": Fabric(Logic(1.33, 0.67, 1.11, 1.11), 1.0, 0, 4096, _BLOCK_4K, 16),
    # About one slice in three can hold RAM.
    "xc7": Fabric(
        Logic(1.0, 0.33, 0.68, 0.01),
        0.78,
        44,
        16384,
        _BLOCK_18K,
        25,
        paired=True,
        gates_in_adders=True,
        ram_share=0.33,
    ),
}


@cache
def ram_area(fabric: Fabric, ram: Ram) -> Area:
    banks = fabric.banks(ram)
    blocks, luts, ram_luts = 0, fabric.choosing_luts(ram, len(banks)), 0
    for bank in banks:
        part = ram._replace(depth=len(bank.words))
        taken, more = (0, fabric.ram_luts(part)) if bank.in_luts else fabric.blocks(part)
        blocks, luts, ram_luts = blocks + taken, luts + more, ram_luts + more * bank.in_luts
    return Area(luts, 0, blocks, blocks * fabric.block_bits / 8192, ram_luts)
