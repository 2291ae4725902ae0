"""What the three cores share. A core sums products of a tensor's windows and a table of weights."""

from collections.abc import Callable
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from amaranth import Module, Shape, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out
from pydantic import Field

from bitmill_hw.frame import Frame, Memory
from bitmill_hw.units.memory import fill_layout
from bitmill_hw.units.unit import Unit

CONTROL = data.StructLayout(
    {"valid": 1, "keep": 1, "double": 1, "last": 1, "heavy": 1, "correction": 2}
)
"""A valid term adds to the sum so far (`keep`), to twice that (`double`), or to zero. `last` ends a
tile, and also comes alone before an instruction's first. Only the bit array doubles, and takes a
`correction`; to the others, `double` means `keep`. A `heavy` term is not of the lowest planes."""

LOW_BITS = 2


class Combine(Enum):
    """What the vector unit does with a window."""

    SUM = 0
    WEIGH = 1
    MAXIMUM = 2
    PICK = 3
    """Term k gives the k-th channel of the slot, from the channel that its tap names."""


class Storage(NamedTuple):
    """How a core's RAM holds tensors, and what the core takes from each word."""

    memory: Memory
    bits: int
    """Of an element."""
    slots: int
    """In a word."""
    groups: int
    """Copies of the RAM, each of which reads a tap of its own."""
    pieces: tuple[tuple[range, ...], ...]
    """For each choice of plane or piece, the bits of a word that the core takes."""

    @property
    def piece_bits(self) -> int:
        return sum(map(len, self.pieces[0]))


class Core(Unit):
    weights: ClassVar[Memory]
    wants: ClassVar[dict[str, str]] = {"low_bits": "sums that keep {} low bits"}

    low_bits: int = Field(default=LOW_BITS, ge=0, le=LOW_BITS)
    """The finisher takes twice each sum, with only so many of its two lowest bits. The others are
    the same for every pixel, so dropping them here may save a shifter in each lane."""

    def storage(self, frame: Frame) -> Storage:
        raise NotImplementedError

    def slots(self, frame: Frame) -> int:
        """Return the finisher's slots in one tile."""
        raise NotImplementedError

    def steps(self, frame: Frame) -> tuple[int, int]:
        """Return the most activation planes, and weight words, that one term is visited with."""
        return 1, 1

    def sum_shape(self) -> Shape:
        raise NotImplementedError

    def ready(self, frame: Frame) -> int:
        """Return the cycles from a tile's last operands to when its first slot can be asked for."""
        raise NotImplementedError

    def drained(self, frame: Frame) -> int:
        """Return the cycles from asking for a slot to its sums."""
        raise NotImplementedError

    def array(self, frame: Frame) -> wiring.Component:
        """Return its gateware, which has the `ports` below."""
        raise NotImplementedError

    def ports(self, frame: Frame) -> dict[str, Any]:
        """Return an array's ports.

        `control`, `weight_address` and `operands` come together, with no back-pressure. A tile can
        be drained from `ready` cycles after its last operands until that long after the next's.
        """
        storage, sections = self.storage(frame), self.tables(frame).get(self.weights)
        weighted = sections and {
            "fill": In(fill_layout(frame, self.weights, sections)),
            "weight_address": In(frame.address_bits(self.weights)),
        }
        return {
            "control": In(CONTROL),
            "operands": In(data.ArrayLayout(storage.groups * storage.piece_bits, frame.rows)),
            "slot": In(range(self.slots(frame))),
            "sums": Out(lane_layout(frame, self.sum_shape())),
            **(weighted or {}),
        }


def running_total(m: Module, shape: Any, control: Any, add: Callable[[Signal], Value]) -> Signal:
    """Return each tile's total, from the cycle after its last term.

    `add` gives a sum with the next term.

    The sum is cleared through its flip-flops' own reset, so no gates lie before the adder.
    """
    total, following = Signal(shape, reset_less=True, name="sum"), Signal(shape, name="following")
    held = Signal.like(total, name="held")
    m.d.comb += following.eq(add(total))
    with m.If(control.valid):
        m.d.sync += total.eq(following)
    with m.If(control.last):
        m.d.sync += [total.eq(0), held.eq(following)]
    return held


def lane_layout(frame: Frame, shape: Any) -> data.ArrayLayout:
    """Return a value for each of the finisher's lanes, as ``[row][channel]``."""
    return data.ArrayLayout(data.ArrayLayout(shape, frame.channels), frame.rows)


def column_groups(columns: int, slots: int) -> list[range]:
    """Columns that share an activation register and a weight memory.

    Column ``channel * slots + slot`` drains through one lane, so a group has whole lanes.
    """
    size = slots * max(1, _COLUMNS_PER_REGISTER // slots)
    return [range(start, min(start + size, columns)) for start in range(0, columns, size)]


_COLUMNS_PER_REGISTER = 16
