"""What the finisher does for a step: its tables, its instruction fields, and the units it needs."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.model import ACCUMULATOR, WIDE, Lookup, Ternarize, Threshold
from bitmill_hw import isa
from bitmill_hw.compiler import windows
from bitmill_hw.compiler.kernels import Bits, Kernel
from bitmill_hw.compiler.packing import bits_of, columns_to_bits, signed_bits
from bitmill_hw.fabric import ceil_div
from bitmill_hw.frame import Memory
from bitmill_hw.units.affine import LOOKUP_WORDS, AffineUnit, Lookups, Shortcut
from bitmill_hw.units.delta import Delta
from bitmill_hw.units.scaler import Borders, Scaler
from bitmill_hw.units.threshold import Thresholds
from bitmill_hw.units.unit import Unit
from bitmill_hw.units.vector import VALUE_BITS
from bitmill_hw.units.writer import Quantizer, Writer

_DIP_STEPS = 3


class Finish:
    """Only its tables depend on a model's numbers, so a design also holds the model retrained."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.step, self.design = kernel, kernel.step, kernel.design
        step, op = self.step, self.step.quantize
        self.threshold = op if isinstance(op, Threshold) else None
        self.slots = ceil_div(step.channels, self.design.channels)
        self.narrow = any(memory != Memory.VALUES for memory in step.destinations)
        self.looks_up = isinstance(op, Lookup)
        self.coded = self.looks_up or (self.narrow and op is None)
        """Whether the value that comes to the quantizer is made a code on the way."""
        self.value = step.value_type
        self.halves = op is None and step.result.halves > 1
        raw = self.threshold is not None and self.value.encoding == ACCUMULATOR
        self._centre = (self.value.low + self.value.high + 1) // 2 if raw else 0
        # Wider thresholds cost less than a shifter, where a channel has only one.
        unshifted = raw and self.threshold and self.threshold.encoding.count == 2
        self._kept_scale = kernel.shift if unshifted else 0

    @property
    def rounds(self) -> int:
        if self.threshold and self.design.thresholds:
            return ceil_div(self.threshold.levels.shape[1], self.design.thresholds.comparators)
        return 1 + self.halves

    @property
    def most_levels(self) -> int:
        """The most levels that it may need.

        After a retraining, a staircase may turn, and take each step twice.
        """
        assert self.threshold
        return max(self.threshold.levels.shape[1], 2 * (self.threshold.encoding.count - 1))

    @property
    def reserved_levels(self) -> int:
        """Those that need room on chip. A staircase of many even steps comes from a straight line,
        which no retraining bends, so it is given room only for a dip."""
        assert self.threshold
        if not self.step.has_even_steps:
            return self.most_levels
        return min(self.most_levels, self.threshold.levels.shape[1] + _DIP_STEPS)

    @property
    def pool(self) -> int:
        return len(self.step.rows[0].pool) * len(self.step.columns[0].pool)

    @cached_property
    def classes(self) -> tuple[Any, Any] | None:
        """The border classes of each axis, if it needs border constants."""
        if not self.kernel.missing:
            return None
        (rows,), (columns,), source = self.step.rows, self.step.columns, self.step.source
        return windows.border_classes(rows, source.height), windows.border_classes(
            columns, source.width
        )

    def slot_words(self) -> dict[Memory, int]:
        """Return the words that each slot takes in the tables that follow the channels."""
        words = {Memory.AFFINES: 1}
        if self.threshold:
            words[Memory.THRESHOLDS] = self.rounds
        if self.classes:
            words[Memory.BORDERS] = self.pool * math.prod(len(kinds) for _, kinds in self.classes)
        return words

    def needs(self) -> dict[str, Unit]:
        step, scale, op = self.step, self.kernel.shift, self.step.quantize
        low, high, shift = step.sums.low, step.sums.high, 0
        if affine := step.affine:
            # Room for any offset that lies within the sums, and any shift that they could need.
            shift = max(
                int(affine.pre_shift.max()), (max(0, high - low - 1) // WIDE.high).bit_length()
            )
            reach = high - low + (1 << shift)
            low, high = (
                min(-reach, low + int(affine.offset.min())),
                max(reach, high + int(affine.offset.max())),
            )
        elif self.coded:
            shift, low, high = self.value.encoding.step - 1, 0, high - self.value.encoding.low
        bits = signed_bits(low - self._centre, high - self._centre) + scale
        result_bits = step.result.type.encoding.bits
        needs: dict[str, Unit] = {
            "scaler": Scaler.model_construct(
                bits=max(2, bits),
                shift=scale + shift - self._kept_scale,
                saturates=self._saturates,
                halves=self.halves,
            ),
            "writer": Writer.model_construct(
                value_code_bits=result_bits
                * (self.narrow and not isinstance(op, Threshold | Ternarize)),
                decodes=self._decodes,
            ),
        }
        if affine or step.multiply:
            needs["affine"] = AffineUnit.model_construct(multiplies=step.multiply is not None)
        if step.add:
            needs["shortcut"] = Shortcut.model_construct()
        if self.looks_up:
            needs["lookups"] = Lookups.model_construct()
        if isinstance(op, Ternarize):
            needs["delta"] = Delta.model_construct(bits=(step.source.type.size << 15).bit_length())
        if self.threshold:
            needs["thresholds"] = Thresholds.model_construct(
                comparators=1,
                bits=signed_bits(self.value.low - self._centre, self.value.high - self._centre)
                + self._kept_scale,
                code_bits=result_bits,
                levels=self.most_levels,
                pool_bits=(self.pool - 1).bit_length(),
            )
        if self.classes and step.filters:
            above, beside = (
                max(sum(x) for kind in kinds for x in kind) for _, kinds in self.classes
            )
            _, channels, height, width = step.filters.shape
            taps = height * width - (height - above) * (width - beside)
            encoding = step.filters.encoding
            most = (
                abs(self.kernel.missing) * taps * channels * max(-encoding.low, encoding.high)
                << scale
            )
            classes = max(len(kinds) for _, kinds in self.classes)
            needs["borders"] = Borders.model_construct(
                bits=signed_bits(-most, most), classes=classes
            )
        return needs

    @property
    def _saturates(self) -> bool:
        """Whether its values have 16 bits after the scaler, and thresholds must see no more."""
        return bool(self.step.affine or self.step.other)

    @property
    def _decodes(self) -> bool:
        return Memory.VALUES in self.step.destinations and isinstance(
            self.step.quantize, Threshold | Ternarize
        )

    def fields(self) -> dict[str, Any]:
        """Return the fields that are the same in all of the step's instructions."""
        step, op, encoding = self.step, self.step.quantize, self.step.result.type.encoding
        scaling = step.affine or step.multiply
        moved = self.value.encoding.low * (self.coded and step.affine is not None)
        whole = {"low": WIDE.low, "high": WIDE.high}
        ternarizes = isinstance(op, Ternarize)
        return {
            "saturate": self._saturates,
            "halves": self.halves,
            "shift": ceil_div(scaling.shift, self._shift_step) if scaling else 0,
            "limits": {"low": scaling.low - moved, "high": scaling.high - moved}
            if scaling
            else whole,
            "multiply": step.multiply is not None,
            "add": step.add is not None,
            "sum_limits": {"low": step.add.low, "high": step.add.high} if step.add else whole,
            "reads_other": step.other is not None,
            "look_up": self.looks_up,
            "bordered": self.classes is not None,
            "classes": self.slot_words().get(Memory.BORDERS, 0) // self.pool,
            "measure": step.measures,
            "delta_multiplier": op.multiplier if isinstance(op, Ternarize) else 0,
            "delta_shift": op.shift if isinstance(op, Ternarize) else 0,
            "quantizer": Quantizer.THRESHOLDS
            if self.threshold
            else Quantizer.DELTA
            if ternarizes
            else Quantizer.NONE,
            "writes": {memory.key: 1 for _, memory in step.writes},
            "decode": self._decodes,
            "odd": encoding.step == 2,
            "low": encoding.low >> encoding.step - 1,
        }

    @property
    def _shift_step(self) -> int:
        return self.design.affine.shift_step(self.design) if self.design.affine else 1

    def _by_slot(self, bits: Bits) -> Bits:
        """Return ``[slot, …, bit]`` from ``[channel, …, bit]``, with a slot's channels side by
        side.
        """
        slot, middle = self.design.channels, bits.shape[1:-1]
        padded = np.zeros((self.slots * slot, *bits.shape[1:]), np.uint8)
        padded[: len(bits)] = bits
        return np.moveaxis(padded.reshape(self.slots, slot, *bits.shape[1:]), 1, -2).reshape(
            self.slots, *middle, -1
        )

    def affines(self) -> list[Bits]:
        step, scale, encoding = self.step, self.kernel.shift, self.value.encoding
        ones = np.ones(step.channels, np.int64)
        offset, shift, slopes, bias = -self._centre * ones, 0 * ones, [ones, ones], 0 * ones
        if op := step.affine:
            offset, shift = op.offset.astype(np.int64), op.pre_shift.astype(np.int64)
            spare = -op.shift % self._shift_step
            slopes = [slope.astype(np.int64) << spare for slope in (op.positive, op.negative)]
            bias = (
                op.bias.astype(np.int64) + op.half - (encoding.low * self.coded << op.shift)
                << spare
            )
        elif step.multiply:
            bias += step.multiply.half
        elif self.coded:
            offset, shift = -encoding.low * ones, shift + encoding.step - 1
        values = {
            "scaler": {
                "offset": self.kernel.offset() + (offset << scale),
                "shift": shift + scale - self._kept_scale,
            },
            "slopes": {"positive": slopes[0], "negative": slopes[1]},
            "bias": {"bias": bias},
        }
        entries = isa.machine(self.design).finisher.entries
        return [
            self._by_slot(columns_to_bits(layout, values[name])) for name, layout in entries.items()
        ]

    def thresholds(self) -> list[Bits]:
        op, unit = self.threshold, self.design.thresholds
        assert op and unit
        spare = ((0, 0), (0, self.rounds * unit.comparators - op.levels.shape[1]))
        levels, steps = np.pad(op.levels.astype(np.int64), spare), np.pad(op.steps, spare)
        low, high = self.value.low, self.value.high
        # A level that every value reaches joins the base. Such a comparator must then never fire.
        fixed = (steps == 0) | (levels <= low) | (levels > high)
        base = op.base + (steps * (levels <= low)).sum(axis=1) - (~fixed & (steps < 0)).sum(axis=1)
        shape = len(base), self.rounds, unit.comparators
        levels = (np.where(fixed, low, levels) - self._centre << self._kept_scale).reshape(shape)
        falling = (fixed | (steps < 0)).reshape(shape)
        minimum = (
            np.zeros(len(base))
            if self.pool == 1 or self.step.minimum is None
            else self.step.minimum
        )
        values = {
            "minimum": np.broadcast_to(minimum[:, None], shape[:2]),
            "base": np.broadcast_to(base[:, None], shape[:2]),
            "comparators": [
                {"level": levels[..., k], "falling": falling[..., k]} for k in range(shape[2])
            ],
        }
        return [
            self._by_slot(columns_to_bits(unit.entry(), values)).reshape(
                self.slots * self.rounds, -1
            )
        ]

    def borders(self) -> list[Bits]:
        """Return the border terms, as
        ``[tile][position in the pool][slot][class in y][class in x]``.
        """
        assert self.classes and self.step.filters and self.design.borders
        rows, columns = (np.array(kinds) for _, kinds in self.classes)
        outside = rows[:, :, None, None, :, None] | columns[None, None, :, :, None, :]
        taps = self.step.filters.values().sum(axis=1, dtype=np.int64)
        missing = np.einsum("fij,apbqij->fpqab", taps, outside) * self.kernel.missing
        missing = missing.reshape(len(taps), self.pool, -1) << self.kernel.shift
        words = self._by_slot(bits_of(missing, self.design.borders.bits))
        size = self.kernel.tile // self.design.channels
        tiles = (words[start : start + size].swapaxes(0, 1) for start in range(0, self.slots, size))
        return [np.concatenate([tile.reshape(-1, words.shape[-1]) for tile in tiles])]

    def lookups(self) -> list[Bits]:
        op = self.step.quantize
        assert isinstance(op, Lookup)
        table: NDArray[Any] = op.table.astype(np.int64)
        table = (table - op.encoding.low) // op.encoding.step if self.narrow else table
        return [bits_of(np.resize(table, LOOKUP_WORDS), VALUE_BITS)]
