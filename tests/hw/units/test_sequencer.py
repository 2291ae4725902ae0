"""The sequencer, with engines that only take their time."""

import pytest
from amaranth.lib import data

from bitmill_hw.frame import Backing, Memory
from bitmill_hw.units.sequencer import Engine, Sequencer, When
from bitmill_hw.units.transfer import Extents, Transfers, transfer_layout
from support import gateware

ENGINES = Engine.COMPUTE, Engine.TRANSFER, Engine.BYTES
ENTRY, BATCHES, COUNT = 5, 2, 24


@pytest.mark.parametrize(
    ("source", "depth"), [("memory", 512), ("memory", 2048), ("pages", 64), ("stream", 512)]
)
def test_instructions_start_in_order_when_what_they_wait_for_is_done(rng, source, depth):
    backing = Backing(kind="axi", words=1024) if source == "pages" else None
    frame = gateware.frame(depths={"program": depth}, backing=backing)
    transfer = transfer_layout(frame, Transfers(), Extents(address=9, chunks=9, parts=3, pixel=2))
    sizes = data.StructLayout({"operands": 100}), transfer, data.StructLayout({"operands": 20})
    layouts = dict(zip(ENGINES, sizes, strict=True))
    sequencer, program, words = Sequencer(frame, layouts), [], []
    for _ in range(COUNT):
        engine, wait = ENGINES[rng.integers(3)], int(rng.integers(8))
        when = When.ALWAYS if source == "stream" else When(rng.integers(3))
        # With its lowest bit set, a transfer is outward, and no data follows it.
        operands = int.from_bytes(rng.bytes(16)) % (1 << layouts[engine].size) | 1
        program.append((engine, when, wait, operands))
        words.append(engine.value | when.value << 3 | wait << 5)
        words += [operands >> k & 0xFFFF_FFFF for k in range(0, layouts[engine].size, 32)]
    stored, started, busy, pages = [0] * ENTRY + words + [0] * depth, [], set(), []

    def worker(engine):
        async def work(ctx):
            order = getattr(sequencer, engine.name.lower())
            while True:
                await gateware.until(ctx, order.start)
                operands = ctx.get(order.instruction)
                if engine == Engine.TRANSFER and not operands.outward:
                    assert operands.memory == Memory.PROGRAM.value
                    pages.append(stored[operands.beats.first : operands.beats.last + 1])
                    await gateware.fill(ctx, sequencer.fill, [32], [[x] for x in pages[-1]])
                else:
                    started.append((engine, operands.as_bits(), frozenset(busy)))
                    busy.add(engine)
                    await ctx.tick().repeat(int(rng.integers(1, 40)))
                    assert ctx.get(order.instruction) == operands
                    busy.remove(engine)
                await gateware.pulse(ctx, order.done)

        return work

    async def bench(ctx):
        job = sequencer.job
        if source == "memory":
            await gateware.fill(ctx, sequencer.fill, [32], [[x] for x in words], ENTRY)
        for port, value in (
            (job.entry, ENTRY),
            (job.stop, ENTRY + len(words)),
            (job.batches, BATCHES),
        ):
            ctx.set(port, value)
        await ctx.tick().repeat(2)
        await gateware.pulse(ctx, job.obey if source == "stream" else job.run)
        if source == "stream":
            await gateware.send(ctx, sequencer.i, [*words, Engine.END.value], rng)
        await gateware.until(ctx, ~job.busy)
        assert not busy

    gateware.simulate(sequencer, bench, *map(worker, ENGINES))
    skipped = [None] if source == "stream" else [When.BEHIND, *[None] * (BATCHES - 1), When.AHEAD]
    expected = [x for skip in skipped for x in program if x[1] != skip]
    for (engine, _, wait, operands), (*ours, others) in zip(expected, started, strict=True):
        assert ours == [engine, operands]
        assert not any(wait >> other.value - 1 & 1 for other in others)
    assert any(others for *_, others in started)
    assert len(pages) > BATCHES + 1 or source != "pages"
