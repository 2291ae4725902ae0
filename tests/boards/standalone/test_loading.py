"""The gateware that reads a stored model, checks it, and loads the core."""

import random

import pytest
from amaranth import Module, ResetInserter
from amaranth.lib import wiring

from bitmill_boards.standalone.gateware.control import Controller
from bitmill_boards.standalone.gateware.stores import FlashReader, RomReader
from bitmill_boards.standalone.gateware.verifier import Verifier
from bitmill_boards.standalone.image import sealed
from bitmill_hw import registers
from bitmill_hw.registers import Register
from support.gateware import pulse, receive, send, simulate, until

BODY, SEED = b"seven weights", 0x1234
IMAGE = sealed(BODY, SEED)


@pytest.mark.parametrize("mhz", [12, 100])
def test_a_flash_is_woken_given_time_and_then_read_from_its_address(mhz):
    reader, selections, rises = FlashReader(0x123456, mhz), [], []

    async def flash(ctx):
        pins, bits, selected, clock = reader.flash, "", False, 0
        data = "".join(f"{byte:08b}" for byte in IMAGE)
        for cycle in range(1 << 20):
            _, _, cs_n, clk, copi = await ctx.tick().sample(pins.cs_n, pins.clk, pins.copi)
            if not cs_n and not selected:
                selections.append([cycle, cycle, ""])
            if not cs_n and clk and not clock:
                selections[-1][1:] = cycle, (bits := selections[-1][2] + str(copi))
                rises.append(cycle)
            ctx.set(pins.cipo, int(data[len(bits) - 32]) if len(bits) >= 32 and not clk else 0)
            if len(bits) > 32 and clk:
                ctx.set(pins.cipo, int(data[len(bits) - 33]))
            selected, clock = not cs_n, clk

    got = simulate(reader, lambda ctx: receive(ctx, reader.o, 12, random.Random(0)), flash)
    (_, woken, wake), (asked, _, read) = selections
    assert (int(wake, 2), len(wake), int(read[:32], 2)) == (0xAB, 8, 0x03123456)
    assert (asked - woken) / mhz > 30 and mhz / (rises[1] - rises[0]) <= 25
    assert bytes(got) == IMAGE[:12]


def verify(image, seed=SEED):
    """The bytes that were passed on, and whether the verifier was content."""
    m, passed = Module(), []
    m.submodules.verifier = verifier = Verifier(seed)
    rom = RomReader(image)
    m.submodules.rom = ResetInserter(verifier.rewind)(rom)
    wiring.connect(m, rom.o, verifier.i)

    async def sink(ctx):
        while True:
            passed.extend(await receive(ctx, verifier.body, 1, random.Random(len(passed))))

    async def bench(ctx):
        await until(ctx, verifier.done | verifier.failed)
        await ctx.tick().repeat(20)
        assert ctx.get(verifier.done) != ctx.get(verifier.failed)
        return bool(ctx.get(verifier.done))

    content = simulate(m, bench, sink)
    return bytes(passed), content


def test_an_intact_image_is_passed_on_once():
    assert verify(IMAGE) == (BODY, True)


@pytest.mark.parametrize("place", [0, 1, 3, 5, 8, len(IMAGE) - 5, len(IMAGE) - 1])
def test_none_of_a_damaged_image_is_passed_on(place):
    damaged = bytearray(IMAGE)
    damaged[place] ^= 0x10
    assert verify(bytes(damaged)) == (b"", False)


def test_a_blank_store_and_another_designs_image_fail():
    assert verify(b"\xff" * 16) == verify(bytes(16)) == verify(IMAGE, SEED + 1) == (b"", False)


def test_the_controller_loads_runs_restarts_and_stops_at_a_bus_error():
    unit, writes, statuses = Controller(32, batches=7), [], [0, 0, 1, 1, 0, 4]
    bus = unit.bus

    async def core(ctx):
        ctx.set(bus.arready, 1)
        while True:
            _, _, writing, reading = await ctx.tick().sample(bus.awvalid, bus.arvalid)
            if writing:
                writes.append((ctx.get(bus.awaddr), ctx.get(bus.wdata)))
                await pulse(ctx, bus.awready)
                ctx.set(unit.interrupt, 0)
                await pulse(ctx, bus.bvalid)
            elif reading:
                ctx.set(bus.rdata, statuses.pop(0))
                await pulse(ctx, bus.rvalid)

    async def bench(ctx):
        ctx.set(unit.memory_base, 0x5000)
        await ctx.tick().repeat(9)
        assert not writes
        ctx.set(unit.memory_ready, 1)
        await send(ctx, unit.beats, [11, 22], random.Random(0))
        await until(ctx, unit.feeding)
        await ctx.tick().repeat(3)
        ctx.set(unit.interrupt, 1)
        await ctx.tick().repeat(9)
        assert not ctx.get(unit.loaded)
        ctx.set(unit.verified, 1)
        for event in unit.interrupt, unit.restart, unit.interrupt:
            await until(ctx, unit.running)
            assert ctx.get(unit.loaded)
            await pulse(ctx, event)
        await ctx.tick().repeat(20)
        return ctx.get(unit.failed), ctx.get(unit.loaded), ctx.get(unit.feeding)

    assert simulate(unit, bench, core) == (1, 0, 0) and not statuses
    settings = {
        Register.MEMORY_BASE: 0x5000,
        Register.BATCHES: 7,
        Register.ENTRY: 11,
        Register.STOP: 22,
    }
    commands = map(registers.command, ("obey", "run", "run", "reset", "run"))
    assert writes == [*settings.items(), *((Register.COMMAND, x) for x in commands)]
