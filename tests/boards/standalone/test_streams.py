"""The gateware between samples and the core, and between the core and answers."""

import random
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from amaranth import Module
from amaranth.lib import wiring

from bitmill.model import Output
from bitmill_boards.standalone.edges import Format, factors
from bitmill_boards.standalone.gateware.frames import Framer
from bitmill_boards.standalone.gateware.inputs import Packer, Quantizer, Queue
from bitmill_boards.standalone.gateware.outputs import Ranker, Unpacker
from support.gateware import packed, pulse, receive, send, simulate, until

RNG = random.Random(0)


def samples(*values):
    return [{"data": x, "first": k == 0} for k, x in enumerate(values)]


class Framing:
    """A framer of three samples, and a record of what it does."""

    def __init__(self):
        self.unit, self.passed, self.drops = Framer(3, patience=16, startup=8), [], 0

    async def watch(self, ctx):
        unit = self.unit
        ctx.set(unit.o.ready, 1)
        ctx.set(unit.running, 1)
        ctx.set(unit.drained, 1)
        async for _, _, valid, data, dropped in ctx.tick().sample(
            unit.o.valid, unit.o.payload.data, unit.dropped
        ):
            self.passed += [data] * valid
            self.drops += dropped

    async def answer_all(self, ctx):
        """Returns how many answers were owed before a restart."""
        answers = 0
        await ctx.tick().repeat(30)
        while ctx.get(self.unit.owed):
            assert ctx.get(self.unit.o.valid) and not ctx.get(self.unit.restart)
            await pulse(ctx, self.unit.answer_began)
            answers += 1
        await until(ctx, self.unit.restart)
        self.passed.clear()
        await pulse(ctx, self.unit.clear)
        return answers


@pytest.mark.parametrize(
    ("sent", "answers", "drops"),
    [
        (samples(1, 2, 3) + samples(4, 5, 6), 2, 0),
        (samples(1, 2, 3)[1:] + samples(4, 5, 6), 1, 0),
        (samples(1, 2, 3) + samples(4, 5, 6, 7, 8), 1, 1),
        (samples(1, 2, 3, 4), 0, 1),
    ],
)
def test_only_whole_frames_are_owed_an_answer(sent, answers, drops):
    framing = Framing()

    async def bench(ctx):
        await send(ctx, framing.unit.i, sent, RNG)
        assert not ctx.get(framing.unit.idle)
        owed = await framing.answer_all(ctx)
        await until(ctx, framing.unit.idle)
        return owed

    assert (simulate(framing.unit, bench, framing.watch), framing.drops) == (answers, drops)


@pytest.mark.parametrize("abandoned", [False, True])
def test_the_frame_after_a_short_one_is_whole(abandoned):
    framing = Framing()
    unit, good = framing.unit, samples(7, 8, 9)

    async def bench(ctx):
        await send(ctx, unit.i, samples(1, 2, 3) + samples(4, 5), RNG)
        await (pulse(ctx, unit.abandon) if abandoned else ctx.tick())
        await send(ctx, unit.i, good[:1], RNG)
        assert await framing.answer_all(ctx) == 1
        await send(ctx, unit.i, good[1:], RNG)
        await ctx.tick().repeat(3)
        return framing.passed[-3:], ctx.get(unit.owed)

    assert (simulate(unit, bench, framing.watch), framing.drops) == (([7, 8, 9], 1), 1)


def test_a_queue_holds_its_depth_and_gives_a_beat_in_each_cycle():
    unit = Queue(32, 6)

    async def bench(ctx):
        await send(ctx, unit.i, range(6), RNG)
        ctx.set(unit.o.ready, 1)
        ticks = [await ctx.tick().sample(unit.o.valid, unit.o.payload) for _ in range(7)]
        assert [beat for *_, valid, beat in ticks[:6] if valid] == [*range(6)] and not ticks[6][2]
        ctx.set(unit.o.ready, 0)

    async def crowded(ctx):
        await ctx.tick().repeat(40)
        return await receive(ctx, unit.o, 50, RNG)

    simulate(unit, bench)
    unit = Queue(32, 6)
    source = partial(send, stream=unit.i, payloads=range(50), rng=RNG)
    assert simulate(unit, crowded, source) == [*range(50)]


