"""Each of the finisher's parts, in a finisher that has no other, against plain arithmetic."""

from itertools import product

import numpy as np
import pytest
from amaranth.lib import data

from bitmill_hw import isa
from bitmill_hw.design import Design
from bitmill_hw.frame import Memory
from bitmill_hw.units import reader
from bitmill_hw.units.affine import AffineUnit, Lookups, Shortcut
from bitmill_hw.units.byte_array import ByteCore
from bitmill_hw.units.delta import Delta
from bitmill_hw.units.finisher import FinisherPipeline, insert_layout
from bitmill_hw.units.scaler import Borders, Scaler
from bitmill_hw.units.slots import Move
from bitmill_hw.units.threshold import Thresholds
from bitmill_hw.units.transfer import Transfers
from bitmill_hw.units.writer import Quantizer, Writer
from support import gateware

PIXELS, SLOTS, ROWS, CHANNELS = SHAPE = 8, 2, 2, 2
TABLE = SLOTS, 1, CHANNELS
"""The shape of something that each channel has of its own."""
LOW, HIGH = -(1 << 15), (1 << 15) - 1


class Rig:
    """A finisher behind a core with tiles of two slots. Its methods queue work for `run`."""

    def __init__(self, family="ecp5", **parts):
        core = ByteCore(columns=SLOTS * CHANNELS, weight_bits=8, accumulator_bits=28)
        units = {"byte_core": core, "scaler": Scaler(bits=29, shift=1), "transfers": Transfers()}
        self.design = Design(**dict(gateware.frame(family=family)), **units | parts)
        self.plan = isa.machine(self.design).finisher
        self.unit = FinisherPipeline(self.plan, insert_layout(self.plan, {}))
        self._tables, self._script, self._now = [], gateware.Script(), 0

    def table(self, memory, words, first=0):
        self._tables.append((memory, words, first))

    def entries(self, **sections):
        """Fill the affine memory. Each section has an array of the shape `TABLE` for each field."""
        halving = {"offset": np.zeros(TABLE, int), "shift": np.ones(TABLE, int)}
        sections, words = {"scaler": halving} | sections, [[] for _ in range(SLOTS)]
        for slot, (name, layout) in product(range(SLOTS), self.plan.entries.items()):
            fields = sections[name].items()
            word = [{key: int(x[slot, 0, k]) for key, x in fields} for k in range(CHANNELS)]
            words[slot].append(data.ArrayLayout(layout, CHANNELS).const(word).as_bits())
        self.table(Memory.AFFINES, words)

    def instruction(self, sums, into="values", rounds=1, pool=1, place=lambda pixel: {}, **fields):
        """One that takes sums of the shape `SHAPE`, and writes each pixel after the last."""
        unit, script = self.unit, self._script
        walk = {"x": SLOTS * (1 + fields.get("halves", 0))}
        order = {"writes": {into: 1} if into else {}, "codes": walk, "values": walk}
        script.set(self._now, unit.orders[0], order | {"last_channels": 0b11} | fields)
        script.set(self._now + 2, unit.starts, 1)
        script.set(self._now + 3, unit.starts, 0)
        now = self._now + 6
        for pixel, slot, turn in product(range(PIXELS), range(SLOTS), range(rounds)):
            move = Move.POOL if (pixel + 1) % pool else Move.X if pixel < PIXELS - 1 else Move.END
            ends, final = turn == rounds - 1, slot == SLOTS - 1
            flags = {"valid": 1, "slot_ends": ends, "tile_ends": ends and final, "ragged": final}
            script.set(now, unit.tag, flags | {"place": {"move": move, "rows": 3} | place(pixel)})
            script.set(now + self.plan.lead, unit.sums0, sums[pixel, slot].tolist())
            now += 1
        script.set(now, unit.tag.valid, 0)
        self._now = now + self.plan.code_time + 40
        script.set(self._now, unit.starts, 0)

    def run(self, memory="values", others=None):
        """What is written to a memory, as ``[address, row, channel]``, with −1 where nothing is."""
        unit, written, done = self.unit, np.full((2 * PIXELS * SLOTS, ROWS, CHANNELS), -1), []

        async def bench(ctx):
            for table, words, first in self._tables:
                port = getattr(unit, f"fill_{table.key}")
                await gateware.fill(ctx, port, self.plan.tables[table], words, first)
            await self._script.play(ctx)

        async def watch(ctx):
            while True:
                _, _, port, ends = await ctx.tick().sample(
                    getattr(unit, f"write_{memory}"), unit.done
                )
                done.append(ends)
                for row in (row for row in range(ROWS) if port.rows >> row & 1):
                    written[port.address, row] = list(port.data[row])

        helpers = [watch]
        if others is not None:
            words, late = (
                others.reshape(-1, ROWS, CHANNELS).tolist(),
                reader.probe_latency(self.design),
            )
            helpers.append(
                gateware.answering(unit.probe, unit.words, late, lambda k: words[k % len(words)])
            )
        gateware.simulate(unit, bench, *helpers)
        assert any(done)
        return written.astype(np.int16)


