"""An Ethernet wire: frames at the PHY's clock, and UDP at the core's."""

from typing import Any

from amaranth import DomainRenamer, Module
from amaranth.lib import wiring
from amaranth.lib.fifo import AsyncFIFO
from amaranth.lib.wiring import In, Out

from bitmill_boards.links.gateware.beats import wire_signature
from bitmill_boards.links.gateware.mac import GMII, FrameReceiver, FrameTransmitter
from bitmill_boards.links.gateware.udp import PEER, Builder, Parser, Station

DOMAIN = "ethernet"
_CROSSING_WORDS = 16


class EthernetWire(wiring.Component):
    """`rx` and `tx` belong to the clock domain `DOMAIN`, whose clock may stop at any time."""

    def __init__(self, station: Station) -> None:
        self._station = station
        super().__init__(
            {"rx": In(GMII), "tx": Out(GMII), "wire": Out(wire_signature(32, PEER.size))}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        receiver, transmitter = FrameReceiver(), FrameTransmitter()
        m.submodules.receiver = DomainRenamer(DOMAIN)(receiver)
        m.submodules.transmitter = DomainRenamer(DOMAIN)(transmitter)
        m.submodules.parser = parser = Parser(self._station)
        m.submodules.builder = builder = Builder(self._station)
        m.submodules.inward = _crossing(m, receiver.frames, DOMAIN, parser.frames, "sync")
        m.submodules.outward = _crossing(m, builder.frames, "sync", transmitter.frames, DOMAIN)
        wiring.connect(m, parser.requests, wiring.flipped(self.wire.requests))
        wiring.connect(m, wiring.flipped(self.wire.replies), builder.replies)
        m.d.comb += [
            receiver.gmii.eq(self.rx),
            self.tx.eq(transmitter.gmii),
            self.wire.sender.eq(parser.peer),
            builder.peer.eq(parser.peer),
            builder.asked.eq(parser.asked),
            builder.recipient.eq(self.wire.recipient),
            builder.length.eq(self.wire.length),
        ]
        return m


def _crossing(m: Module, source: Any, writer: str, sink: Any, reader: str) -> AsyncFIFO:
    width = source.payload.shape().size
    fifo = AsyncFIFO(width=width, depth=_CROSSING_WORDS, w_domain=writer, r_domain=reader)
    m.d.comb += [
        fifo.w_data.eq(source.payload),
        fifo.w_en.eq(source.valid),
        source.ready.eq(fifo.w_rdy),
        sink.payload.eq(fifo.r_data),
        sink.valid.eq(fifo.r_rdy),
        fifo.r_en.eq(sink.ready),
    ]
    return fifo
