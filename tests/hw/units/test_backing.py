"""The two backing stores. tests/sim runs the AXI4 one against a third party's bus model too."""

from types import SimpleNamespace

import pytest

from bitmill_hw.frame import Backing
from bitmill_hw.units.backing import AxiBacking, InternalBacking
from support import gateware

BASE = 0x4000_1000


def axi_memory(bus, words, rng):
    """Helpers that serve bursts in order, and pause at random."""

    def channel(name, payload):
        handshake = {flag: getattr(bus, name + flag) for flag in ("valid", "ready")}
        return SimpleNamespace(payload=getattr(bus, name + payload), **handshake)

    async def burst(ctx, name):
        await gateware.until(ctx, getattr(bus, name + "valid"))
        length = ctx.get(getattr(bus, name + "len"))
        (address,) = await gateware.receive(ctx, channel(name, "addr"), 1, rng)
        first = (address - BASE) // 4
        assert first // 16 == (first + length) // 16
        return range(first, first + length + 1)

    async def reads(ctx):
        while addresses := await burst(ctx, "ar"):
            await gateware.send(ctx, channel("r", "data"), [words[k] for k in addresses], rng)

    async def writes(ctx):
        while addresses := await burst(ctx, "aw"):
            for address in addresses:
                assert ctx.get(bus.wlast) == (address == addresses[-1])
                (words[address],) = await gateware.receive(ctx, channel("w", "data"), 1, rng)
            await gateware.send(ctx, channel("b", "resp"), [0], rng)

    return reads, writes


@pytest.mark.parametrize("kind", ["axi", "internal"])
def test_ranges_read_back_what_was_last_written(rng, kind):
    frame, axi = gateware.frame(backing=Backing(kind=kind, words=128)), kind == "axi"
    store, words, expected = (AxiBacking if axi else InternalBacking)(frame), {}, {}

    async def start(ctx, port, beats):
        for each in store.read, store.write:
            ctx.set(each.beats, {"first": beats[0], "last": beats[-1]})
        await gateware.pulse(ctx, port.start)

    async def bench(ctx):
        if axi:
            ctx.set(store.base, BASE)
        for beats in range(3, 70), range(16, 32), range(47, 48), range(63, 65):
            values = rng.integers(1 << 32, size=len(beats)).tolist()
            expected.update(zip(beats, values, strict=True))
            await start(ctx, store.write, beats)
            await gateware.send(ctx, store.write.data, values, rng)
            await gateware.until(ctx, ~store.write.busy)
            assert not axi or words == expected
        for beats in range(3, 70), range(15, 16), range(30, 49):
            await start(ctx, store.read, beats)
            found = await gateware.receive(ctx, store.read.data, len(beats), rng)
            assert found == [expected[address] for address in beats]
            await ctx.tick().repeat(5)
            assert not ctx.get(store.read.data.valid)

    gateware.simulate(store, bench, *(axi_memory(store.bus, words, rng) if axi else ()))
