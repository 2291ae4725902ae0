"""The loader and the storer, each alone in a transfer engine, on streams that pause."""

from itertools import product

import numpy as np
import pytest
from amaranth.lib import data

from bitmill_hw.frame import Memory
from bitmill_hw.units import reader
from bitmill_hw.units.memory import fill_layout
from bitmill_hw.units.mover import Mover
from bitmill_hw.units.storer import Source
from bitmill_hw.units.transfer import Extents, Flush, Format, Transfers, transfer_layout
from bitmill_hw.units.vector import value_storage
from support import gateware
from support.gateware import packed

HEIGHT, WIDTH, ROWS, SPAN, SLOT, START, LINE = 2, 7, 2, 2, 4, 9, 40
LOADS = (
    Format("values", 2, 1),
    Format("values", 4, 4),
    Format("values", 8, 3),
    Format("values", 16, 2),
)
STORES = Format("values", 4, 4), Format("values", 16, 1), Format("values", 32, 1)


def layout(frame):
    transfers = Transfers(loads=LOADS, stores=STORES)
    return transfer_layout(frame, transfers, Extents(address=9, chunks=9, parts=3, pixel=2))


def place(y, x, slot, slots):
    """A slot's bank and address."""
    return x // SPAN % ROWS, START + y * LINE + (
        x // (SPAN * ROWS) * SPAN + x % SPAN
    ) * slots + slot


def order(kind, formats, channels, flush):
    """An instruction that moves the whole tensor."""
    halves = 1 + (kind.bits > 16)
    slots = -(-channels // SLOT) * halves
    last = place(0, WIDTH - 1, slots - halves, slots)[1]
    counts = {"part": -(-SLOT // kind.count) * halves, "chunk": channels // kind.count * halves}
    counts |= {"phase": SPAN, "x": WIDTH, "y": HEIGHT}
    return {
        "memory": Memory.VALUES, "format": formats.index(kind), "address": START, "flush": flush,
        "counts": {name: count - 1 for name, count in counts.items()},
        "jumps": {"pixel": halves, "bank": halves - SPAN * slots, "line": START + LINE - last},
    }  # fmt: skip


def beats(image, bits, flush):
    groups = {Flush.NEVER: 1, Flush.LINE: HEIGHT, Flush.PIXEL: HEIGHT * WIDTH}[flush]
    stretches = image.reshape(groups, -1)
    starts = range(0, stretches.shape[1] * bits, 32)
    return [packed(x, bits) >> start & 0xFFFF_FFFF for x in stretches for start in starts]


async def obey(ctx, mover, instruction):
    ctx.set(mover.order.instruction, instruction)
    await ctx.tick()
    await gateware.pulse(ctx, mover.order.start)


def loader(frame):
    slot = {"memory": 2, "rows": ROWS, "address": 9, "values": data.ArrayLayout(16, SLOT)}
    fills = {Memory.TAPS: fill_layout(frame, Memory.TAPS, [70])}
    return Mover(frame, layout(frame), loads=LOADS, fills=fills, insert=data.StructLayout(slot))


@pytest.mark.parametrize("flush", Flush)
@pytest.mark.parametrize(("kind", "channels"), [*zip(LOADS, (5, 8, 3, 6), strict=True)], ids=str)
def test_the_loader_unpacks_a_raster_into_banks(rng, kind, channels, flush):
    mover, slots = loader(gateware.frame(channels=SLOT)), -(-channels // SLOT)
    image = rng.integers(1 << kind.bits, size=(HEIGHT, WIDTH, channels))

    async def feed(ctx):
        await gateware.send(ctx, mover.i, [*beats(image, kind.bits, flush), 0], rng)
        raise AssertionError("it took a beat too many")

    async def bench(ctx):
        await obey(ctx, mover, order(kind, LOADS, channels, flush))
        inserted = await gateware.receive(ctx, mover.insert, HEIGHT * WIDTH * slots, rng)
        await gateware.until(ctx, mover.order.done)
        return {(x.rows.bit_length() - 1, x.address): list(x["values"]) for x in inserted}

    whole = np.pad(image, ((0, 0), (0, 0), (0, -channels % SLOT))).reshape(HEIGHT, WIDTH, -1, SLOT)
    expected = {place(*at, slots): whole[at].tolist() for at in np.ndindex(whole.shape[:3])}
    assert gateware.simulate(mover, bench, feed) == expected


def test_the_loader_fills_a_table_beat_by_beat(rng):
    mover, sent = loader(gateware.frame(channels=SLOT)), rng.integers(1 << 32, size=12).tolist()
    filled = []

    async def watch(ctx):
        while True:
            _, _, x = await ctx.tick().sample(mover.fill_taps)
            filled.extend([((x.address, x.beat), x.data)] * x.valid)

    async def bench(ctx):
        counts = {"part": 2, "chunk": len(sent) - 1}
        await obey(ctx, mover, {"memory": Memory.TAPS, "address": 6, "counts": counts})
        await gateware.send(ctx, mover.i, sent, rng)
        await gateware.until(ctx, mover.order.done)

    gateware.simulate(mover, bench, watch)
    assert filled == list(zip(product(range(6, 10), range(3)), sent, strict=True))


@pytest.mark.parametrize(
    ("family", "flush"), [("ecp5", Flush.NEVER), ("ecp5", Flush.PIXEL), ("ice40", Flush.LINE)]
)
@pytest.mark.parametrize(("kind", "channels"), [*zip(STORES, (4, 5, 5), strict=True)], ids=str)
def test_the_storer_packs_banks_into_a_raster(rng, kind, channels, family, flush):
    frame, notice, halves = gateware.frame(channels=SLOT, family=family), 3, 1 + (kind.bits > 16)
    sources = {Memory.VALUES: Source(value_storage(frame), notice)}
    mover = Mover(frame, layout(frame), stores=STORES, sources=sources)
    image = rng.integers(1 << kind.bits, size=(HEIGHT, WIDTH, channels))
    port, slots, banks = mover.values, -(-channels // SLOT) * halves, np.zeros((512, ROWS), object)
    for y, x, word in np.ndindex(HEIGHT, WIDTH, slots):
        (bank, address), (slot, half) = place(y, x, word, slots), divmod(word, halves)
        banks[address, bank] = packed(image[y, x, slot * SLOT :][:SLOT] >> 16 * half, 16)
    expected = beats(image, kind.bits, flush)

    async def rival(ctx):
        """The finisher has the memory at times, and a core must be told of every other read."""
        claims = [0] * (notice + 1)
        while True:
            _, _, *flags = await ctx.tick().sample(port.claim, port.reserved, port.probing)
            claim, reserved, probing = flags
            claims.append(claim)
            assert not (claim and reserved)
            assert probing == claims.pop(0)
            ctx.set(port.reserved, rng.random() < 0.3)

    async def bench(ctx):
        ctx.set(mover.last_batch, 1)
        await obey(ctx, mover, order(kind, STORES, channels, flush) | {"outward": 1, "ends": 1})
        await ctx.tick().repeat(60)  # which fills any queue
        given = await gateware.receive(ctx, mover.o, len(expected), rng)
        await gateware.until(ctx, mover.order.done)
        assert not ctx.get(mover.o.valid)
        return given

    late = reader.probe_latency(frame)
    ram = gateware.answering(port.probe, port.words, late, lambda address: list(banks[address]))
    given = gateware.simulate(mover, bench, ram, rival)
    assert [beat.data for beat in given] == expected
    assert [beat.last for beat in given] == [0] * (len(expected) - 1) + [1]
