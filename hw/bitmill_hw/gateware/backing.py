"""The backing store: one pair of ports, on AXI4 memory or on a single-port RAM."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import isa, registers
from bitmill_hw.design import Design
from bitmill_hw.gateware.memory import instantiate
from bitmill_hw.gateware.pipeline import wire

_BURST_BITS = 4
"""Bursts stay within aligned runs of 16 beats: legal on AXI3 too, and never across 4 KiB."""
_INCREMENTING = 1
_BUFFERABLE_AND_MODIFIABLE = 0b0011


def backing_port(design: Design, flow: wiring.Flow) -> wiring.Signature:
    """After `start`, a steady range of beats moves through `data`. `busy` lags by a cycle."""
    return wiring.Signature(
        {
            "start": Out(1),
            "beats": Out(isa.backing_range(design)),
            "data": flow(stream.Signature(design.bus_bits)),
            "busy": In(1),
        }
    )


def _ports(design: Design) -> dict[str, Any]:
    return {"read": In(backing_port(design, In)), "write": In(backing_port(design, Out))}


def axi_master(design: Design) -> wiring.Signature:
    request = {"id": 1, "addr": 32, "len": 8, "size": 3, "burst": 2, "cache": 4, "prot": 3}
    channels = {
        "aw": (Out, request),
        "w": (Out, {"data": design.bus_bits, "strb": design.bus_bits // 8, "last": 1}),
        "b": (In, {"id": 1, "resp": 2}),
        "ar": (Out, request),
        "r": (In, {"id": 1, "data": design.bus_bits, "resp": 2, "last": 1}),
    }
    members: dict[str, Any] = {}
    for channel, (flow, fields) in channels.items():
        members |= {channel + name: flow(width) for name, width in fields.items()}
        members |= {f"{channel}valid": flow(1), f"{channel}ready": flow.flip()(1)}
    return wiring.Signature(members)


def _follow(m: Module, port: Any, moves: Any) -> tuple[Signal, Signal]:
    """The address of a port's next beat, and whether any remain."""
    address, active = Signal.like(port.beats.first, reset_less=True), Signal()
    with m.If(port.start):
        m.d.sync += [address.eq(port.beats.first), active.eq(1)]
    with m.Elif(moves):
        m.d.sync += [address.eq(address + 1), active.eq(address != port.beats.last)]
    return address, active


class AxiBacking(wiring.Component):
    """Reads and writes proceed at once, each with as many bursts outstanding as the slave takes.

    Members
    -------
    base : In
        The store's byte address, a multiple of 4 KiB.
    error : Out
        Pulses with a response that is not OKAY.
    active : Out
        A range is under way, and a reset would leave the slave with half a burst.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        status = {"error": Out(1), "active": Out(1)}
        super().__init__(_ports(design) | status | {"bus": Out(axi_master(design)), "base": In(32)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, read, write = self.bus, self.read, self.write
        self._request(m, "ar", read)
        requesting = self._request(m, "aw", write)

        sent = wire(m, bus.wvalid & bus.wready, name="sent")
        address, sending = _follow(m, write, sent)
        _, receiving = _follow(m, read, bus.rvalid & bus.rready)
        unanswered = Signal(len(address) - _BURST_BITS + 1)
        m.d.sync += [
            unanswered.eq(unanswered + (bus.awvalid & bus.awready) - bus.bvalid),
            self.error.eq(bus.rvalid & bus.rresp.any() | bus.bvalid & bus.bresp.any()),
        ]
        m.d.comb += [
            read.data.payload.eq(bus.rdata),
            read.data.valid.eq(bus.rvalid),
            bus.rready.eq(read.data.ready),
            bus.wdata.eq(write.data.payload),
            bus.wstrb.eq(-1),
            bus.wlast.eq(address[:_BURST_BITS].all() | (address == write.beats.last)),
            bus.wvalid.eq(write.data.valid),
            write.data.ready.eq(bus.wready),
            bus.bready.eq(1),
            self.active.eq(receiving | sending | write.busy),
            write.busy.eq(requesting | (unanswered != 0)),
        ]
        return m

    def _request(self, m: Module, channel: str, port: Any) -> Any:
        """Cut a port's range into bursts; returns whether any are still to be accepted."""
        valid, ready, address, length, size, burst, cache = (
            getattr(self.bus, channel + name)
            for name in ("valid", "ready", "addr", "len", "size", "burst", "cache")
        )
        byte_bits = (self._design.bus_bits // 8).bit_length() - 1
        first, last = Signal.like(port.beats.first, reset_less=True), port.beats.last
        pending = Signal()
        final = first[_BURST_BITS:] == last[_BURST_BITS:]
        page = self.base[registers.PAGE_BITS :] << registers.PAGE_BITS
        with m.If(port.start):
            m.d.sync += [first.eq(port.beats.first), pending.eq(1)]
        with m.Elif(pending & ~valid):
            m.d.sync += [
                valid.eq(1),
                address.eq(page + (first << byte_bits)),
                length.eq((Mux(final, last, -1) - first)[:_BURST_BITS]),
                first.eq((first[_BURST_BITS:] + 1) << _BURST_BITS),
                pending.eq(~final),
            ]
        with m.If(valid & ready):
            m.d.sync += valid.eq(0)
        m.d.comb += [
            size.eq(byte_bits),
            burst.eq(_INCREMENTING),
            cache.eq(_BUFFERABLE_AND_MODIFIABLE),
        ]
        return pending | valid


class InternalBacking(wiring.Component):
    """A single-port RAM. A write takes the port only when no read beat is waiting on it."""

    def __init__(self, design: Design) -> None:
        self._design = design
        super().__init__(_ports(design))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        design, read, write = self._design, self.read, self.write
        reads, writes = Signal(), Signal()
        read_address, unread = _follow(m, read, reads)
        write_address, _ = _follow(m, write, writes)
        free = wire(m, ~read.data.valid | read.data.ready, name="free")
        m.d.sync += read.data.valid.eq(reads | ~free)
        m.d.comb += [
            writes.eq(write.data.valid & free),
            reads.eq(unread & free & ~write.data.valid),
            write.data.ready.eq(free),
        ]
        address = Mux(writes, write_address, read_address)
        instantiate(
            m, "bitmill_single_port_ram", "store", design.program_limit, p_WIDTH=design.bus_bits,
            i_enable=reads | writes, i_write=writes, i_address=address,
            i_write_data=write.data.payload, o_read_data=read.data.payload,
        )  # fmt: skip
        return m
