"""The bridge to LiteDRAM, between a master that stalls and a native port that cannot."""

import random
from collections import deque

import pytest
from litedram.common import LiteDRAMNativePort
from litex.gen.sim import passive, run_simulation
from litex.soc.interconnect import axi

from bitmill_hw.litex.dram import DramPort

ORIGIN, LATENCY = 0x4000_0000, 24


def offer(channel, rng, stalls, **fields):
    while rng.random() < stalls:
        yield
    for name, value in (fields | {"valid": 1}).items():
        yield getattr(channel, name).eq(value)
    yield
    while not (yield channel.ready):
        yield
    yield channel.valid.eq(0)


def exchange(lanes, writes, reads, stalls):
    """Write and read bursts at once. Returns the memory, the words read, and the reads' cycles."""
    bus, port = axi.AXIInterface(data_width=32), LiteDRAMNativePort("both", 12, 32 * lanes)
    rng, memory, words, cycles = random.Random(0), list(range(512)), [], []

    @passive
    def controller():
        due = deque([None] * LATENCY)
        for _ in range(3000):
            taken = (yield port.cmd.valid) and (yield port.cmd.ready)
            due.append(((yield port.cmd.we), (yield port.cmd.addr) * lanes) if taken else None)
            if (now := due.popleft()) and now[0]:
                assert (yield port.wdata.valid), "the line to write is not there"
                data, enables = (yield port.wdata.data), (yield port.wdata.we)
                for lane in (x for x in range(lanes) if enables >> 4 * x & 15):
                    memory[now[1] + lane] = data >> 32 * lane & 0xFFFFFFFF
            assert not now or now[0] or (yield port.rdata.ready), "a line that was read is lost"
            write, first = due[0] or (None, 0)
            yield port.wdata.ready.eq(write == 1)
            yield port.rdata.valid.eq(write == 0)
            yield port.rdata.data.eq(sum(memory[first + x] << 32 * x for x in range(lanes)))
            yield port.cmd.ready.eq(rng.random() >= stalls / 2)
            yield
        pytest.fail("the bridge hangs")

    def requests(channel, bursts):
        for first, count in bursts:
            yield from offer(channel, rng, stalls, addr=ORIGIN + 4 * first, len=count - 1)

    def write_data():
        for first, count in writes:
            for k in range(count):
                fields = {"data": 1000 + first + k, "strb": 15, "last": k == count - 1}
                yield from offer(bus.w, rng, stalls, **fields)

    def responses():
        yield bus.b.ready.eq(1)
        for _ in writes:
            yield
            while not (yield bus.b.valid):
                yield
        yield from [None] * (LATENCY + 2)

    def read_data():
        while len(words) < sum(count for _, count in reads):
            yield bus.r.ready.eq(rng.random() >= stalls)
            yield
            cycles.append(1)
            if (yield bus.r.valid) and (yield bus.r.ready):
                words.append(((yield bus.r.data), (yield bus.r.last)))

    masters = requests(bus.aw, writes), requests(bus.ar, reads), write_data(), responses()
    run_simulation(DramPort(bus, port, ORIGIN), [controller(), *masters, read_data()])
    return memory, words, len(cycles)


@pytest.mark.parametrize("lanes", [1, 4, 32])
def test_ragged_bursts_go_both_ways_at_once(lanes):
    writes = [(1, 1), (3, 13), (16, 16), (37, 2), (41, 6), (63, 1)]
    reads = [(257, 15), (272, 16), (288, 16), (304, 16), (320, 16), (339, 1), (350, 2), (352, 5)]
    memory, words, _ = exchange(lanes, writes, reads, stalls=0.6)
    written = {x for first, count in writes for x in range(first, first + count)}
    assert memory == [x + 1000 * (x in written) for x in range(512)]
    assert words == [(first + k, k == count - 1) for first, count in reads for k in range(count)]


def test_a_long_read_takes_a_cycle_a_word():
    cycles = exchange(4, [], [(first, 16) for first in range(0, 160, 16)], stalls=0)[2]
    assert cycles <= 160 + LATENCY + 8