def assert_written(written, expected):
    expected = np.reshape(expected, (-1, ROWS, CHANNELS))
    np.testing.assert_array_equal(written[: len(expected)], expected)
    assert (written[len(expected) :] == -1).all()


def of_any_size(rng, bits, shape=SHAPE):
    return rng.integers(-(1 << bits - 1), 1 << bits - 1, shape) >> rng.integers(bits, size=shape)


def test_the_scaler_offsets_shifts_and_saturates(rng):
    rig = Rig(scaler=Scaler(bits=29, shift=6, saturates=True))
    x, offset, shift = (
        of_any_size(rng, 26),
        of_any_size(rng, 16, TABLE),
        rng.integers(7, size=TABLE),
    )
    rig.entries(scaler={"offset": offset, "shift": shift})
    rig.instruction(x, saturate=1)
    assert_written(rig.run(), (2 * x + offset >> shift).clip(LOW, HIGH))


def test_the_scaler_gives_a_wide_sum_in_two_halves(rng):
    rig, x = Rig(scaler=Scaler(bits=29, shift=1, halves=True)), of_any_size(rng, 28)
    rig.entries()
    rig.instruction(x, rounds=2, halves=1)
    assert_written(rig.run(), np.stack([x, x >> 16], axis=2).astype(np.int16))


def test_each_row_gets_the_border_constant_of_its_class(rng):
    rig, x = Rig(borders=Borders(bits=12, classes=3)), of_any_size(rng, 14)
    constants = rng.integers(-1000, 1000, (SLOTS, 9, CHANNELS))
    ys, xs = 3 * rng.integers(3, size=PIXELS), rng.integers(3, size=(PIXELS, ROWS))
    rig.entries()
    rig.table(Memory.BORDERS, [[gateware.packed(2 * x, 12)] for x in constants.reshape(-1, 2)], 4)

    def place(pixel):
        return {"y_class": int(ys[pixel]), "x_classes": xs[pixel].tolist()}

    rig.instruction(x, place=place, bordered=1, borders=4, classes=9)
    assert_written(rig.run(), x + constants[:, ys[:, None] + xs].swapaxes(0, 1))


@pytest.mark.parametrize(("family", "steps"), [("ice40", 13), ("ecp5", 5), ("xc7", 1), ("xc7", 0)])
def test_the_affine_has_a_slope_for_each_sign(rng, family, steps):
    rig, x = Rig(family, affine=AffineUnit()), of_any_size(rng, 16)
    shift = steps * rig.design.affine.shift_step(rig.design)
    positive, negative, bias = (of_any_size(rng, bits, TABLE) for bits in (16, 16, shift + 12))
    rig.entries(slopes={"positive": positive, "negative": negative}, bias={"bias": bias})
    rig.instruction(x, shift=steps, limits={"low": -900, "high": 20_000})
    y = x * np.where(x < 0, negative, positive) + bias >> shift
    assert_written(rig.run(), y.clip(-900, 20_000))


OTHER = {"reads_other": 1, "other": {"x": SLOTS}}


def test_the_affine_multiplies_two_tensors(rng):
    rig = Rig(affine=AffineUnit(multiplies=True))
    x, others, ones = of_any_size(rng, 16), of_any_size(rng, 16), np.ones(TABLE, int)
    rig.entries(slopes={"positive": ones, "negative": ones}, bias={"bias": 4 * ones})
    rig.instruction(x, shift=3, limits={"low": LOW, "high": HIGH}, multiply=1, **OTHER)
    assert_written(rig.run(others=others), (x * others + 4 >> 3).clip(LOW, HIGH))


