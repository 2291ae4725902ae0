"""A step on its core: tiles, terms and weights, and how the core's sum relates to the model's."""

import math
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.model import BIPOLAR, Encoding
from bitmill_hw.compiler import windows
from bitmill_hw.compiler.packing import bits_of, signed_bits
from bitmill_hw.compiler.steps import Run, Step
from bitmill_hw.design import Design
from bitmill_hw.fabric import ceil_div
from bitmill_hw.frame import Memory
from bitmill_hw.units.bit_array import BitCore
from bitmill_hw.units.byte_array import ByteCore
from bitmill_hw.units.core import LOW_BITS, Combine, Core
from bitmill_hw.units.vector import VALUE_BITS, VectorCore

Bits = NDArray[np.uint8]


_CORRECTIONS = {
    "unsigned": (0, 0),
    "signed": (0, 2),
    "ternary": (0, 1),
    "bipolar": (1, 1),
    "odd": (1, 1),
}
"""A digit for each lower weight plane, and one for the top plane, that spell twice the offset."""


class Tap(NamedTuple):
    """What one group of lanes reads for one term. With a `part` of 0 it reads nothing."""

    y: int
    x: int
    word: int
    part: int


class Kernel:
    """Twice the core's sum is ``(sum << scale) − constant``, where `sum` is the model's."""

    unit: str
    """The core's field in a design."""
    tile: int
    """The channels of a tile."""
    scale = 1
    planes = (1, 1)
    """How many activation planes, and weight words, each term is visited with."""
    own_taps = False
    """Whether each tile has its own taps."""
    padding = 0
    """The value that the core reads outside the image."""
    pad_code = 0
    corrections = (0, 0)

    def __init__(self, step: Step, design: Design) -> None:
        self.step, self.design = step, design

    @property
    def tiles(self) -> int:
        return ceil_div(self.step.channels, self.tile)

    @property
    def low_bits(self) -> int:
        """Those that the core must keep."""
        return LOW_BITS - self.scale

    @property
    def shift(self) -> int:
        """The finisher is given ``(sum << shift) − offset``."""
        core = getattr(self.design, self.unit)
        return max(0, core.low_bits - self.low_bits) if core else 0

    def offset(self) -> NDArray[np.int64]:
        return -(-self.constant() >> self.scale - self.shift)

    def terms(self, rows: Run, columns: Run) -> int:
        raise NotImplementedError

    def taps(self, rows: Run, columns: Run, tile: int) -> list[Tap]:
        """Return the taps of every term, and within it of every group, from the window's start."""
        raise NotImplementedError

    def weight_words(self, rows: Run, columns: Run) -> int:
        """Return the words of weights that one tile has."""
        return self.terms(rows, columns) * self.planes[1]

    def weights(self, rows: Run, columns: Run) -> list[Bits]:
        """Return each section of the weight memory, as ``[word, bit]``."""
        raise NotImplementedError

    def constant(self) -> NDArray[np.int64]:
        raise NotImplementedError

    def needs(self) -> Core:
        raise NotImplementedError

    @property
    def missing(self) -> int:
        """What a tap outside the image should read, less what it does. 0 if none lies outside."""
        step = self.step
        runs = zip((*step.rows, *step.columns), step.source.type.shape[1:], strict=False)
        padded = step.filters and any(windows.overhangs(*axis) for axis in runs)
        return step.filters.pad_value - self.padding if padded and step.filters else 0


