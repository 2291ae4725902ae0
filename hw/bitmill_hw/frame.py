"""The parameters that all of an accelerator's units share."""

from enum import Enum
from typing import Literal, Self

import pydantic
from pydantic import Field, model_validator

from bitmill.errors import BitmillError
from bitmill.support.record import Record, first_problem, require
from bitmill_hw.fabric import FABRICS, Fabric, Family, ceil_div, index_bits

BusBits = Literal[32, 64]
MAX_WORDS = 1 << 22


class Memory(Enum):
    """The first three hold tensors, and the rest hold tables that the compiler makes."""

    CODES = 0
    BYTES = 1
    VALUES = 2
    BIT_WEIGHTS = 3
    BYTE_WEIGHTS = 4
    VECTOR_WEIGHTS = 5
    TAPS = 6
    BYTE_TAPS = 7
    AFFINES = 8
    THRESHOLDS = 9
    BORDERS = 10
    LOOKUPS = 11
    PROGRAM = 12
    BACKING = 13
    """Not a RAM of the core's own, but whatever the design has behind it."""

    __hash__ = object.__hash__  # Enum's own is Python code, and took a third of sizing's time.

    @property
    def key(self) -> str:
        """Its name in ``design.json``."""
        return self.name.lower()


TENSOR_MEMORIES = (Memory.CODES, Memory.BYTES, Memory.VALUES)


class Array(Record):
    """The shape of the bit array. Its rows are the rows of every other unit too."""

    rows: int = Field(ge=1, le=16)
    """Pixels at once."""
    columns: int = Field(ge=1, le=256)
    """Output channels at once."""
    lanes: int = Field(ge=2, le=512)
    """Binary products in a cell."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.lanes % 2 == 0, "lanes come in pairs, so their number must be even")
        return self

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse ``ROWSxCOLUMNSxLANES``."""
        try:
            rows, columns, lanes = map(int, text.lower().replace("×", "x").split("x"))
            return cls(rows=rows, columns=columns, lanes=lanes)
        except pydantic.ValidationError as error:
            raise BitmillError(f"there is no {text} array: {first_problem(error)}.") from None
        except ValueError:
            raise BitmillError(
                f"'{text}' is not an array shape. Give ROWSxCOLUMNSxLANES, such as 2x16x64."
            ) from None

    @property
    def products(self) -> int:
        return self.rows * self.columns * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.lanes}"


class Backing(Record):
    """A large, slow memory for the program, and for whatever does not fit beside the array."""

    kind: Literal["axi", "internal"]
    """Behind an AXI4 master, or a single-port RAM such as the iCE40 UltraPlus has."""
    words: int = Field(ge=64, le=1 << 29)
    """Of the bus's width."""
    cycles_per_beat: float = Field(default=0.0, ge=0)
    """What each beat takes, read or written, of a memory that cannot do both at full rate."""


class Frame(Record):
    """What a unit may know of the design around it."""

    array: Array
    family: Family = "ecp5"
    bus_bits: BusBits = 64
    channels: Literal[1, 2, 4, 8, 16, 32, 64]
    """The channels of each row that the finisher takes in one cycle: a slot."""
    extent_bits: int = Field(ge=1, le=29)
    """Of an image's coordinates, and of the loops over them."""
    span_bits: int = Field(ge=0, le=29)
    """Of the number of neighbouring pixels that a bank holds."""
    rings: bool = False
    """Whether a tensor's rows may wrap round in a buffer that holds only some of them."""
    depths: dict[str, int]
    """The words of each memory that the design's units have."""
    in_luts: tuple[str, ...] = ()
    """The memories for which LUTs take the place of blocks that they would only partly fill."""
    backing: Backing | None = None

    @property
    def rows(self) -> int:
        return self.array.rows

    @property
    def lanes(self) -> int:
        """The values that the finisher takes in one cycle."""
        return self.array.rows * self.channels

    @property
    def fabric(self) -> Fabric:
        return FABRICS[self.family]

    @property
    def frugal(self) -> bool:
        """Whether to spare registers: on an iCE40 a lone flip-flop takes a whole logic cell."""
        return self.family == "ice40"

    @property
    def read_latency(self) -> int:
        """The cycles from a RAM's address to its data.

        A block RAM's output is slow, and gets a register.
        """
        return 1 if self.frugal else 2

    @property
    def has_axi_master(self) -> bool:
        return self.backing is not None and self.backing.kind == "axi"

    @property
    def program_limit(self) -> int:
        """The longest program, in bus words."""
        return self.depth(Memory.BACKING if self.backing else Memory.PROGRAM)

    def depth(self, memory: Memory) -> int:
        if memory == Memory.BACKING:
            return self.backing.words if self.backing else 0
        return self.depths.get(memory.key, 0)

    def address_bits(self, memory: Memory) -> int:
        return index_bits(self.depth(memory))

    def beats(self, bits: int) -> int:
        """Return the bus words that carry `bits`."""
        return ceil_div(bits, self.bus_bits)
