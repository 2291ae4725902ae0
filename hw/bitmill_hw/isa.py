"""Instruction and memory layouts, declared once for gateware, compiler and driver."""

from dataclasses import dataclass
from enum import Enum
from functools import cache

from amaranth import signed
from amaranth.lib import data

from bitmill.model.ops import MAX_PRE_SHIFT, MAX_SHIFT
from bitmill_hw.design import Design, ceil_div, index_bits


class Opcode(Enum):
    END = 0
    """Ends a sequence that comes from the input stream."""
    COMPUTE = 1
    LOAD = 2
    STORE = 3


class When(Enum):
    """The batches of a run in which a transfer happens."""

    ALWAYS = 0
    FIRST = 1
    NOT_LAST = 2


class Memory(Enum):
    ACTIVATIONS = 0
    WEIGHTS = 1
    PARAMETERS = 2
    STEPS = 3
    PROGRAM = 4


DEPTH_FIELDS = {
    Memory.ACTIVATIONS: "activation_words",
    Memory.WEIGHTS: "weight_words",
    Memory.PARAMETERS: "parameter_words",
    Memory.STEPS: "step_words",
    Memory.PROGRAM: "program_words",
}
"""The design parameter that sizes each memory."""


class Finish(Enum):
    """What the output units do with a sum."""

    THRESHOLD = 0
    BARE = 1
    """Subtract the first level, and write one `code_bits`-wide piece of the difference."""
    AFFINE = 2
    MEASURE = 3
    """Add up the affine's magnitudes, and write nothing."""
    TERNARIZE = 4


ENGINES = (Opcode.COMPUTE, Opcode.LOAD, Opcode.STORE)
"""They work side by side, each on one instruction at a time."""

HEADER = data.StructLayout({"opcode": Opcode, "when": When, "wait": len(ENGINES)})
"""An instruction's first word. It waits for its own engine to be idle, and for those in `wait`."""

STEP = data.StructLayout(
    {"activation_plane": 4, "weight_plane": 4, "pad": 1, "double": 1, "correction": 2}
)
"""One pair of bit planes. `correction` is that weight plane's share of the weights' offset."""

SOURCE_LOOPS = ("word", "kx", "ky", "read", "px", "py", "slice", "group", "ox", "oy")
"""Innermost first: the words of a tap, the kernel, plane pairs, the pool, tiles, positions."""
PRODUCT_LOOPS = ("term", "step", "pool", "slice", "group")
DRAIN_LOOPS = ("round", "column", "pool", "slice", "group")
REPEAT = "repeat"
"""Stands for the moment when a whole nest wraps round."""


@dataclass(frozen=True)
class Walk:
    """A value that follows a loop nest: when a loop moves on, the value adds that loop's jump."""

    name: str
    loops: tuple[str, ...]
    jumps: tuple[str, ...]
    """Each names the loops that share one jump. The other loops leave the value alone."""


SOURCE = Walk("source", SOURCE_LOOPS, SOURCE_LOOPS)
X = Walk("x", SOURCE_LOOPS, ("kx", "ky read", "px", "py slice group", "ox", "oy"))
Y = Walk("y", SOURCE_LOOPS, ("ky", "read px", "py", "slice group ox", "oy"))
WEIGHT = Walk("weight", PRODUCT_LOOPS, ("term", "step pool", "slice", "group", REPEAT))
PARAMETER = Walk("parameter", DRAIN_LOOPS, ("round column slice group", "pool", REPEAT))
TARGET = Walk("target", DRAIN_LOOPS, ("group", REPEAT))


def address_bits(design: Design, memory: Memory) -> int:
    return index_bits(depth(design, memory))


def depth(design: Design, memory: Memory) -> int:
    return int(getattr(design, DEPTH_FIELDS[memory]))


def weight_beats(design: Design) -> list[int]:
    """The bus words in each column group's part of a weight word."""
    return [design.beats(len(group) * design.array.lanes) for group in design.column_groups]


@cache
def word_beats(design: Design, memory: Memory) -> int:
    """The bus words that carry one word of a memory."""
    return {
        Memory.ACTIVATIONS: design.beats(design.word_bits),
        Memory.WEIGHTS: sum(weight_beats(design)),
        Memory.PARAMETERS: design.beats(design.units * parameter(design).size),
    }.get(memory, 1)


def comparator(design: Design) -> data.StructLayout:
    """It counts a value that reaches `level` or, if `falling`, one that does not."""
    return data.StructLayout({"level": design.value_bits, "falling": 1})


def threshold_entry(design: Design) -> data.StructLayout:
    return data.StructLayout(
        {
            "base": min(design.code_bits, 8),
            "comparators": data.ArrayLayout(comparator(design), design.comparators),
        }
    )


