"""The parameters in a design folder of release 0.1, and what they come to in today's core."""

from typing import Any

from pydantic import ConfigDict, Field

from bitmill.support.record import Record
from bitmill_hw.budget import Budget
from bitmill_hw.design import Design
from bitmill_hw.fabric import Family
from bitmill_hw.frame import MAX_WORDS, Array, Backing, BusBits, Memory
from bitmill_hw.sizing.general import every_unit

_LONGEST_EXTENT = 29
_CODE_BITS = 8


class DesignVersion1(Record):
    """The fields of its ``design.json`` that say which models it could run."""

    model_config = ConfigDict(extra="ignore")

    array: Array
    split: bool
    """Whether its rows shared one image. Otherwise each had its own."""
    family: Family
    bus_bits: BusBits
    backing: Backing | None
    units: int = Field(ge=1, le=256)
    accumulator_bits: int = Field(ge=1, le=40)
    code_bits: int = Field(ge=1, le=16)
    code_steps: int = Field(ge=1, le=1 << 16)
    comparators: int = Field(ge=1, le=16)
    affine: bool
    delta_bits: int = Field(ge=0, le=48)
    extent_bits: int = Field(ge=1, le=_LONGEST_EXTENT)
    pool_bits: int = Field(ge=0, le=16)
    activation_words: int = Field(ge=2, le=MAX_WORDS)
    weight_words: int = Field(ge=2, le=MAX_WORDS)
    parameter_words: int = Field(ge=2, le=MAX_WORDS)
    step_words: int = Field(ge=2, le=MAX_WORDS)
    program_words: int = Field(ge=64, le=MAX_WORDS)

    def depths(self, design: Design, word_bits: dict[Memory, int]) -> dict[Memory, float]:
        """Return the words with which each memory of a design holds as much as this one could."""
        weights = self.weight_words * self.array.columns * self.array.lanes
        # One memory held every tensor. Where there are affines, wide values took most of it.
        tensors = self.activation_words * self.array.lanes * (self.array.rows if self.split else 1)
        narrow = tensors / 4 if self.affine else tensors
        slots = self.parameter_words * self.units / design.channels
        bits = {
            Memory.CODES: narrow, Memory.BYTES: narrow, Memory.VALUES: tensors / 2,
            Memory.BIT_WEIGHTS: weights, Memory.BYTE_WEIGHTS: weights / 4,
            Memory.VECTOR_WEIGHTS: weights / 32,
        }  # fmt: skip
        words = {
            Memory.THRESHOLDS: slots * (1 if self.affine else 2), Memory.AFFINES: slots / 2,
            Memory.BORDERS: 2 * slots, Memory.PROGRAM: 2 * self.program_words,
        }  # fmt: skip
        return {
            x: bits[x] / width if x in bits else words.get(x, self.step_words)
            for x, width in word_bits.items()
        }

    def stand_ins(self, array: Array, budget: Budget) -> list[Design]:
        """Return designs with the units that did this one's work, then with ever fewer of them."""
        channels = min(array.columns & -array.columns, array.lanes & -array.lanes, self.units)
        full = every_unit(array, 1 << min(channels, 64).bit_length() - 1, budget)
        extent = min(self.extent_bits + 1, _LONGEST_EXTENT)
        planes = min(self.code_steps.bit_length(), _CODE_BITS)
        full = _changed(
            full.replace(extent_bits=extent, span_bits=extent * (array.rows > 1)),
            bit_core={"activation_bits": planes},
        )
        if self.affine and self.delta_bits:
            return [full]
        full = full.replace(delta=None, lookups=None)
        if self.affine:
            return [full]
        # A byte array sums codes where the old array summed values, which takes two more bits.
        sums = min(self.accumulator_bits + 2, 32)
        plain = _changed(
            full.replace(affine=None, shortcut=None),
            bit_core={"accumulator_bits": sums},
            byte_core={"accumulator_bits": sums, "weight_bits": _CODE_BITS},
            vector_core={"accumulator_bits": max(sums, 16), "picks": False},
            borders={"bits": sums},
            scaler={"bits": sums + 2, "shift": 2, "saturates": False, "halves": sums > 17},
            thresholds={
                "comparators": 1, "bits": sums + 1, "code_bits": min(self.code_bits, planes),
                "levels": 2 * self.code_steps, "pool_bits": min(2 * self.pool_bits, 8),
            },
        )  # fmt: skip
        no_vectors = _changed(
            plain.replace(vector_core=None),
            writer={"value_code_bits": 0, "decodes": False},
            transfers={"loads": tuple(x for x in plain.transfers.loads if x.memory != "values")},
        )
        return [plain, no_vectors, no_vectors.replace(borders=None)]


def _changed(design: Design, **units: dict[str, Any]) -> Design:
    return design.replace(**{x: getattr(design, x).model_copy(update=y) for x, y in units.items()})
