"""The contents of the weight, parameter and step memories."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from amaranth.lib import data
from numpy.typing import NDArray

from bitmill_hw import isa
from bitmill_hw.compiler.passes import Pass
from bitmill_hw.compiler.tensors import beats_of
from bitmill_hw.design import Design
from bitmill_hw.isa import Finish, Memory

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Table:
    """A run of words that an instruction needs in a memory. Planning needs only its size."""

    memory: Memory
    key: Hashable
    words: int
    contents: Callable[[], bytes] = field(compare=False, repr=False)


def weight_table(step: Pass, tiles: range) -> Table:
    design = step.design
    if step.conv is None:
        words = design.array.slices
        return Table(
            Memory.WEIGHTS, "one-hot", words, lambda: _weight_words(design, _one_hot(design), 1)
        )
    return Table(
        Memory.WEIGHTS,
        (id(step.conv), step.source, tiles),
        len(tiles) * step.weight_words(tiles.start),
        lambda: _weight_words(design, _weight_codes(step, tiles), step.arithmetic.weights.bits),
    )


def parameter_table(step: Pass, tiles: range) -> Table:
    key = (id(step.affine), id(step.threshold), step.target, tiles)
    words = len(tiles) * step.design.drain * step.rounds
    return Table(Memory.PARAMETERS, key, words, lambda: _parameter_words(step, tiles))


def step_table(step: Pass) -> Table:
    def contents() -> bytes:
        entries = step.arithmetic.steps()[::-1]
        fields = {name: np.array([entry[name] for entry in entries]) for name in entries[0]}
        return beats_of(step.design, _bits(isa.STEP, fields, (len(entries),)))

    return Table(Memory.STEPS, step.arithmetic, step.arithmetic.step_count, contents)


def _one_hot(design: Design) -> NDArray[np.uint16]:
    return np.eye(design.array.word_lanes, design.array.lanes, dtype=np.uint16)[:, None]


@lru_cache(maxsize=2)
def _weight_codes(step: Pass, tiles: range) -> NDArray[np.uint16]:
    """``[filter, term, lane]``. Lanes that meet no activation hold code 0."""
    assert step.conv is not None
    array, weights, grid = step.design.array, step.conv.weights, step.arithmetic.weights
    filters = range(tiles.start * array.columns, min(tiles.stop * array.columns, weights.shape[0]))
    codes = weights.codes(slice(filters.start, filters.stop)).reshape(len(filters), step.taps, -1)
    channels, terms = codes.shape[2], step.terms(tiles.start)
    words = step.source_words(tiles.start)
    if step.source.packed:
        assert step.design.packer is not None
        shape = (len(filters), terms * step.design.packer.taps, step.design.packer.channels)
        laid = np.zeros(shape, np.uint16)
        laid[:, : step.taps, :channels] = codes[:, ::-1]
        # The newest tap is lowest in the packer, and its words are replayed from the top down.
        laid = laid.reshape(len(filters), terms, -1)[:, ::-1]
    elif step.conv.groups == 1:
        laid = np.zeros((len(filters), step.taps, len(words) * array.word_lanes), np.uint16)
        laid[:, :, step.source.places] = codes
    else:
        laid = np.full(
            (len(filters), step.taps, len(words) * array.word_lanes), -grid.low, np.uint16
        )
        for row, index in enumerate(filters):
            first = (
                index * step.conv.groups // weights.shape[0] * channels
                - words.start * array.word_lanes
            )
            laid[row, :, first : first + channels] = codes[row] * np.uint16(weights.encoding.step)
    laid = laid.reshape(len(filters), terms, -1)
    blank = len(tiles) * array.columns - len(filters)
    return np.pad(laid, ((0, blank), (0, 0), (0, array.lanes - laid.shape[2])))


def _weight_words(design: Design, codes: NDArray[np.uint16], planes: int) -> bytes:
    """Words run over ``[tile][term][plane]``, and a column group's bits over ``[lane][column]``."""
    array = design.array
    tiled = codes.reshape(-1, array.columns, *codes.shape[1:]).transpose(0, 2, 3, 1)
    bits: NDArray[Any] = np.stack(
        [(tiled >> plane & 1).astype(np.uint8) for plane in range(planes)], axis=2
    )
    w0, w1 = np.split(bits.reshape(-1, array.lanes, array.columns), 2, axis=1)
    recoded = np.concatenate([w1, w0 ^ w1 ^ 1], axis=1)
    groups = (recoded[:, :, group.start : group.stop] for group in design.column_groups)
    return beats_of(design, *(group.reshape(len(group), -1) for group in groups))