@pytest.mark.parametrize(
    ("bus_bits", "code_bits", "eager"),
    [(32, 1, False), (32, 8, False), (32, 8, True), (64, 2, True)],
)
def test_samples_become_their_colours_codes_and_a_frame_ends_a_beat(bus_bits, code_bits, eager):
    m, rng = Module(), np.random.default_rng(0)
    m.submodules.quantizer = quantizer = Quantizer(3, code_bits)
    m.submodules.packer = packer = Packer(bus_bits, code_bits, eager)
    wiring.connect(m, quantizer.o, packer.codes)
    tables, frames = rng.integers(1 << code_bits, size=(3, 256)), rng.integers(256, size=(2, 33))
    beats = -(-33 * code_bits // bus_bits)

    async def source(ctx):
        await send(ctx, quantizer.fill, tables.ravel().tolist(), RNG)
        assert not ctx.get(quantizer.fill.ready)
        await send(ctx, packer.octets, range(bus_bits // 8), RNG)
        items = [
            {"data": x, "last": k == 32} for frame in frames.tolist() for k, x in enumerate(frame)
        ]
        await send(ctx, quantizer.i, items, RNG)

    first, *got = simulate(m, lambda ctx: receive(ctx, packer.o, 1 + 2 * beats, RNG), source)
    assert first == packed(range(bus_bits // 8), 8)
    for frame, words in zip(frames, (got[:beats], got[beats:]), strict=True):
        assert packed(words, bus_bits) == packed(tables[np.arange(33) % 3, frame], code_bits)


@pytest.mark.parametrize("bus_bits", [32, 64])
def test_outputs_of_both_widths_are_cut_from_their_beats(bus_bits):
    unit = Unpacker(bus_bits, [(5, 16), (3, 32), (1, 16)], value_bits=20)
    outputs = ([-3, 32767, -32768, 0, 9], 16), ([-(2**19), 70_000, -1], 32), ([-7], 16)
    beats = [
        packed(values, bits) >> start & (1 << bus_bits) - 1
        for values, bits in outputs
        for start in range(0, bits * len(values), bus_bits)
    ]

    async def bench(ctx):
        await ctx.tick().repeat(9)
        assert not ctx.get(unit.o.valid)
        ctx.set(unit.owed, 1)
        return await receive(ctx, unit.o, 18, RNG), ctx.get(unit.busy)

    got, busy = simulate(unit, bench, partial(send, stream=unit.i, payloads=beats * 2, rng=RNG))
    assert [x.value for x in got] == [x for values, _ in outputs for x in values] * 2
    assert [x.last for x in got] == ([0] * 8 + [1]) * 2 and not busy


@pytest.mark.parametrize(
    ("digit_bits", "scale", "bias"),
    [
        (1, [0.05, -0.06, 0.051, 0.0], [-1.3, 0.2, 0.3, -2.0]),
        (4, [2e-5, 3e-5, -1e-5, 2.1e-5], [1e-4, 0, -1e-3, 3e-4]),
        (4, [1, 1, 1, 1], [0, 0, 0, 0]),
    ],
)
def test_the_class_is_the_first_with_the_largest_score(digit_bits, scale, bias):
    unit = Ranker(4, 9, digit_bits)
    output = Output(layer="a", scale=scale, bias=bias, source_shape=(4,))
    held = Format(
        shape=(1, 1, 1), tables=1, code_bits=1, outputs=[(5, 16)], value_bits=9, classes=4
    )
    frames = [[255] * 5, [-256] * 5, [3, 7, 7, 2, 200], [-256, 255, -256, 255, 0]]
    frames += np.random.default_rng(0).integers(-60, 60, (8, 5)).tolist()

    async def source(ctx):
        await send(ctx, unit.fill, factors(output, held, digit_bits), RNG)
        items = [{"value": x, "last": k == 4} for frame in frames for k, x in enumerate(frame)]
        await send(ctx, unit.i, items, RNG)

    async def bench(ctx):
        for frame in frames:
            assert [x.value for x in await receive(ctx, unit.o, 5, RNG)] == frame
            terms = zip(frame, output.scale.tolist(), output.bias.tolist(), strict=False)
            scores = [x * Fraction(a) + Fraction(b) for x, a, b in terms]
            assert ctx.get(unit.best) == scores.index(max(scores))

    simulate(unit, bench, source)
