"""An accelerator's parameters: a plain value, apart from the hardware that it builds."""

import hashlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import pydantic
from pydantic import Field, model_validator

from bitmill.errors import BitmillError
from bitmill.support.arguments import checked
from bitmill.support.record import Record, first_problem, require
from bitmill_hw.fabric import Family
from bitmill_hw.frame import MAX_WORDS, TENSOR_MEMORIES, Array, Backing, BusBits, Frame, Memory
from bitmill_hw.naming import DEFAULT_NAME, NAME_PATTERN, renamed
from bitmill_hw.units.affine import AffineUnit, Lookups, Shortcut
from bitmill_hw.units.bit_array import BitCore
from bitmill_hw.units.byte_array import ByteCore
from bitmill_hw.units.core import Core
from bitmill_hw.units.delta import Delta
from bitmill_hw.units.scaler import Borders, Scaler
from bitmill_hw.units.threshold import Thresholds
from bitmill_hw.units.transfer import Transfers
from bitmill_hw.units.unit import Unit
from bitmill_hw.units.vector import VectorCore
from bitmill_hw.units.writer import Writer

__all__ = ["Array", "Backing", "BusBits", "Design", "Family"]

FORMAT_VERSION = 2
"""Of ``design.json``. It also covers the instruction and register layouts."""
DESIGN_FILE = "design.json"
VERILOG_FILE = "bitmill_accelerator.v"
_AGAIN = "Make the design again with `bitmill generate`."


def carry_over_advice(folder: str | Path) -> str:
    command = shlex.join(["bitmill", "generate", "--from", str(folder), "-o", "NEW"])
    return f"Carry it over, with --for MODEL for each model that it must run at speed: {command}"


def read_stored(folder: str | Path, kinds: Mapping[int, type[Record]]) -> tuple[Any, Any]:
    """Read a folder's parameters, as the one of `kinds` for their version, and their hash."""
    path = Path(folder, DESIGN_FILE)
    if not path.is_file():
        raise BitmillError(
            f"'{folder}' is not a design folder: it has no {DESIGN_FILE}. "
            "Make one with `bitmill generate`."
        )
    try:
        stored = dict(json.loads(path.read_bytes()))
        version, stated_hash = stored.pop("version"), stored.pop("hash")
        if type(version) is not int or version < 1:
            raise ValueError(f"its version is {version!r}, which is not a positive number")
        if version > FORMAT_VERSION:
            raise BitmillError(
                f"'{path}' has format version {version}, and this bitmill reads up to version "
                f"{FORMAT_VERSION}. Upgrade bitmill."
            )
        if version not in kinds:
            raise BitmillError(
                f"'{folder}' holds the accelerator of an earlier bitmill (format version "
                f"{version}), which has other instructions.\n{carry_over_advice(folder)}"
            )
        return kinds[version].model_validate(stored), stated_hash
    except pydantic.ValidationError as error:
        raise BitmillError(f"'{path}' is damaged: {first_problem(error)}. {_AGAIN}") from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BitmillError(f"'{path}' is not a design description ({error}). {_AGAIN}") from None


class Design(Frame):
    """Everything that shapes the Verilog: a frame, and the units that are built into it."""

    bit_core: BitCore | None = None
    byte_core: ByteCore | None = None
    vector_core: VectorCore | None = None
    borders: Borders | None = None
    scaler: Scaler
    affine: AffineUnit | None = None
    shortcut: Shortcut | None = None
    lookups: Lookups | None = None
    thresholds: Thresholds | None = None
    delta: Delta | None = None
    writer: Writer = Writer()
    transfers: Transfers
    name: str = Field(default=DEFAULT_NAME, pattern=NAME_PATTERN, exclude=True)
    """What its Verilog modules, files and C names begin with. The hash leaves it out."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.cores, "it has no core")
        if self.bit_core:
            lanes, rest = divmod(self.array.lanes, self.bit_core.groups)
            require(not rest and lanes.bit_count() == 1, "a group's lanes must be a power of two")
            require(lanes >= self.channels, "a group must have a lane for each channel of a slot")
            require(self.array.columns % self.channels == 0, "the columns must make whole slots")
        if byte := self.byte_core:
            require(byte.columns % self.channels == 0, "the byte columns must make whole slots")
            require(byte.lanes <= self.channels, "a byte cell takes at most a slot's channels")
            require(not byte.paired or self.channels > 1, "paired cells need two channels a slot")
            require(not byte.concurrent or self.cores[1:], "a lone core needs no second engine")
        require(self.fabric.lut_ram_bits or not self.in_luts, "an iCE40's LUTs cannot be RAM")
        names = {memory.key for memory in Memory if memory != Memory.BACKING}
        require(names >= {*self.depths, *self.in_luts}, "it names a memory that no design has")
        require(all(2 <= x <= MAX_WORDS for x in self.depths.values()), "a depth is out of range")
        tensors = {memory.key for memory in TENSOR_MEMORIES} & self.depths.keys()
        formats = (*self.transfers.loads, *self.transfers.stores)
        require(all(x.memory in tensors for x in formats), "a format is for a memory that it lacks")
        require(self.depth(Memory.PROGRAM) >= 64, "the program memory needs 64 words")
        return self

    @property
    def units(self) -> dict[str, Unit]:
        """Those that are present, by the names of their fields."""
        return {name: value for name, value in self if isinstance(value, Unit)}

    @property
    def cores(self) -> tuple[Core, ...]:
        return tuple(x for x in (self.bit_core, self.byte_core, self.vector_core) if x)

    @property
    def core_sizes(self) -> dict[str, str]:
        """The size of each compute unit that is present, by its title."""
        sizes = {}
        if self.bit_core:
            sizes[self.bit_core.title] = str(self.array)
        if byte := self.byte_core:
            sizes[byte.title] = f"{self.rows}x{byte.columns}x{byte.lanes}"
        if self.vector_core:
            sizes[self.vector_core.title] = f"{self.rows}x{self.channels}"
        return sizes

    @property
    def label(self) -> str:
        """Names the design in a report, by its main compute unit."""
        title, size = next(iter(self.core_sizes.items()))
        return f"{'Array' if self.bit_core else title.capitalize()} {size}"

    @property
    def verilog_file(self) -> str:
        return renamed(VERILOG_FILE, self.name)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @property
    def hash(self) -> int:
        """The 32 bits that the hardware reports, so that a driver knows what it talks to."""
        text = json.dumps([FORMAT_VERSION, self.model_dump()], sort_keys=True)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])

    def replace(self, **fields: Any) -> Self:
        """Return a checked copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in Design.model_fields} | fields)

    def to_json(self) -> str:
        """Return the text of ``design.json``."""
        stored = {"version": FORMAT_VERSION, "hash": f"{self.hash:08x}", **self.model_dump()}
        stored |= {"name": self.name} if self.name != DEFAULT_NAME else {}
        return json.dumps(stored, indent=2) + "\n"

    @classmethod
    @checked
    def load(cls, folder: str | Path) -> Self:
        """Read the parameters in a folder that `generate` wrote."""
        design: Self
        design, stated_hash = read_stored(folder, {FORMAT_VERSION: cls})
        if stated_hash != f"{design.hash:08x}":
            raise BitmillError(
                f"'{Path(folder, DESIGN_FILE)}' was edited, and no longer describes its Verilog. "
                + _AGAIN
            )
        return design
