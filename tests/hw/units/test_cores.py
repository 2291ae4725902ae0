"""The bit array, the byte array and the vector unit, each against plain sums."""

import numpy as np
import pytest

from bitmill_hw.units.bit_array import BitCore
from bitmill_hw.units.byte_array import ByteCore
from bitmill_hw.units.core import Combine
from bitmill_hw.units.vector import VectorCore
from support import gateware
from support.gateware import packed

FAMILIES = ["ecp5", "ice40"]
TILES = [range(0, 5), range(5, 6), range(6, 7), range(7, 16)]
"""The terms of each. Term k reads weight word k."""
TERMS = TILES[-1].stop


def sums(core, frame, rng, words, ports, control=lambda term: {"keep": 1}):
    """``[tile, row, channel, slot]``. Tiles follow as closely as they can drain, or with gaps.

    ``ports(term)`` gives the inputs for a term, and `control` is for all but a tile's first.
    """
    array, script, slots, now = core.array(frame), gateware.Script(), core.slots(frame), 4
    for name, value in ports(0).items():
        script.set(0, getattr(array, name), value)
    script.set(now, array.control, {"last": 1})
    for tile in TILES:
        script.set(now + 1, array.control, {})
        now += max(0, slots - len(tile))
        for term in tile:
            now += 1 + (len(tile) > 1 and rng.random() < 0.3)
            flags = control(term) | {"valid": 1, "last": term == tile[-1]}
            script.set(
                now, array.control, flags | ({"keep": 0, "double": 0} if term == tile[0] else {})
            )
            script.set(now + 1, array.control, {})
            for name, value in (ports(term) | {"weight_address": term}).items():
                script.set(now, getattr(array, name), value)
        for slot in range(slots):
            script.set(now + core.ready(frame) + slot, array.slot, slot)
            script.get(now + core.ready(frame) + slot + core.drained(frame), array.sums)

    async def bench(ctx):
        await gateware.fill(ctx, array.fill, core.tables(frame)[core.weights], words)
        return list(map(gateware.nested, await script.play(ctx)))

    drained = np.reshape(gateware.simulate(array, bench), (len(TILES), slots, frame.rows, -1))
    return np.moveaxis(drained, 1, 3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("array", "channels", "planes"), [("3x4x6", 2, 3), ("2x20x4", 4, 2), ("2x4x16", 2, 1)]
)
def test_the_bit_array_weighs_each_pair_of_planes(rng, family, array, channels, planes):
    frame = gateware.frame(array, channels, family=family)
    rows, columns, lanes = frame.rows, frame.array.columns, frame.array.lanes
    core = BitCore(activation_bits=planes, weight_bits=1, accumulator_bits=14)
    a, w = rng.integers(2, size=(TERMS, rows, lanes)), rng.integers(2, size=(TERMS, lanes, columns))
    corrections, exponents = rng.integers(3, size=TERMS), np.zeros(TERMS, int)
    for tile in TILES:
        falls = np.cumsum(rng.random(len(tile) - 1) < 0.4)[::-1]
        exponents[tile.start : tile.stop - 1] = np.minimum(falls, planes - 1)
    assert exponents.max() == planes - 1
    w0, w1 = np.split(w, 2, axis=1)
    stored = np.concatenate([w1, w0 == w1], axis=1)
    words = [
        [packed(x[:, group].ravel(), 1) for group in core.column_groups(frame)] for x in stored
    ]

    def ports(term):
        return {"operands": [packed(row, 1) for row in a[term]]}

    def control(term):
        double = int(exponents[term] < exponents[term - 1])
        flags = {"keep": 1 - double, "double": double, "heavy": int(exponents[term] > 0)}
        return flags | {"correction": int(corrections[term])}

    # Twice the products, the weights' offset, and the value with no activation bit set.
    offsets = corrections[:, None, None] * (lanes // 2 - a.sum(axis=2, keepdims=True))
    terms = 2 * a @ w + offsets + 2 * (w0 + w1 == 0).sum(axis=1, keepdims=True)
    expected = [sum(terms[k] << exponents[k] for k in tile) for tile in TILES]
    found = sums(core, frame, rng, words, ports, control)
    np.testing.assert_array_equal(found, np.reshape(expected, found.shape))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "cell",
    [
        {"weight_bits": 9, "columns": 8},
        {"weight_bits": 4, "columns": 24, "lanes": 3},
        {"weight_bits": 8, "columns": 8, "paired": True},
        {"weight_bits": 1, "columns": 8, "lanes": 3},
    ],
    ids=["plain", "three lanes", "paired", "adders"],
)
def test_the_byte_array_sums_whole_products(rng, family, cell):
    frame, core = gateware.frame(channels=4, family=family), ByteCore(accumulator_bits=22, **cell)
    top, shape = 1 << core.weight_bits - 1, (TERMS, 4, core.slots(frame), core.lanes)
    a, w = rng.integers(256, size=(TERMS, frame.rows, core.lanes)), rng.integers(-top, top, shape)
    # These wrap the lower field of a paired cell as fast as it can be, both ways.
    a[:, 0], w[:, 0, 0], w[:, 0, 1] = 255, -top, top - 1
    stored, extra = w, np.zeros(shape[:3], int)
    if core.weight_bits == 1:
        w = 2 * w + 1
        stored, extra = w != w[..., :1], w[..., 0] > 0
        stored[..., 0] = extra
    groups = core.channel_groups(frame)
    words = [[packed(x[group].ravel(), core.weight_bits) for group in groups] for x in stored]
    terms = np.einsum("trl,tcsl->trcs", a, w) + extra[:, None]
    found = sums(core, frame, rng, words, lambda k: {"operands": [packed(x, 8) for x in a[k]]})
    np.testing.assert_array_equal(found, [terms[tile].sum(axis=0) for tile in TILES])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("combine", Combine)
def test_the_vector_unit_combines_each_channels_window(rng, family, combine):
    frame = gateware.frame(channels=4, family=family)
    core = VectorCore(sums=True, weight_bits=5, accumulator_bits=26, maximum=True, picks=True)
    x = rng.integers(-(1 << 15), 1 << 15, (TERMS, frame.rows, 4))
    w, picks = rng.integers(-16, 16, (TERMS, 1, 4)), rng.integers(4, size=TERMS)
    inside, minimum = rng.random((TERMS, frame.rows, 1)) < 0.6, np.array([1, 0, 0, 1])
    inside[[tile[-1] for tile in TILES]] = True
    if combine == Combine.MAXIMUM:
        w[:] = minimum

    def ports(k):
        operands, rows = [packed(row, 16) for row in x[k]], packed(inside[k, :, 0], 1)
        return {"combine": combine, "operands": operands, "inside": rows, "part": int(picks[k]) + 1}

    found = sums(core, frame, rng, [[packed(word[0], 5)] for word in w], ports)[..., 0]
    for tile, ours in zip(TILES, found, strict=True):
        sign = 1 - 2 * minimum
        expected = {
            Combine.SUM: x[tile].sum(axis=0),
            Combine.WEIGH: (x * w)[tile].sum(axis=0),
            Combine.MAXIMUM: sign * np.where(inside, sign * x, -np.inf)[tile].max(axis=0),
            Combine.PICK: np.transpose([x[k, :, picks[k]] for k in tile[:4]]),
        }[combine]
        np.testing.assert_array_equal(ours[:, : expected.shape[1]], expected)
