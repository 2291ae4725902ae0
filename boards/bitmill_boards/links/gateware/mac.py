"""Gigabit Ethernet frames: the preamble, the checksum and the gap. Only this runs at 125 MHz.

Frames are streams of 32-bit words. Two bytes precede each, so that its IP header is aligned.
"""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.links.gateware.beats import arriving, leaving
from bitmill_boards.links.gateware.crc import Crc

GMII = data.StructLayout({"data": 8, "valid": 1, "error": 1})
LEAD = bytes([0x55, 0xD5])
"""The two bytes before a frame that is sent: the end of its preamble."""

_GAP_BYTES = 12
_PREAMBLE_BYTES = 8


class FrameReceiver(wiring.Component):
    """Gives each whole word of a frame, its checksum's too. It cannot wait for `frames`."""

    gmii: In(GMII)  # type: ignore[valid-type]
    frames: Out(arriving(32, always_ready=False))  # type: ignore[valid-type]

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.crc = crc = Crc(8)
        gmii, out = Signal(GMII), self.frames
        within, damaged, ended, place = Signal(), Signal(), Signal(), Signal(2)
        m.d.comb += [crc.data.eq(gmii.data), crc.enable.eq(1), crc.clear.eq(~within)]
        m.d.sync += [
            gmii.eq(self.gmii),
            within.eq(gmii.valid & (within | (gmii.data == LEAD[-1]))),
            damaged.eq(within & damaged | gmii.valid & gmii.error),
            place.eq(Mux(within, place + 1, len(LEAD))),
            out.payload.data.eq(Cat(out.payload.data[8:], gmii.data)),
            out.payload.end.eq(ended),
            out.payload.intact.eq(crc.intact & ~damaged),
        ]
        m.d.comb += ended.eq(within & ~gmii.valid)
        m.d.sync += out.valid.eq(ended | within & place.all())
        return m


class FrameTransmitter(wiring.Component):
    """Sends frames that need no padding. Once one has begun, a word is due every 4 cycles."""

    frames: In(leaving(32))  # type: ignore[valid-type]
    gmii: Out(GMII)  # type: ignore[valid-type]

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.crc = crc = Crc(8)
        frames, word, last = self.frames, Signal(32), Signal()
        count, load, sending = Signal(4), Signal(), Signal()
        uncovered = Signal(len(LEAD))
        m.d.sync += [
            count.eq(count + 1),
            word.eq(word[8:]),
            uncovered.eq(uncovered[1:]),
            frames.ready.eq(load),
            crc.data.eq(word),
            crc.clear.eq(uncovered[0]),
            Cat(crc.emit, sending).eq(0),
            self.gmii.data.eq(Mux(crc.emit, crc.trailer, crc.data)),
            self.gmii.valid.eq(sending),
        ]
        m.d.comb += crc.enable.eq(1)
        with m.If(load):
            m.d.sync += [word.eq(frames.payload.data), last.eq(frames.payload.last | ~frames.valid)]
        with m.FSM():
            with m.State("idle"):
                m.d.sync += count.eq(len(LEAD))
                with m.If(frames.valid):
                    m.next = "preamble"
            with m.State("preamble"):
                m.d.sync += [sending.eq(1), crc.data.eq(LEAD[0]), uncovered.eq(-1)]
                with m.If(count == _PREAMBLE_BYTES - 1):
                    m.d.comb += load.eq(1)
                    m.next = "data"
            with m.State("data"):
                m.d.sync += sending.eq(1)
                with m.If(count[:2].all()):
                    m.d.comb += load.eq(~last)
                    with m.If(last):
                        m.next = "checksum"
            with m.State("checksum"):
                m.d.sync += [sending.eq(1), crc.emit.eq(1)]
                with m.If(count[:2].all()):
                    m.d.sync += count.eq(1)
                    m.next = "gap"
            with m.State("gap"):
                with m.If(count == _GAP_BYTES):
                    m.next = "idle"
        return m
