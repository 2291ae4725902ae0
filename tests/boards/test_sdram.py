"""The SDRAM: its AXI4 port alone, and a whole board against a model of the chip."""

import itertools
import random
import subprocess

import pytest
from amaranth import Module
from amaranth.lib import wiring
from amaranth.sim import Simulator

from bitmill import BitmillError, MismatchError
from bitmill_boards import memories
from bitmill_boards.memories.gateware.controller import Command, Controller
from bitmill_boards.memories.gateware.port import AxiPort
from bitmill_boards.memories.sdram import Clocking
from bitmill_boards.top import core_signature
from support import boards


def test_a_narrow_chip_at_full_speed(tmp_path):
    target = boards.with_memory(tmp_path, "ulx3s-85f", frame_bytes=64)
    with boards.quick(target) as board:
        boards.assert_runs(target, board.port)


def test_a_stuck_data_line_is_named(colorlight):
    with boards.quick(colorlight, stuck_bits=1 << 17 | 1 << 3) as board:
        with pytest.raises(MismatchError, match="failed its test, on DQ3, DQ17"):
            boards.assert_runs(colorlight, board.port)


@pytest.mark.parametrize(("mhz", "rule"), [(60, "a refresh was missed"), (90, "200 us must pass")])
def test_the_model_fails_a_controller_at_another_clock(colorlight, monkeypatch, mhz, rule):
    start = subprocess.Popen

    def reclocked(command, **options):
        return start([f"mhz={mhz}" if x == "mhz=75.0" else x for x in command], **options)

    monkeypatch.setattr(subprocess, "Popen", reclocked)
    with pytest.raises(BitmillError, match=rule), boards.quick(colorlight) as board:
        with boards.connect(colorlight, board.port) as host:
            host.exchange(0, b"", 0, cycles=0)


def test_every_clock_samples_within_the_chips_window():
    """For a way there and back of 3.5 to 5.5 ns, an access time of 6 and a hold time of 2.5."""
    for mhz in range(25, 126):
        period, clocking = 1000 / mhz, Clocking.at(mhz)
        edge = clocking.inverted * period / 2 + clocking.delay_ns
        sampled = (clocking.read_latency - 3) * period
        assert edge + 6 + 5.5 <= sampled <= edge + period + 2.5 + 3.5, mhz
        assert 1.5 <= edge <= period - 1, mhz


@pytest.mark.parametrize("stalls", [0, 0.5])
def test_long_ragged_bursts_both_ways_at_once(colorlight, stalls):
    geometry = memories.of(colorlight.board).geometry._replace(data_bits=16)
    m, rng, latency = Module(), random.Random(0), 5
    axi = core_signature(colorlight.design).members["m_axi"].signature
    m.submodules.port = port = AxiPort(axi, geometry)
    # So slow a clock makes the wait at power-up short, and refreshes frequent.
    m.submodules.sdram = sdram = Controller(geometry, 10, latency)
    wiring.connect(m, port.native, sdram.native)
    bus, cells, cycles = port.axi, {}, itertools.count()
    bursts = [(5, 1), (6, 40), (120, 17), (255, 2), (512, 256)]

    async def chip(ctx):
        row, pipe, place, left = 0, [0] * (latency + 1), 0, 0
        async for *_, command, address, bank, data in ctx.tick().sample(
            sdram.command, sdram.address, sdram.bank, sdram.write_data
        ):
            assert next(cycles) < 8000, "the port hangs"
            row = address if command == Command.ACTIVATE else row
            if command in (Command.READ, Command.WRITE):
                place, left, writing = (row << 2 | bank) << 8 | address, 2, command == Command.WRITE
            if left and writing:
                cells[place] = data
            pipe = [*pipe[1:], cells.get(place, ~place & 0xFFFF) if left else 0]
            place, left = place + 1, max(0, left - 1)
            ctx.set(sdram.read_data, pipe[-latency])

    async def move(ctx, ours, theirs, *watched):
        while rng.random() < stalls:
            await ctx.tick()
        ctx.set(ours, 1)
        seen = await ctx.tick().sample(*watched).until(theirs)
        ctx.set(ours, 0)
        return seen

    def requests(channel, base):
        async def bench(ctx):
            for first, count in bursts:
                ctx.set(getattr(bus, f"{channel}addr"), 4 * (base + first))
                ctx.set(getattr(bus, f"{channel}len"), count - 1)
                await move(ctx, getattr(bus, f"{channel}valid"), getattr(bus, f"{channel}ready"))

        return bench

    async def writer(ctx):
        for word in (first + k for first, count in bursts for k in range(count)):
            ctx.set(bus.wdata, word * 0x10003)
            await move(ctx, bus.wvalid, bus.wready)

    async def responses(ctx):
        for _ in bursts:
            await move(ctx, bus.bready, bus.bvalid)
        await ctx.tick().repeat(8)
        words = [first + k for first, count in bursts for k in range(count)]
        assert {p: x for p, x in cells.items() if p % 2 == 0} == {2 * k: 3 * k for k in words}
        assert not ctx.get(bus.bvalid)

    async def reader(ctx):
        for first, count in bursts:
            for k in range(count):
                low = ~(2 * (4096 + first + k)) & 0xFFFF
                expected = low | (low - 1) << 16, k == count - 1
                assert await move(ctx, bus.rready, bus.rvalid, bus.rdata, bus.rlast) == expected

    simulator = Simulator(m)
    simulator.add_clock(1e-7)
    simulator.add_process(chip)
    for bench in requests("aw", 0), requests("ar", 4096), writer, responses, reader:
        simulator.add_testbench(bench)
    simulator.run()
