"""The registers, against a sequencer that the test plays itself."""

from types import SimpleNamespace

from bitmill_hw.frame import Backing
from bitmill_hw.registers import Register, command
from bitmill_hw.units.control import Control
from support import gateware

HASH = 0x1234_ABCD
BUSY, DONE, FAILED = 1, 2, 4


async def write(ctx, bus, register, value, strobes=0b1111):
    """Return the response."""
    for port, level in (bus.awaddr, register), (bus.wdata, value), (bus.wstrb, strobes):
        ctx.set(port, level)
    ctx.set(bus.awvalid, 1)
    ctx.set(bus.wvalid, 1)
    await gateware.until(ctx, bus.awready & bus.wready)
    ctx.set(bus.awvalid, 0)
    ctx.set(bus.wvalid, 0)
    ctx.set(bus.bready, 1)
    await gateware.until(ctx, bus.bvalid)
    return ctx.get(bus.bresp)


async def read(ctx, bus, register, rng):
    address = SimpleNamespace(payload=bus.araddr, valid=bus.arvalid, ready=bus.arready)
    await gateware.send(ctx, address, [register], rng)
    answer = SimpleNamespace(payload=bus.rdata, valid=bus.rvalid, ready=bus.rready)
    return (await gateware.receive(ctx, answer, 1, rng))[0]


def test_only_whole_writes_change_a_register(rng):
    unit = Control(gateware.frame(), HASH)

    async def bench(ctx):
        assert await write(ctx, unit.bus, Register.MODEL, 0xFEED_F00D) == 0
        assert await write(ctx, unit.bus, Register.MODEL, 7, strobes=0b0011) == 2
        await write(ctx, unit.bus, Register.DESIGN, 0)
        await write(ctx, unit.bus, Register.BATCHES, 300)
        assert ctx.get(unit.job.batches) == 300
        names = Register.IDENTITY, Register.DESIGN, Register.MODEL, Register.MEMORY_BASE
        return [await read(ctx, unit.bus, name, rng) for name in names]

    assert gateware.simulate(unit, bench) == [0x424D_4C31, HASH, 0xFEED_F00D, 0]


def test_a_job_is_counted_from_its_first_input_and_interrupts_at_its_end(rng):
    unit = Control(gateware.frame(), HASH)

    async def sequencer(ctx):
        await gateware.until(ctx, unit.job.run)
        ctx.set(unit.job.busy, 1)
        await ctx.tick().repeat(50)
        await gateware.pulse(ctx, unit.took_input)
        await ctx.tick().repeat(98)
        await gateware.pulse(ctx, unit.gave_last)
        await ctx.tick().repeat(10)
        ctx.set(unit.job.busy, 0)

    async def bench(ctx):
        await write(ctx, unit.bus, Register.COMMAND, command("run"))
        await ctx.tick().repeat(3)
        seen = [await read(ctx, unit.bus, Register.STATUS, rng)]
        await gateware.until(ctx, unit.interrupt)
        seen += [await read(ctx, unit.bus, x, rng) for x in (Register.STATUS, Register.CYCLES)]
        await write(ctx, unit.bus, Register.COMMAND, command("acknowledge"))
        await ctx.tick()
        return *seen, ctx.get(unit.interrupt)

    assert gateware.simulate(unit, bench, sequencer) == (BUSY, DONE, 100, 0)


def test_external_memory_needs_a_base_and_a_reset_waits_for_its_bursts(rng):
    unit, starts = Control(gateware.frame(backing=Backing(kind="axi", words=128)), HASH), []

    async def sequencer(ctx):
        while True:
            await gateware.until(ctx, unit.job.run)
            starts.append(ctx.get(unit.memory_base))

    async def bench(ctx):
        await write(ctx, unit.bus, Register.COMMAND, command("run"))
        await ctx.tick()
        assert await read(ctx, unit.bus, Register.STATUS, rng) == DONE | FAILED
        await write(ctx, unit.bus, Register.MEMORY_BASE, 0x8000)
        await write(ctx, unit.bus, Register.COMMAND, command("run"))
        ctx.set(unit.active, 1)
        await write(ctx, unit.bus, Register.COMMAND, command("reset"))
        for _ in range(20):
            assert not (await ctx.tick().sample(unit.abort))[2]
        assert await read(ctx, unit.bus, Register.STATUS, rng) == BUSY
        ctx.set(unit.active, 0)
        await gateware.until(ctx, unit.abort)

    gateware.simulate(unit, bench, sequencer)
    assert starts == [0x8000]
