"""Checking a stored model before any of it is used."""

from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.links.gateware.crc import Crc

LENGTH_BITS = 24


class Verifier(wiring.Component):
    """Reads an image twice: once to check it, and once to pass its body on and check it again.

    An image is the body's length in four bytes, most significant first, and then the body. Each of
    the two is followed by its `zlib.crc32` from `seed`, so a blank flash fails at once.

    Members
    -------
    rewind : Out
        The source must start again from its first byte.
    done, failed : Out
        One of them rises in the end, and stays high.
    """

    def __init__(self, seed: int) -> None:
        self._seed, octets = seed, stream.Signature(8)
        flags = dict.fromkeys(("rewind", "done", "failed"), Out(1))
        super().__init__({"i": In(octets), "body": Out(octets), **flags})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        source, body = self.i, self.body
        m.submodules.crc = crc = Crc(8, self._seed)
        left, count = Signal(LENGTH_BITS, reset_less=True), Signal(2)
        past_header, trusted = Signal(), Signal()
        m.d.comb += [crc.data.eq(source.payload), crc.enable.eq(source.valid & source.ready)]
        m.d.comb += body.payload.eq(source.payload)

        def four_bytes(then: str) -> None:
            m.d.comb += source.ready.eq(1)
            with m.If(source.valid):
                m.d.sync += count.eq(count + 1)
                with m.If(count == 3):
                    m.next = then

        with m.FSM():
            with m.State("rewind"):
                m.d.comb += [self.rewind.eq(1), crc.clear.eq(1)]
                m.next = "length"
            with m.State("length"):
                four_bytes("checksum")
                with m.If(source.valid):
                    m.d.sync += left.eq(Cat(source.payload, left))
            with m.State("body"):
                m.d.comb += body.valid.eq(source.valid & trusted)
                m.d.comb += source.ready.eq(body.ready | ~trusted)
                with m.If(crc.enable):
                    m.d.sync += left.eq(left - 1)
                    with m.If(left == 1):
                        m.next = "checksum"
            with m.State("checksum"):
                four_bytes("verdict")
            with m.State("verdict"):
                m.d.comb += crc.clear.eq(1)
                m.d.sync += past_header.eq(~past_header)
                with m.If(~crc.intact):
                    m.d.sync += self.failed.eq(1)
                    m.next = "rest"
                with m.Elif(~past_header):
                    m.next = "body"
                with m.Elif(~trusted):
                    m.d.sync += trusted.eq(1)
                    m.next = "rewind"
                with m.Else():
                    m.d.sync += self.done.eq(1)
                    m.next = "rest"
            with m.State("rest"):
                m.d.comb += self.rewind.eq(1)  # which lets go of a flash
        return m
