"""An AXI4 slave for the SDRAM controller."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.fifo import SyncFIFOBuffered
from amaranth.lib.wiring import In, Out

from bitmill_boards.memories.gateware.controller import CHUNK_BITS, Geometry, native_port

_CHUNK = 1 << CHUNK_BITS
_READ_WORDS = 2 * _CHUNK


class AxiPort(wiring.Component):
    """Takes incrementing bursts of whole words, with an ID of 0.

    A chunk is offered only when it cannot stall, so a master that holds one direction up never
    blocks the other, or a refresh.
    """

    def __init__(self, axi: wiring.Signature, geometry: Geometry) -> None:
        self._geometry = geometry
        super().__init__({"axi": In(axi), "native": Out(native_port(geometry))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        axi, native, bits = self.axi, self.native, self._geometry.word_bits
        m.submodules.written = written = SyncFIFOBuffered(width=bits, depth=_CHUNK + 1)
        m.submodules.read = read = SyncFIFOBuffered(width=bits + 1, depth=_READ_WORDS + 1)
        m.d.comb += [
            written.w_data.eq(axi.wdata),
            written.w_en.eq(axi.wvalid & axi.wready),
            native.write_word.eq(written.r_data),
            written.r_en.eq(native.take),
            read.w_data.eq(native.read_word.payload),
            read.w_en.eq(native.read_word.valid),
            Cat(axi.rdata, axi.rlast).eq(read.r_data),
            axi.rvalid.eq(read.r_rdy),
            read.r_en.eq(axi.rready),
        ]
        # Much of the core waits on this, so it comes straight from a flip-flop.
        room = (written.level < written.depth - taken for taken in (1, 0))
        m.d.sync += axi.wready.eq(Mux(written.w_en, *room))
        unanswered = Signal(3)
        m.d.sync += unanswered.eq(unanswered + native.written - (axi.bvalid & axi.bready))
        m.d.comb += axi.bvalid.eq(unanswered != 0)
        self._cut(m, "aw", native.writes, 0, written.w_en, ~unanswered[-1])
        self._cut(m, "ar", native.reads, _READ_WORDS, axi.rvalid & axi.rready, 1)
        return m

    def _cut(
        self, m: Module, channel: str, out: Any, credit: int, earns: Any, allowed: Any
    ) -> None:
        """Cut a channel's bursts into chunks, and offer each once there is `credit` for it."""
        valid, ready, first, length = (
            getattr(self.axi, channel + name) for name in ("valid", "ready", "addr", "len")
        )
        address = Signal(self._geometry.address_bits, reset_less=True)
        more, pending, cut = Signal.like(length, reset_less=True), Signal(), Signal()
        room, chunk = ~address[:CHUNK_BITS], out.payload
        m.d.comb += ready.eq(~pending)
        with m.If(~pending):
            byte_bits = (self._geometry.word_bits // 8).bit_length() - 1
            m.d.sync += [pending.eq(valid), address.eq(first[byte_bits:]), more.eq(length)]
        with m.Elif(~cut):
            fits = more <= room
            m.d.sync += [
                cut.eq(1),
                chunk.eq(Cat(address, Mux(fits, more, room)[:CHUNK_BITS], fits)),
                address.eq((address[CHUNK_BITS:] + 1) << CHUNK_BITS),
                more.eq(more - room - 1),
                pending.eq(~fits),
            ]

        words, earned, spent = Signal(range(_READ_WORDS + 1), init=credit), Signal(), Signal()
        m.d.sync += [earned.eq(earns), spent.eq(out.valid & out.ready)]
        m.d.sync += words.eq(words + earned + Mux(spent, -1 - chunk.more, 0))
        m.d.sync += out.valid.eq(
            cut & ~spent & (words > chunk.more) & allowed & ~(out.valid & out.ready)
        )
        with m.If(spent):
            m.d.sync += cut.eq(0)
