"""Driving one unit in Amaranth's own simulator."""

from collections import defaultdict

from amaranth.sim import Simulator

from bitmill_hw.frame import Array, Frame, Memory

DEPTHS = {memory.key: 512 for memory in Memory if memory != Memory.BACKING}


def frame(array="2x4x8", channels=2, **fields):
    defaults = {"bus_bits": 32, "extent_bits": 6, "span_bits": 3, "depths": DEPTHS}
    return Frame(array=Array.parse(array), channels=channels, **defaults | fields)


def simulate(unit, bench, *helpers):
    """Run coroutines against a unit until `bench` ends, and return what it does."""
    simulator, results = Simulator(unit), []

    async def main(ctx):
        results.append(await bench(ctx))

    async def watchdog(ctx):
        await ctx.delay(2e-4)
        raise TimeoutError

    simulator.add_clock(1e-8)
    simulator.add_testbench(main)
    for helper in (*helpers, watchdog):
        simulator.add_testbench(helper, background=True)
    simulator.run()
    return results[0]


class Script:
    """What to set a unit's ports to, and when to read them, by cycle. A port keeps its value."""

    def __init__(self):
        self._sets, self._gets = defaultdict(list), defaultdict(list)

    def set(self, cycle, port, value):
        self._sets[cycle].append((port, value))

    def get(self, cycle, port):
        self._gets[cycle].append(port)

    async def play(self, ctx):
        """Returns the values that were read, in order of time."""
        values = []
        for cycle in range(max([*self._sets, *self._gets]) + 1):
            for port, value in self._sets[cycle]:
                ctx.set(port, value)
            values += [ctx.get(port) for port in self._gets[cycle]]
            await ctx.tick()
        return values


def packed(values, bits):
    """Integers side by side, the first lowest."""
    return sum((int(value) & (1 << bits) - 1) << bits * k for k, value in enumerate(values))


def nested(constant):
    """The lists that an array of arrays holds."""
    return [list(row) for row in constant]


async def until(ctx, condition):
    """Wait for a clock edge at which it holds. Amaranth's own warns if a helper is left in it."""
    while not (await ctx.tick().sample(condition))[2]:
        pass


async def fill(ctx, port, sections, words, first=0):
    """Write a table. Each word has an integer for each of the `sections`' widths."""
    size = len(port.data)
    for address, word in enumerate(words, first):
        parts = zip(word, sections, strict=True)
        beats = [x >> k & (1 << size) - 1 for x, bits in parts for k in range(0, bits, size)]
        for beat, data in enumerate(beats):
            ctx.set(port, {"address": address, "beat": beat, "valid": 1, "data": data})
            await ctx.tick()
    ctx.set(port.valid, 0)
    await ctx.tick().repeat(4)


async def send(ctx, stream, payloads, rng):
    """With pauses at random."""
    for payload in payloads:
        while rng.random() < 0.3:
            await ctx.tick()
        ctx.set(stream.payload, payload)
        ctx.set(stream.valid, 1)
        await until(ctx, stream.ready)
        ctx.set(stream.valid, 0)


async def receive(ctx, stream, count, rng):
    """With pauses at random."""
    payloads = []
    while len(payloads) < count:
        ctx.set(stream.ready, ready := rng.random() < 0.6)
        _, _, valid, payload = await ctx.tick().sample(stream.valid, stream.payload)
        payloads += [payload] * bool(valid and ready)
    ctx.set(stream.ready, 0)
    return payloads


async def pulse(ctx, port):
    ctx.set(port, 1)
    await ctx.tick()
    ctx.set(port, 0)


def answering(probe, words, latency, read):
    """A helper that acts as a RAM, giving ``read(address)`` some cycles after each address."""

    async def helper(ctx):
        addresses = [0] * (latency - 1)
        while True:
            _, _, address = await ctx.tick().sample(probe)
            addresses.append(address)
            ctx.set(words, read(addresses.pop(0)))

    return helper