class _Dense(Kernel):
    """A convolution on an array, which takes `width` channels of a tap from each word."""

    width: int
    groups = 1

    def __init__(self, step: Step, design: Design) -> None:
        super().__init__(step, design)
        assert step.filters
        self.filters, self.activations = step.filters, step.source.type.encoding
        self.own_taps = self.filters.groups > 1
        self.padding = self.activations.low

    def _words(self, tile: int) -> range:
        """Return the words of a pixel that a tile's filters read."""
        count, channels = self.filters.shape[:2]
        size = count // self.filters.groups
        first, last = tile * self.tile // size, (min(count, (tile + 1) * self.tile) - 1) // size
        return range(first * channels // self.width, ceil_div((last + 1) * channels, self.width))

    @cached_property
    def _most_words(self) -> int:
        return max(len(self._words(tile)) for tile in range(self.tiles if self.own_taps else 1))

    def terms(self, rows: Run, columns: Run) -> int:
        return ceil_div(len(rows.taps) * len(columns.taps) * self._most_words, self.groups)

    def taps(self, rows: Run, columns: Run, tile: int) -> list[Tap]:
        channels, slot = self.step.source.type.channels, self.design.channels
        taps = [
            Tap(y, x, word, ceil_div(min(self.width, channels - word * self.width), slot))
            for y, x, word in product(rows.taps, columns.taps, self._words(tile))
        ]
        return taps + [Tap(0, 0, 0, 0)] * (self.terms(rows, columns) * self.groups - len(taps))

    def _lanes(self, spare: int) -> NDArray[np.int16]:
        """Return the weights as ``[tile, filter, term, lane]``.

        Lanes that read no channel get `spare`.
        """
        count, channels, *kernel = self.filters.shape
        values = np.moveaxis(self.filters.values(), 1, 3).reshape(count, -1, channels)
        terms, size = self.terms(*self.step.rows, *self.step.columns), count // self.filters.groups
        laid = np.full((self.tiles, self.tile, terms * self.groups * self.width), spare, np.int16)
        for tile, target in enumerate(laid):
            words, filters = self._words(tile), range(count)[tile * self.tile :][: self.tile]
            window = np.full(
                (len(filters), math.prod(kernel), len(words) * self.width), spare, np.int16
            )
            for group in range(filters[0] // size, filters[-1] // size + 1):
                ours = slice(max(group * size, filters[0]), min((group + 1) * size, filters.stop))
                start = group * channels - words.start * self.width
                window[
                    ours.start - filters[0] : ours.stop - filters[0], :, start : start + channels
                ] = values[ours]
            target[: len(filters), : window[0].size] = window.reshape(len(filters), -1)
        return laid.reshape(self.tiles, self.tile, terms, -1)

    def _at_lowest_codes(self) -> NDArray[np.int64]:
        totals = self.filters.values().sum(axis=(1, 2, 3), dtype=np.int64)
        return np.asarray(self.activations.low * totals << self.scale)

    def _by_lane(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Reorder a tile's filters as ``[channel of a slot][slot]``, which is how columns drain."""
        tiles, _, *rest = weights.shape
        return (
            weights.reshape(tiles, -1, self.design.channels, *rest)
            .swapaxes(1, 2)
            .reshape(weights.shape)
        )


class BitKernel(_Dense):
    """Operands are offset binary, ``value = low + step * code``, and are taken plane by plane."""

    unit = "bit_core"

    def __init__(self, step: Step, design: Design) -> None:
        super().__init__(step, design)
        self.groups = design.bit_core.groups if design.bit_core else 1
        self.tile, self.width = design.array.columns, design.array.lanes // self.groups
        encoding = self.filters.encoding
        if self.own_taps and encoding.step == 2:
            # A filter's weights for other groups' channels are 0, which an odd grid lacks.
            kind, self._low, self._step, bits = "signed", -encoding.count, 1, encoding.bits + 1
        else:
            kind, self._low, self._step, bits = (
                encoding.kind,
                encoding.low,
                encoding.step,
                encoding.bits,
            )
        self.planes = self.activations.bits, bits
        self.scale = 4 - self.activations.step - self._step
        self.corrections = _CORRECTIONS[kind]

    @cached_property
    def _codes(self) -> NDArray[np.uint16]:
        spare = 0 if self.own_taps else self._low
        return ((self._lanes(spare) - self._low) // self._step).astype(np.uint16)

    def weights(self, rows: Run, columns: Run) -> list[Bits]:
        assert self.design.bit_core
        w0, w1 = np.split(self._by_lane(self._codes), 2, axis=3)
        cells = np.concatenate([w1, ~(w0 ^ w1)], axis=3).transpose(0, 2, 3, 1)
        planes = np.stack(
            [(cells >> plane).astype(np.uint8) & 1 for plane in range(self.planes[1])], axis=2
        )
        words = self.tiles * self.weight_words(rows, columns)
        return [
            planes[..., x.start : x.stop].reshape(words, -1)
            for x in self.design.bit_core.column_groups(self.design)
        ]

    def constant(self) -> NDArray[np.int64]:
        either = np.bitwise_or(*np.split(self._codes, 2, axis=3)).reshape(
            self.tiles * self.tile, -1
        )
        pairs, top = either.shape[1], 1 << self.planes[1] - 1
        both_zero = pairs * (2 * top - 1) - either.sum(axis=1, dtype=np.int64)
        offset = self.corrections[0] * (top - 1) + self.corrections[1] * top
        idle = ((1 << self.planes[0]) - 1) * (2 * both_zero + offset * pairs)
        return np.asarray(self._at_lowest_codes() - 2 * idle[: self.step.channels])

    def needs(self) -> BitCore:
        pairs = self.terms(*self.step.rows, *self.step.columns) * self.design.array.lanes // 2
        most = pairs * math.prod((1 << bits) - 1 for bits in self.planes)
        return BitCore.model_construct(
            groups=self.groups, activation_bits=self.planes[0], weight_bits=self.planes[1],
            accumulator_bits=most.bit_length(), low_bits=self.low_bits,
        )  # fmt: skip


def _weight_bits(encoding: Encoding) -> int:
    return max(2, signed_bits(encoding.low, encoding.high))


class ByteKernel(_Dense):
    """The operand is the activations' codes, and the weights are their values."""

    unit = "byte_core"

    def __init__(self, step: Step, design: Design) -> None:
        super().__init__(step, design)
        assert design.byte_core
        self._core, channels = design.byte_core, step.source.type.channels
        self.tile, self.width = self._core.columns, design.channels
        self.planes = 1, ceil_div(min(channels, self.width), self._core.lanes)
        self.scale = 2 - self.activations.step
        self._signs = self.filters.encoding == BIPOLAR and not self.own_taps
        code, rest = divmod(self.filters.pad_value - self.activations.low, self.activations.step)
        # A cell without a multiplier cannot ignore a lane that has no channel.
        full = channels % self.width == 0 == self.width % self._core.lanes
        full |= channels <= self.width and channels % self._core.lanes == 0
        if not rest and (full or not self._signs):
            self.padding, self.pad_code = self.filters.pad_value, code

    @cached_property
    def _cells(self) -> NDArray[np.int16]:
        """The weights as ``[tile, filter, term, piece, lane]``."""
        size, weights = self.planes[1] * self._core.lanes, self._lanes(0)
        weights = np.pad(weights, ((0, 0),) * 3 + ((0, max(0, size - self.width)),))[..., :size]
        return weights.reshape(*weights.shape[:3], self.planes[1], -1)

    def weights(self, rows: Run, columns: Run) -> list[Bits]:
        core, cells = self._core, self._by_lane(self._cells).transpose(0, 2, 3, 1, 4)
        if core.weight_bits == 1:
            cells = cells >= 0
            cells[..., 1:] ^= cells[..., :1]
        bits = bits_of(cells, core.weight_bits)
        bits = bits.reshape(self.tiles * self.weight_words(rows, columns), self.design.channels, -1)
        return [
            bits[:, x.start : x.stop].reshape(len(bits), -1)
            for x in core.channel_groups(self.design)
        ]

    def constant(self) -> NDArray[np.int64]:
        if self._core.weight_bits > 1:
            return self._at_lowest_codes()
        inverted = (self._cells[..., 0] >= 0).sum(axis=(2, 3)).ravel()[: self.step.channels]
        return np.asarray(self._at_lowest_codes() - 2 * inverted)

    def needs(self) -> ByteCore:
        encoding, terms = self.filters.encoding, math.prod(self.filters.shape[1:])
        most = terms * (self.activations.count - 1)
        most += self.weight_words(*self.step.rows, *self.step.columns) * self._signs
        return self._core.model_copy(
            update={
                "weight_bits": 1 if self._signs else _weight_bits(encoding),
                "accumulator_bits": signed_bits(most * encoding.low, most * encoding.high),
                "low_bits": self.low_bits,
            }
        )


class VectorKernel(Kernel):
    unit = "vector_core"

    def __init__(self, step: Step, design: Design) -> None:
        super().__init__(step, design)
        self.tile, self.own_taps = design.channels, step.picks is not None
        self.scale = 2 - step.source.type.encoding.step if step.source.coded else 1

    def terms(self, rows: Run, columns: Run) -> int:
        return (
            min(self.tile, self.step.channels)
            if self.own_taps
            else len(rows.taps) * len(columns.taps)
        )

    def taps(self, rows: Run, columns: Run, tile: int) -> list[Tap]:
        if self.step.picks is None:
            return [Tap(y, x, 0, 1) for y, x in product(rows.taps, columns.taps)]
        picks = self.step.picks[tile * self.tile :][: self.tile].tolist()
        taps = [
            Tap(y, x, channel // self.tile, channel % self.tile + 1)
            if channel >= 0
            else Tap(0, 0, 0, 0)
            for channel, y, x in picks
        ]
        return taps + [Tap(0, 0, 0, 0)] * (self.terms(rows, columns) - len(taps))

    def weight_words(self, rows: Run, columns: Run) -> int:
        return self.terms(rows, columns) * (self.step.combine in (Combine.WEIGH, Combine.MAXIMUM))

    def weights(self, rows: Run, columns: Run) -> list[Bits]:
        step, core, terms = self.step, self.design.vector_core, self.terms(rows, columns)
        assert core
        values = np.zeros((self.tiles * self.tile, terms), np.int16)
        if step.filters:
            values[: step.channels] = step.filters.values().reshape(step.channels, terms)
        elif step.minimum is not None:
            values[: step.channels] = step.minimum[:, None]
        elif step.combine == Combine.WEIGH:
            down, across = (x.weights or (1,) * len(x.taps) for x in (rows, columns))
            values[:] = np.outer(down, across).ravel()
        by_word = values.reshape(self.tiles, self.tile, terms).swapaxes(1, 2)
        return [bits_of(by_word, max(1, core.weight_bits)).reshape(self.tiles * terms, -1)]

    def constant(self) -> NDArray[np.int64]:
        step = self.step
        low = step.source.type.encoding.low * step.source.coded
        constant = np.full(step.channels, low, np.int64) + (0 if step.fill is None else step.fill)
        return np.asarray(constant << self.scale)

    def needs(self) -> VectorCore:
        step, weighs = self.step, self.step.combine == Combine.WEIGH
        windowed = any(run.taps[1:] for run in (*step.rows, *step.columns))
        return VectorCore.model_construct(
            sums=weighs or (windowed and step.combine == Combine.SUM),
            weight_bits=weighs * (_weight_bits(step.filters.encoding) if step.filters else 8),
            accumulator_bits=max(VALUE_BITS, signed_bits(step.sums.low, step.sums.high)),
            maximum=step.combine == Combine.MAXIMUM,
            picks=self.own_taps,
            low_bits=self.low_bits,
        )


KERNELS: dict[Memory, type[Kernel]] = {
    Memory.CODES: BitKernel,
    Memory.BYTES: ByteKernel,
    Memory.VALUES: VectorKernel,
}