@pytest.mark.parametrize(("low", "adds"), [(LOW, 1), (0, 1), (LOW, 0)])
def test_the_shortcut_adds_and_clips(rng, low, adds):
    rig, (x, others) = Rig(shortcut=Shortcut()), rng.integers(LOW, HIGH, (2, *SHAPE))
    rig.entries()
    rig.instruction(x, add=adds, sum_limits={"low": low, "high": HIGH}, **OTHER)
    assert_written(rig.run(others=others), (x + adds * others).clip(low, HIGH))


def test_a_look_up_replaces_each_code(rng):
    rig, x = Rig(lookups=Lookups()), rng.integers(256, size=SHAPE)
    table = rng.integers(LOW, HIGH, 256)
    rig.entries()
    rig.table(Memory.LOOKUPS, [[gateware.packed([entry], 16)] for entry in table], 256)
    rig.instruction(x, look_up=1, lookups=256)
    assert_written(rig.run(), table[x])


@pytest.mark.parametrize(("rounds", "pool"), [(1, 1), (3, 1), (2, 4)])
def test_thresholds_count_their_levels_and_pool(rng, rounds, pool):
    unit = Thresholds(comparators=2, bits=20, code_bits=4, levels=6, pool_bits=2)
    rig, x = Rig(thresholds=unit), of_any_size(rng, 20)
    # Levels that some sums equal, and that others only just miss.
    levels = x[: 2 * rounds, :, :1] + rng.integers(2, size=(2 * rounds, *TABLE))
    falling, base = rng.random(levels.shape) < 0.3, rng.integers(8, size=TABLE)
    minimum = np.reshape([0, 1, 1, 0], TABLE)

    def entry(turn, place):
        pairs = ((int(levels[k][place]), bool(falling[k][place])) for k in (2 * turn, 2 * turn + 1))
        comparators = [{"level": level, "falling": falls} for level, falls in pairs]
        return {
            "minimum": int(minimum[place]),
            "base": int(base[place]),
            "comparators": comparators,
        }

    layout, order = data.ArrayLayout(unit.entry(), CHANNELS), product(range(SLOTS), range(rounds))
    words = ([entry(turn, (slot, 0, k)) for k in range(CHANNELS)] for slot, turn in order)
    rig.entries()
    rig.table(Memory.THRESHOLDS, [[layout.const(word).as_bits()] for word in words])
    rig.instruction(x, "bytes", rounds, pool, quantizer=Quantizer.THRESHOLDS)
    codes = (base + ((x[:, None] >= levels) ^ falling).sum(axis=1)).reshape(-1, pool, *SHAPE[1:])
    assert_written(rig.run("bytes"), np.where(minimum, codes.min(axis=1), codes.max(axis=1)))


def test_delta_follows_the_magnitudes_of_the_lanes_in_use(rng):
    rig, x = Rig(delta=Delta(bits=24)), rng.integers(LOW, HIGH, SHAPE)
    delta = (abs(x).sum() - abs(x[:, -1, :, -1]).sum()) * 12_000 >> 20
    measuring = {"measure": 1, "clear": 1, "settle": 1, "delta_multiplier": 12_000}
    rig.entries()
    rig.instruction(x // 2, None, delta_shift=20, **measuring)
    rig.instruction(x, None, last_channels=0b01, delta_shift=20, **measuring)
    x = x.copy()
    x[0, 0] = [[delta, delta + 1], [-delta, -delta - 1]]
    rig.instruction(x, "bytes", quantizer=Quantizer.DELTA)
    assert_written(rig.run("bytes"), 1 + np.sign(x) * (abs(x) > delta))


@pytest.mark.parametrize("odd", [0, 1])
def test_the_writer_decodes_and_spares_the_rows_and_channels_past_the_end(rng, odd):
    rig, x = Rig(writer=Writer(value_code_bits=8, decodes=True)), rng.integers(256, size=SHAPE)
    rig.entries()
    rig.instruction(
        x, place=lambda pixel: {"rows": 0b11 if pixel else 0b10}, last_channels=0b01, decode=1,
        odd=odd, low=-128,
    )  # fmt: skip
    expected = (x - 128 << odd) + odd
    expected[:, -1, :, -1], expected[0, :, 0] = 0, -1
    assert_written(rig.run(), expected)
