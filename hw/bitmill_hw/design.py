"""An accelerator's parameters: a plain value, apart from the hardware that it builds."""

import hashlib
import json
import operator
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field, model_validator

from bitmill.arguments import checked
from bitmill.errors import BitmillError
from bitmill.record import Record, first_problem, require

FORMAT_VERSION = 1
"""Of ``design.json``. It also covers the instruction and register layouts."""
DESIGN_FILE = "design.json"
VERILOG_FILE = "bitmill_accelerator.v"

Family = Literal["ecp5", "ice40", "gowin", "xc7"]
BusBits = Literal[32, 64]
MemoryName = Literal["ACTIVATIONS", "WEIGHTS", "PARAMETERS", "STEPS", "PROGRAM"]
_Stored = TypeVar("_Stored", bound=Record)

_COLUMNS_PER_REGISTER = 16
MAX_WORDS = 1 << 22


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def index_bits(count: int) -> int:
    """The width of an index into `count` things."""
    return max(1, (count - 1).bit_length())


def read_stored(
    path: Path, kind: type[_Stored], version: int, *, unreadable: str, again: str, upgrade: str
) -> tuple[_Stored, Any]:
    """A design folder's JSON file, and the hash that it states. The keywords word its refusals."""
    try:
        stored = dict(json.loads(path.read_bytes()))
        found, stated_hash = stored.pop("version"), stored.pop("hash")
        if not isinstance(found, int):
            raise ValueError(f"its version is {found!r}, which is not a number")
        if found != version:
            raise BitmillError(
                f"'{path}' has format version {found!r}, and this bitmill reads version "
                f"{version}. {upgrade}"
            )
        return kind.model_validate(stored), stated_hash
    except pydantic.ValidationError as error:
        raise BitmillError(f"'{path}' is damaged: {first_problem(error)}. {again}") from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BitmillError(f"'{path}' {unreadable} ({error}). {again}") from None


class Array(Record):
    rows: int = Field(ge=1, le=16)
    """Images at once, or strips of one."""
    columns: int = Field(ge=1, le=256)
    """Output channels at once."""
    lanes: int = Field(ge=2, le=512)
    """Binary products in a cell."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.lanes % 2 == 0, "lanes come in pairs, so their number must be even")
        require(self.columns <= self.lanes, "a word holds a row's outputs: columns ≤ lanes")
        return self

    @classmethod
    def parse(cls, text: str) -> Self:
        """From ``ROWSxCOLUMNSxLANES``."""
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
    def slices(self) -> int:
        """Tiles of `columns` channels in one activation word."""
        return self.lanes // self.columns

    @property
    def word_lanes(self) -> int:
        """Channels in one activation word."""
        return self.slices * self.columns

    @property
    def products(self) -> int:
        return self.rows * self.columns * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.lanes}"


class Packer(Record):
    """The unit that lays a first layer's taps side by side across the lanes."""

    channels: int = Field(ge=1)
    bits: int = Field(ge=1, le=8)
    taps: int = Field(ge=1)
    """In one word."""
    words: int = Field(ge=1, le=256)
    """In one window."""

    @property
    def pixel_bits(self) -> int:
        return self.channels * self.bits


class Backing(Record):
    """A large, slow memory for the program, and for whatever does not fit beside the array."""

    kind: Literal["axi", "internal"]
    """Behind an AXI4 master, or a single-port RAM such as the iCE40 UltraPlus has."""
    words: int = Field(ge=64, le=1 << 29)
    """Of the bus's width."""


