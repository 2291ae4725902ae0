"""A design for no model in particular: it has every unit, and fills its budget."""

from contextlib import suppress
from dataclasses import replace

from bitmill_hw import area, isa
from bitmill_hw.budget import DEFAULT_LUTS, DEFAULT_MEMORY_KIB, Budget, OverBudget
from bitmill_hw.design import Design
from bitmill_hw.frame import Array, Memory
from bitmill_hw.sizing.depths import Demand, allot
from bitmill_hw.units.affine import AffineUnit, Lookups, Shortcut
from bitmill_hw.units.bit_array import BitCore
from bitmill_hw.units.byte_array import ByteCore
from bitmill_hw.units.delta import Delta
from bitmill_hw.units.scaler import Borders, Scaler
from bitmill_hw.units.threshold import Thresholds
from bitmill_hw.units.transfer import Format, Transfers
from bitmill_hw.units.vector import VectorCore
from bitmill_hw.units.writer import Writer

_USUAL_ARRAYS = (
    "4x32x64",
    "2x64x64",
    "2x32x64",
    "1x64x64",
    "1x32x64",
    "1x32x32",
    "1x16x32",
    "1x8x32",
    "1x8x16",
    "1x4x16",
    "1x2x16",
)
_SHARES = {
    Memory.BIT_WEIGHTS: 0.4,
    Memory.BYTE_WEIGHTS: 0.12,
    Memory.VALUES: 0.15,
    Memory.CODES: 0.06,
    Memory.BYTES: 0.06,
    Memory.AFFINES: 0.05,
    Memory.THRESHOLDS: 0.05,
    Memory.BORDERS: 0.04,
    Memory.PROGRAM: 0.02,
}
"""Of the block RAM. Each of the other memories gets a hundredth."""
_LEAST_WORDS = 256


def every_unit(array: Array, channels: int, budget: Budget) -> Design:
    """Return a design that runs any model for which it has the memory.

    Its depths are all the least.
    """

    def formats(memory: str, *sizes: int) -> list[Format]:
        counts = {
            (bits, count) for bits in sizes for count in (1, min(channels, budget.bus_bits // bits))
        }
        return [Format(memory, *x) for x in counts]

    loads = [
        *formats("codes", 1, 2),
        *formats("bytes", 1, 2, 4, 8),
        *formats("values", 1, 2, 4, 8, 16),
    ]
    stores = [
        *formats("codes", 2),
        *formats("bytes", 8),
        *formats("values", 16),
        Format("values", 32, 1),
    ]
    width = array.lanes & -array.lanes
    return Design.model_validate(
        {
            "array": array,
            "family": budget.family,
            "bus_bits": budget.bus_bits,
            "channels": channels,
            "extent_bits": 11,
            "span_bits": 9 * (array.rows > 1),
            "rings": True,
            "depths": {
                x.key: _LEAST_WORDS for x in Memory if x not in (Memory.BACKING, Memory.BYTE_TAPS)
            },
            "backing": budget.backing,
            "bit_core": BitCore(
                groups=array.lanes // width, activation_bits=2, weight_bits=9, accumulator_bits=20
            ),
            "byte_core": ByteCore(
                columns=channels * max(1, array.columns // channels // 2),
                weight_bits=9,
                accumulator_bits=32,
            ),
            "vector_core": VectorCore(
                sums=True, weight_bits=9, accumulator_bits=32, maximum=True, picks=True
            ),
            "borders": Borders(bits=26, classes=7),
            "scaler": Scaler(bits=35, shift=17, saturates=True, halves=True),
            "affine": AffineUnit(multiplies=True),
            "shortcut": Shortcut(),
            "lookups": Lookups(),
            "thresholds": Thresholds(comparators=3, bits=32, code_bits=8, levels=510, pool_bits=8),
            "delta": Delta(bits=44),
            "writer": Writer(value_code_bits=8, decodes=True),
            "transfers": Transfers(loads=tuple(sorted(loads)), stores=tuple(sorted(stores))),
        }
    )


def _filled(array: Array, budget: Budget) -> Design:
    channels = min(
        array.columns & -array.columns, array.lanes & -array.lanes, max(1, array.columns // 8)
    )
    design = every_unit(array, 1 << channels.bit_length() - 1, budget)
    assert budget.memory_kib
    wishes = {}
    for memory, rams in isa.machine(design).rams.items():
        words = _SHARES.get(memory, 0.01) * budget.memory_kib * 8192 / sum(ram.bits for ram in rams)
        wishes[memory.key] = max(1, round(words / _LEAST_WORDS)) * _LEAST_WORDS
    # A tap's width follows from the depths.
    roomy = isa.machine(design.replace(depths=wishes))
    demands = {x: Demand(tuple(y), _LEAST_WORDS, wishes[x.key]) for x, y in roomy.rams.items()}
    memories = allot(design.fabric, demands, budget.blocks)
    design = design.replace(
        depths={x.key: y for x, y in memories.depths.items()},
        in_luts=tuple(sorted(x.key for x in memories.in_luts)),
    )
    if refusal := budget.refusal(array, area.estimate(design)):
        raise refusal
    return design


def general_purpose(array: Array | None, budget: Budget) -> Design:
    """Return a design for any model, with the given array, or the largest usual one that fits."""
    budget = replace(budget, memory_kib=budget.memory_kib or DEFAULT_MEMORY_KIB)
    if array:
        return _filled(array, budget)
    budget = replace(budget, luts=budget.luts or DEFAULT_LUTS)
    *larger, smallest = map(Array.parse, _USUAL_ARRAYS)
    for array in larger:
        with suppress(OverBudget):
            return _filled(array, budget)
    try:
        return _filled(smallest, budget)
    except OverBudget as refusal:
        advice = "Give --for MODEL, to leave out the units that it does not need"
        raise OverBudget(f"with every unit, {refusal.reason}. {advice}") from None