def affine_entry(design: Design) -> data.StructLayout:
    """The model's affine on twice the array's value. A channel that is not `live` gives code 0."""
    return data.StructLayout(
        {
            "offset": signed(max(35, design.value_bits + 3)),
            "pre_shift": range(MAX_PRE_SHIFT + 3),
            "positive": signed(16),
            "negative": signed(16),
            "bias": signed(31),
            "live": 1,
        }
    )


@cache
def parameter(design: Design) -> data.StructLayout:
    """One channel's share of a parameter word."""
    entries = {"threshold": threshold_entry(design)}
    if design.affine:
        entries["affine"] = affine_entry(design)
    return data.StructLayout({"minimum": 1, "entry": data.UnionLayout(entries)})


@cache
def transfer(design: Design) -> data.StructLayout:
    """What follows LOAD or STORE: whole words, between a memory and a stream or the backing store.

    Only activations can be stored. A STORE that `ends` marks the last beat of a run.
    """
    width = max(address_bits(design, memory) for memory in Memory)
    fields = {"memory": Memory, "address": width, "last_word": width, "ends": 1}
    if design.backing:
        fields |= {"backed": 1, "beats": backing_range(design)}
    return data.StructLayout(fields)


def backing_range(design: Design) -> data.StructLayout:
    """Addresses of beats in the backing store."""
    return data.StructLayout(dict.fromkeys(("first", "last"), index_bits(design.program_limit)))


def operands(design: Design, opcode: Opcode) -> data.StructLayout:
    return compute(design) if opcode == Opcode.COMPUTE else transfer(design)


@cache
def instruction_words(design: Design, opcode: Opcode) -> int:
    return 1 + design.beats(operands(design, opcode).size)


def _counts(design: Design) -> data.StructLayout:
    """Each loop's iterations, less one."""
    extent, weights = design.extent_bits, address_bits(design, Memory.WEIGHTS)
    rounds = ceil_div(2 * design.code_steps, design.comparators)
    return data.StructLayout(
        {
            **dict.fromkeys(("kx", "ky", "ox", "oy"), extent),
            **dict.fromkeys(("px", "py"), design.pool_bits),
            **dict.fromkeys(("read", "step"), address_bits(design, Memory.STEPS)),
            "word": min(weights, address_bits(design, Memory.ACTIVATIONS)),
            "term": max(weights, 2 * extent),
            "pool": 2 * design.pool_bits,
            "slice": index_bits(design.array.slices),
            "group": address_bits(design, Memory.PARAMETERS),
            "round": index_bits(rounds),
        }
    )


@cache
def compute(design: Design) -> data.StructLayout:
    """What follows COMPUTE: one loop nest of sums, and what becomes of them."""
    activations = address_bits(design, Memory.ACTIVATIONS)
    widths = {
        SOURCE: activations + design.pixel_shift,
        X: design.extent_bits,
        Y: design.extent_bits + design.split,
        WEIGHT: address_bits(design, Memory.WEIGHTS),
        PARAMETER: address_bits(design, Memory.PARAMETERS),
        TARGET: activations,
    }
    counts = _counts(design)
    gap = index_bits((design.drain << counts["round"].width) + design.code_bits)
    fields = {
        "counts": counts,
        **{
            walk.name: data.StructLayout(
                {"start": width, "jumps": data.ArrayLayout(width, len(walk.jumps))}
            )
            for walk, width in widths.items()
        },
        "width": design.extent_bits,
        "height": design.extent_bits,
        "last_lanes": range(design.array.lanes + 1),
        "steps": address_bits(design, Memory.STEPS),
        "gap": gap,
        "pool_gap": gap if design.pool_bits else 0,
        "skip_outside": 1,
        "finish": Finish,
        "piece": range(design.value_bits // design.code_bits + 1),
        "last_plane": index_bits(design.code_bits),
        "first_slice": index_bits(design.array.slices),
    }
    if design.split:
        fields |= {
            "row_heights": data.ArrayLayout(signed(widths[Y]), design.strips),
            "wraps": data.ArrayLayout(widths[SOURCE], 2),
            "first_row": range(design.strips),
        }
    if design.packer:
        fields |= {"packed": 1, "pad_pixel": design.packer.pixel_bits}
    if design.affine:
        fields |= dict.fromkeys(("low", "high"), signed(design.result_bits))
        fields |= {"shift": range(MAX_SHIFT + 1), "code_offset": design.code_bits}
    if design.delta_bits:
        fields |= {"clear_sum": 1, "delta_multiplier": 15, "delta_shift": 6}
    return data.StructLayout(fields)
