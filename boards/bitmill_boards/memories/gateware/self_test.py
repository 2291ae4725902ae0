"""A test of every data and address line of a memory, at power-up."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.memories.gateware.controller import CHUNK_BITS

_TAPS = 0xA3000000
"""Of a 32-bit shift register with the longest period."""
_SEED = 0x5EED1E55


class SelfTest(wiring.Component):
    """Writes pseudo-random bursts at each power of two and at 0, and then reads them all back.

    A stuck or shorted address line makes two bursts overlap. When it is `done`, it joins `core`
    to `memory`, and `faults` has the bits that were ever wrong, folded into 32.
    """

    def __init__(self, axi: wiring.Signature, address_bits: int) -> None:
        self._address_bits = address_bits
        super().__init__({"core": In(axi), "memory": Out(axi), "done": Out(1), "faults": Out(32)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, pattern = self.memory, Signal(32, init=_SEED)
        wiring.connect(m, wiring.flipped(self.core), wiring.flipped(bus))
        place, reading = Signal(self._address_bits - CHUNK_BITS, init=1), Signal()
        count, asking, sending = Signal(CHUNK_BITS), Signal(init=1), Signal(init=1)
        with m.If(~self.done):
            address = (place << CHUNK_BITS) * (len(bus.wdata) // 8)
            more = (1 << CHUNK_BITS) - 1
            m.d.comb += [
                bus.awaddr.eq(address), bus.awlen.eq(more), bus.awvalid.eq(asking & ~reading),
                bus.araddr.eq(address), bus.arlen.eq(more), bus.arvalid.eq(asking & reading),
                bus.wdata.eq(pattern.replicate(2)), bus.wlast.eq(count == more),
                bus.wvalid.eq(sending), Cat(bus.bready, bus.rready).eq(-1),
                Cat(self.core.bvalid, self.core.rvalid).eq(0),
            ]  # fmt: skip
            with m.If(Mux(reading, bus.arready, bus.awready)):
                m.d.sync += asking.eq(0)
            with m.If(sending & bus.wready | bus.rvalid):
                m.d.sync += pattern.eq(pattern[1:] ^ Mux(pattern[0], _TAPS, 0))
                m.d.sync += [count.eq(count + 1), sending.eq(sending & ~count.all())]
            with m.If(bus.rvalid):
                halves = (bus.rdata[k : k + 32] ^ pattern for k in range(0, len(bus.rdata), 32))
                m.d.sync += self.faults.eq(self.faults | next(halves) | next(halves, 0))
            with m.If(bus.bvalid | bus.rvalid & bus.rlast):
                m.d.sync += [place.eq(place << 1), asking.eq(1), sending.eq(~reading)]
                with m.If(place == 0):
                    m.d.sync += [place.eq(1), pattern.eq(_SEED), sending.eq(0)]
                    m.d.sync += [reading.eq(1), self.done.eq(reading)]
        return m
