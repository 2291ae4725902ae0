"""The core's AXI4 master on a LiteDRAM native port, at a word a cycle.

LiteDRAM's own bridge needs a port of the core's width, and its converter for that waits for each
read before it asks for the next. This one reads and writes whole lines, which are the port's
words, and keeps several bursts in flight.
"""

from typing import Any

from litex.gen import LiteXModule
from litex.soc.interconnect import stream
from migen import FSM, Array, If, NextState, NextValue, Signal, log2_int

BURST_BEATS = 16
"""The core's bursts stay within aligned runs of this many words, and write whole words."""
_READS_IN_FLIGHT = 4


class DramPort(LiteXModule):
    """Serve `bus` from `port`, whose first byte has the address `origin`.

    A native port can hold up neither the data that it reads nor the data that it writes. So a
    burst's commands go out only when there is room for all that it reads, or when all that it
    writes has come. Commands take effect in order.
    """

    def __init__(self, bus: Any, port: Any, origin: int) -> None:
        self._bus, self._port = bus, port
        self._byte_bits = log2_int(bus.data_width // 8)
        self._lane_bits = (port.data_width // bus.data_width).bit_length() - 1
        self._lanes = 1 << self._lane_bits
        self._burst_lines = max(1, BURST_BEATS // self._lanes)
        gathered = self._gather()
        reads = self._scatter()

        line, last_line = Signal.like(port.cmd.addr), Signal.like(port.cmd.addr)

        def begin(request: Any, writes: int) -> list[Any]:
            first = (request.addr - origin) >> self._byte_bits
            return [
                request.ready.eq(1),
                NextValue(line, first >> self._lane_bits),
                NextValue(last_line, (first + request.len) >> self._lane_bits),
                NextValue(port.cmd.we, writes),
                NextState("COMMANDS"),
            ]

        self.fsm = fsm = FSM()
        fsm.act(
            "IDLE",
            If(gathered, *begin(bus.aw, 1)).Elif(
                bus.ar.valid & reads.ready, reads.valid.eq(1), *begin(bus.ar, 0)
            ),
        )
        fsm.act(
            "COMMANDS",
            port.cmd.valid.eq(1),
            If(
                port.cmd.ready,
                NextValue(line, line + 1),
                If(
                    line == last_line,
                    If(port.cmd.we, NextState("RESPOND")).Else(NextState("IDLE")),
                ),
            ),
        )
        fsm.act("RESPOND", bus.b.valid.eq(1), If(bus.b.ready, NextState("IDLE")))
        self.comb += port.cmd.addr.eq(line)

    def _lane(self, first: Any, beat: Any) -> Signal:
        """Return the place in its line of a burst's word."""
        lane = Signal(max=max(2, self._lanes))
        self.comb += lane.eq(((first >> self._byte_bits) + beat) & (self._lanes - 1))
        return lane

    def _gather(self) -> Signal:
        """Pack a write burst into lines. Returns whether all of the waiting burst's are queued."""
        aw, w, width = self._bus.aw, self._bus.w, self._bus.data_width
        layout = [("data", width * self._lanes), ("we", width // 8 * self._lanes)]
        self.written = lines = stream.SyncFIFO(layout, 2 * self._burst_lines, buffered=True)
        beat, gathered = Signal(max=BURST_BEATS), Signal()
        lane = self._lane(aw.addr, beat)
        ends_line = w.last | (lane == self._lanes - 1)
        self.comb += [
            w.ready.eq(aw.valid & ~gathered & lines.sink.ready),
            lines.sink.valid.eq(w.valid & w.ready & ends_line),
            lines.source.connect(self._port.wdata),
        ]
        self.sync += [
            If(aw.ready, gathered.eq(0)),
            If(w.valid & w.ready, beat.eq(beat + 1), If(w.last, beat.eq(0), gathered.eq(1))),
        ]
        for index in range(self._lanes):
            word, strobes, now = Signal(width), Signal(width // 8), lane == index
            data = lines.sink.data[index * width : (index + 1) * width]
            enables = lines.sink.we[index * width // 8 : (index + 1) * width // 8]
            self.comb += If(now, data.eq(w.data), enables.eq(w.strb)).Else(
                data.eq(word), enables.eq(strobes)
            )
            self.sync += If(
                w.valid & w.ready, word.eq(data), strobes.eq(enables), If(ends_line, strobes.eq(0))
            )
        return gathered

    def _scatter(self) -> Any:
        """Unpack lines into read bursts. Returns the queue that each burst must enter."""
        ar, r, width = self._bus.ar, self._bus.r, self._bus.data_width
        layout = [("addr", self._byte_bits + self._lane_bits), ("len", log2_int(BURST_BEATS))]
        self.bursts = bursts = stream.SyncFIFO(layout, _READS_IN_FLIGHT)
        self.read = lines = stream.SyncFIFO(
            [("data", width * self._lanes)], _READS_IN_FLIGHT * self._burst_lines, buffered=True
        )
        beat = Signal(max=BURST_BEATS)
        lane = self._lane(bursts.source.addr, beat)
        words = Array(lines.source.data[x * width : (x + 1) * width] for x in range(self._lanes))
        self.comb += [
            bursts.sink.addr.eq(ar.addr),
            bursts.sink.len.eq(ar.len),
            self._port.rdata.connect(lines.sink),
            r.valid.eq(lines.source.valid),
            r.data.eq(words[lane]),
            r.last.eq(beat == bursts.source.len),
            lines.source.ready.eq(r.ready & (r.last | (lane == self._lanes - 1))),
            bursts.source.ready.eq(r.valid & r.ready & r.last),
        ]
        self.sync += If(r.valid & r.ready, beat.eq(beat + 1), If(r.last, beat.eq(0)))
        return bursts.sink
