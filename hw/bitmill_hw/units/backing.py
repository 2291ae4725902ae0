"""The backing store: one pair of ports, on AXI4 memory or on a single-port RAM."""

from types import SimpleNamespace
from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import registers
from bitmill_hw.frame import Frame
from bitmill_hw.units.memory import instantiate
from bitmill_hw.units.pipeline import delay_strobe, wire
from bitmill_hw.units.transfer import backing_range

READ_LATENCY = 2
"""What the registers on the way to and from the AXI4 port add to a read."""
_BURST_BITS = 4
"""Bursts stay within aligned runs of 16 beats: legal on AXI3 too, and never across 4 KiB."""
_INCREMENTING = 1
_BUFFERABLE_AND_MODIFIABLE = 0b0011


def backing_port(frame: Frame, flow: wiring.Flow) -> wiring.Signature:
    """Return the signature of a port.

    After `start`, a steady range of beats moves through `data`. `busy` lags by a cycle.
    """
    return wiring.Signature(
        {
            "start": Out(1),
            "beats": Out(backing_range(frame)),
            "data": flow(stream.Signature(frame.bus_bits)),
            "busy": In(1),
        }
    )


def _ports(frame: Frame) -> dict[str, Any]:
    return {"read": In(backing_port(frame, In)), "write": In(backing_port(frame, Out))}


def axi_master(frame: Frame) -> wiring.Signature:
    request = {"id": 1, "addr": 32, "len": 8, "size": 3, "burst": 2, "cache": 4, "prot": 3}
    channels = {
        "aw": (Out, request),
        "w": (Out, {"data": frame.bus_bits, "strb": frame.bus_bits // 8, "last": 1}),
        "b": (In, {"id": 1, "resp": 2}),
        "ar": (Out, request),
        "r": (In, {"id": 1, "data": frame.bus_bits, "resp": 2, "last": 1}),
    }
    members: dict[str, Any] = {}
    for channel, (flow, fields) in channels.items():
        members |= {channel + name: flow(width) for name, width in fields.items()}
        members |= {f"{channel}valid": flow(1), f"{channel}ready": flow.flip()(1)}
    return wiring.Signature(members)


def _follow(m: Module, port: Any, moves: Any) -> tuple[Signal, Signal]:
    """Return the address of a port's next beat, and whether any remain."""
    address = Signal.like(port.beats.first, reset_less=True)
    active = Signal()
    with m.If(port.start):
        m.d.sync += [address.eq(port.beats.first), active.eq(1)]
    with m.Elif(moves):
        m.d.sync += [address.eq(address + 1), active.eq(address != port.beats.last)]
    return address, active


def _relay(m: Module, bus: Any, sink: Any) -> None:
    """Pass the beats that are read to a stream, at full rate, with a register on every wire."""
    spare = Signal.like(bus.rdata, reset_less=True)
    moves = wire(m, ~sink.valid | sink.ready, name="moves")
    spared = Signal()
    m.d.sync += spared.eq(~moves & (spared | bus.rvalid))
    m.d.comb += bus.rready.eq(~spared)
    with m.If(bus.rready):
        m.d.sync += spare.eq(bus.rdata)
    with m.If(moves):
        m.d.sync += sink.payload.eq(Mux(spared, spare, bus.rdata))
        m.d.sync += sink.valid.eq(bus.rvalid | spared)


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

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        status = {"error": Out(1), "active": Out(1)}
        super().__init__(_ports(frame) | status | {"bus": Out(axi_master(frame)), "base": In(32)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, write = self.bus, self.write
        read = SimpleNamespace(start=delay_strobe(m, self.read.start), beats=self.read.beats)
        self._request(m, "ar", read)
        requesting = self._request(m, "aw", write)

        sent = wire(m, bus.wvalid & bus.wready, name="sent")
        address, sending = _follow(m, write, sent)
        _, receiving = _follow(m, read, bus.rvalid & bus.rready)
        _relay(m, bus, self.read.data)
        unanswered = Signal(len(address) - _BURST_BITS + 1)
        m.d.sync += [
            unanswered.eq(unanswered + (bus.awvalid & bus.awready) - bus.bvalid),
            write.busy.eq(write.start | requesting | (unanswered != 0)),
            self.error.eq(bus.rvalid & bus.rresp.any() | bus.bvalid & bus.bresp.any()),
        ]
        m.d.comb += [
            bus.wdata.eq(write.data.payload),
            bus.wstrb.eq(-1),
            bus.wlast.eq(address[:_BURST_BITS].all() | (address == write.beats.last)),
            bus.wvalid.eq(write.data.valid),
            write.data.ready.eq(bus.wready),
            bus.bready.eq(1),
            self.active.eq(read.start | receiving | sending | write.busy),
        ]
        return m

    def _request(self, m: Module, channel: str, port: Any) -> Any:
        """Cut a port's range into bursts; returns whether any are still to be accepted."""
        valid, ready, address, length, size, burst, cache = (
            getattr(self.bus, channel + name)
            for name in ("valid", "ready", "addr", "len", "size", "burst", "cache")
        )
        byte_bits = (self._frame.bus_bits // 8).bit_length() - 1
        first = Signal.like(port.beats.first, reset_less=True)
        last = port.beats.last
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
    """A single-port RAM. One engine has both of its ports, and gives them the same range."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        super().__init__(_ports(frame))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        frame, read, write = self._frame, self.read, self.write
        reads = Signal()
        writes = Signal()
        either = SimpleNamespace(start=read.start | write.start, beats=read.beats)
        address, active = _follow(m, either, reads | writes)
        reading = Signal()
        with m.If(either.start):
            m.d.sync += reading.eq(read.start)
        unread = active & reading
        free = wire(m, ~read.data.valid | read.data.ready, name="free")
        m.d.sync += read.data.valid.eq(reads | ~free)
        m.d.comb += [writes.eq(write.data.valid), reads.eq(unread & free), write.data.ready.eq(1)]
        instantiate(
            m, "bitmill_single_port_ram", "store", frame.program_limit, p_WIDTH=frame.bus_bits,
            i_enable=reads | writes, i_write=writes, i_address=address,
            i_write_data=write.data.payload, o_read_data=read.data.payload,
        )  # fmt: skip
        return m