def _origins(step: Pass, tiles: range, channels: Integers) -> tuple[Integers, Integers]:
    """The array's value and the true sum of each column when all activation bits are 0."""
    arithmetic = step.arithmetic
    if step.conv is None:
        idle = step.taps * arithmetic.idle_values(_one_hot(step.design)[:1])
        return idle, np.array([step.taps * arithmetic.activations.low])
    weights = step.conv.weights
    filters = slice(
        int(channels.min(where=channels >= 0, initial=1 << 40)), int(channels.max()) + 1
    )
    totals = weights.codes(filters).sum(axis=(1, 2, 3), dtype=np.int64) * weights.encoding.step
    totals = np.resize(totals + weights.terms * weights.encoding.low, len(channels))
    return arithmetic.idle_values(_weight_codes(step, tiles)), totals * arithmetic.activations.low


def _parameter_words(step: Pass, tiles: range) -> bytes:
    design, gain = step.design, step.arithmetic.gain
    columns = design.array.columns
    by_lane = np.full(step.tiles * columns, -1)
    by_lane[step.target.places] = np.arange(step.target.type.channels)
    channels = by_lane[tiles.start * columns : tiles.stop * columns]
    live = channels >= 0
    idle, idle_sum = _origins(step, tiles, channels)

    entry: dict[str, Any]
    if step.affine:
        op, scale = step.affine, 4 // gain
        line = {
            "offset": scale * (idle_sum + op.offset[channels]) - 2 * idle,
            "pre_shift": op.pre_shift[channels] + scale.bit_length() - 1,
            "positive": op.positive[channels],
            "negative": op.negative[channels],
            "bias": op.bias[channels].astype(np.int64) + op.half,
            "live": live,
        }
        entry = {"affine": {name: column[:, None] for name, column in line.items()}}
    else:
        shape = (len(channels), step.rounds * design.comparators)
        # A spare comparator looks for values below 0, and so never fires.
        levels, falling = np.zeros(shape, np.int64), np.ones(shape, bool)
        base = np.zeros(len(channels), np.int64)
        if step.finish == Finish.BARE:
            levels[:, 0] = idle + 2 * (step.target.low - idle_sum) // gain
        else:
            assert step.threshold is not None
            steps = step.threshold.steps[channels] * live[:, None]
            above = step.threshold.levels[channels] - idle_sum[:, None]
            reached = (idle[:, None] - (-2 * above // gain)).clip(0, (1 << design.value_bits) - 1)
            levels[:, : steps.shape[1]], falling[:, : steps.shape[1]] = (
                reached * (steps != 0),
                steps <= 0,
            )
            base = step.threshold.base[channels] * live - (steps < 0).sum(axis=1)
        comparators = {
            index: {
                "level": levels[:, index :: design.comparators],
                "falling": falling[:, index :: design.comparators],
            }
            for index in range(design.comparators)
        }
        entry = {"threshold": {"base": base[:, None], "comparators": comparators}}

    fields: dict[str, Any] = {"entry": entry}
    if step.pool and step.pool.minimum is not None:
        fields["minimum"] = step.pool.minimum[channels][:, None]
    bits = _bits(isa.parameter(design), fields, (len(channels), step.rounds))
    # Each unit drains its columns from the last to the first.
    by_unit = bits.reshape(len(tiles), design.units, design.drain, step.rounds, -1)[:, :, ::-1]
    return beats_of(
        design, by_unit.transpose(0, 2, 3, 1, 4).reshape(-1, design.units * bits.shape[2])
    )


def _bits(
    layout: data.Layout, fields: Mapping[Any, Any], shape: tuple[int, ...]
) -> NDArray[np.uint8]:
    """Many values of a layout at once, from an array for each field: ``[*shape, bit]``."""
    bits = np.zeros((*shape, layout.size), np.uint8)
    for name, values in fields.items():
        place = layout[name]
        bits[..., place.offset : place.offset + place.width] = (
            _bits(place.shape, values, shape)
            if isinstance(values, Mapping)
            else values.astype(np.int64)[..., None] >> np.arange(place.width) & 1
        )
    return bits