class Design(Record):
    """Everything that shapes the Verilog."""

    array: Array
    split: bool = False
    """Whether the rows share one image, a strip each, for the lowest latency."""
    family: Family = "ecp5"
    bus_bits: BusBits = 64
    units: int = Field(ge=1)
    """Output units in a row. Each drains its share of the columns, one a cycle."""
    accumulator_bits: int = Field(ge=1, le=40)
    code_bits: int = Field(ge=1, le=16)
    """The planes that one pass can write."""
    comparators: int = Field(ge=1, le=16)
    """Thresholds that a unit tests in one cycle. A layer with more takes several rounds."""
    affine: bool
    delta_bits: int = Field(ge=0, le=48)
    """The width of the sum behind an input-dependent Δ, or 0 to leave that unit out."""
    packer: Packer | None
    extent_bits: int = Field(ge=1, le=29)
    """Of an image's coordinates, and of the loops over them."""
    pool_bits: int = Field(default=8, ge=0, le=16)
    """Of the loops over a max pool's window."""
    code_steps: int = Field(default=255, ge=1, le=1 << 16)
    """From the lowest code that thresholds give to the highest. They may go up and down again."""
    activation_words: int = Field(ge=2, le=MAX_WORDS)
    weight_words: int = Field(ge=2, le=MAX_WORDS)
    parameter_words: int = Field(ge=2, le=MAX_WORDS)
    step_words: int = Field(ge=2, le=MAX_WORDS)
    program_words: int = Field(ge=64, le=MAX_WORDS)
    """With a backing store, this memory is a window onto the program there."""
    in_luts: tuple[MemoryName, ...] = Field(default=(), exclude_if=operator.not_)
    """Memories that LUTs hold however deep they are, to spare block RAM."""
    backing: Backing | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.array.columns % self.units == 0, "units must divide the columns")
        require(not self.split or self.array.rows > 1, "one row cannot split an image")
        require(self.family != "ice40" or not self.in_luts, "an iCE40's LUTs cannot be RAM")
        require(self.affine or not self.delta_bits, "the Δ unit needs the affine unit")
        if self.packer:
            require(self.packer.pixel_bits <= self.array.word_lanes, "a pixel must fit in a word")
            require(
                self.packer.channels * self.packer.taps <= self.array.lanes,
                "the packer's taps must fit in the lanes",
            )
        return self

    @property
    def strips(self) -> int:
        """The rows that share an image."""
        return self.array.rows if self.split else 1

    @property
    def batch(self) -> int:
        """Samples at once."""
        return self.array.rows // self.strips

    @property
    def drain(self) -> int:
        """The columns that share one output unit."""
        return self.array.columns // self.units

    @property
    def column_groups(self) -> list[range]:
        """Columns that share an activation register and a weight memory: whole units."""
        size = self.drain * max(1, _COLUMNS_PER_REGISTER // self.drain)
        columns = range(self.array.columns)
        return [columns[start : start + size] for start in columns[::size]]

    @property
    def value_bits(self) -> int:
        """Of what leaves the array: twice an accumulator, plus its row's correction."""
        return self.accumulator_bits + 2

    @property
    def result_bits(self) -> int:
        """Of an affine's result, which is signed."""
        return 16 if self.delta_bits else min(16, self.code_bits + 1)

    @property
    def word_bits(self) -> int:
        """Of the activation memory, where all rows share an address."""
        bits = self.array.rows * self.array.word_lanes
        # Everything reaches a backing store by way of this memory, so no bit of a beat may be lost.
        return self.beats(bits) * self.bus_bits if self.backing else bits

    @property
    def has_axi_master(self) -> bool:
        return self.backing is not None and self.backing.kind == "axi"

    @property
    def program_limit(self) -> int:
        """The longest program, in bus words."""
        return self.backing.words if self.backing else self.program_words

    @property
    def pixel_shift(self) -> int:
        """log2 of the pixels in one word of a packed input."""
        if self.packer is None:
            return 0
        return (self.array.word_lanes // self.packer.pixel_bits).bit_length() - 1

    def beats(self, bits: int) -> int:
        """The bus words that carry `bits`."""
        return ceil_div(bits, self.bus_bits)

    @property
    def hash(self) -> int:
        """32 bits that the hardware reports, so that a driver knows what it talks to."""
        text = json.dumps([FORMAT_VERSION, self.model_dump()], sort_keys=True)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])

    def replace(self, **fields: Any) -> Self:
        """A checked copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in Design.model_fields} | fields)

    def to_json(self) -> str:
        """The text of ``design.json``."""
        stored = {"version": FORMAT_VERSION, "hash": f"{self.hash:08x}", **self.model_dump()}
        return json.dumps(stored, indent=2) + "\n"

    @classmethod
    @checked
    def load(cls, folder: str | Path) -> Self:
        """Read the parameters in a folder that `generate` wrote."""
        path = Path(folder, DESIGN_FILE)
        again = "Make the design again with `bitmill generate`."
        if not path.is_file():
            raise BitmillError(
                f"'{folder}' is not a design folder: it has no {DESIGN_FILE}. "
                "Make one with `bitmill generate`."
            )
        design, stated_hash = read_stored(
            path,
            cls,
            FORMAT_VERSION,
            unreadable="is not a design description",
            again=again,
            upgrade=again,
        )
        if stated_hash != f"{design.hash:08x}":
            raise BitmillError(f"'{path}' was edited, and no longer describes its Verilog. {again}")
        return design
