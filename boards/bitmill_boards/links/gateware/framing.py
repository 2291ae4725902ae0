"""The board's end of the framing: each request is obeyed once and in order, and then answered."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, ResetInserter, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.links import packets
from bitmill_boards.links.gateware.beats import arriving, leaving, wire_signature
from bitmill_boards.links.gateware.crc import Crc
from bitmill_boards.links.gateware.ring import Ring
from bitmill_boards.links.packets import Kind, Sizes

_VERDICT = data.StructLayout({"whole": 1, "obeyed": 1, "rewind": 1, "opened": 1})


class Inbox(wiring.Component):
    """Checks requests. A payload joins `commands` only if its request is whole, and the next.

    Members
    -------
    verdict : Out
        Pulses after each request, while `header` holds it. `session`, `sequence` and the buffer
        follow in the next cycle.
    consumed, drained : Out
        The buffer's tail, and whether all before it has left.
    """

    def __init__(self, sizes: Sizes) -> None:
        self._sizes, bits = sizes, 8 * sizes.beat
        super().__init__(
            {
                "requests": In(arriving(bits)), "commands": Out(stream.Signature(bits)),
                "verdict": Out(_VERDICT), "header": Out(sizes.request_header.layout),
                "session": Out(packets.SESSION_BITS), "sequence": Out(sizes.sequence_bits),
                "consumed": Out(range(2 * sizes.inbox // sizes.beat)), "drained": Out(1),
            }
        )  # fmt: skip

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        sizes, beat, verdict = self._sizes, self.requests.payload, self.verdict
        bits, depth = 8 * sizes.beat, sizes.inbox // sizes.beat
        ring = Ring(bits, depth)
        m.submodules.ring = ResetInserter(verdict.opened)(ring)
        m.submodules.crc = crc = Crc(bits, packets.REQUEST_SEED)
        wiring.connect(m, ring.o, wiring.flipped(self.commands))

        layout = sizes.request_header.layout
        header_beats, crc_beats = layout.size // bits, packets.CRC_BYTES // sizes.beat
        count, spoilt = Signal(range(header_beats + crc_beats + 1)), Signal()
        long_enough = count == header_beats + crc_beats
        expected = Signal(layout)
        checked = Const(layout.const({"session": -1, "sequence": -1}).as_bits(), layout.size)
        m.d.comb += [
            expected.session.eq(self.session),
            expected.sequence.eq(self.sequence),
            crc.data.eq(beat.data),
            crc.enable.eq(self.requests.valid),
            crc.clear.eq(self.requests.valid & beat.end),
            ring.data.eq(beat.data),
            self.consumed.eq(ring.tail),
            self.drained.eq(ring.drained),
        ]
        with m.If(self.requests.valid & ~beat.end):
            m.d.sync += count.eq(count + ~long_enough)
            with m.Switch(count):
                for index in range(header_beats):
                    part = slice(index * bits, (index + 1) * bits)
                    with m.Case(index):
                        m.d.sync += self.header.as_value()[part].eq(beat.data)
                        with m.If((beat.data ^ expected.as_value()[part]) & checked[part]):
                            m.d.sync += spoilt.eq(1)
                with m.Default():
                    with m.If(ring.head ^ ring.tail == depth):
                        m.d.sync += spoilt.eq(1)
                    with m.Else():
                        m.d.comb += ring.write.eq(1)
                        m.d.sync += ring.head.eq(ring.head + 1)

        ended, settling, kind = Signal(), Signal(), self.header.kind
        m.d.sync += [verdict.eq(0), ended.eq(crc.clear), settling.eq(ended)]
        with m.If(crc.clear):
            whole = beat.intact & crc.intact & long_enough
            obeyed = whole & ~spoilt & (kind != Kind.PROBE)
            m.d.sync += [
                count.eq(0),
                spoilt.eq(0),
                verdict.whole.eq(whole),
                verdict.obeyed.eq(obeyed),
                verdict.rewind.eq(obeyed & (kind != Kind.DATA)),
                verdict.opened.eq(obeyed & (kind == Kind.OPEN)),
            ]
        with m.If(verdict.obeyed):
            m.d.sync += [self.sequence.eq(self.sequence + 1), ring.stop.eq(ring.head - crc_beats)]
        with m.If(verdict.opened):
            m.d.sync += [self.session.eq(self.session + 1), ring.stop.eq(0)]
        with m.If(settling):
            m.d.sync += ring.head.eq(ring.stop)
        return m


class Outbox(wiring.Component):
    """Keeps `answers` until a host has them, and replies to the latest whole request.

    Members
    -------
    verdict, header, sender : In
        Of a request, as `Inbox` and the wire give them.
    state : In
        The fields of a reply that tell of the inbox and the bridge.
    """

    def __init__(self, sizes: Sizes, address_bits: int) -> None:
        self._sizes, bits = sizes, 8 * sizes.beat
        super().__init__(
            {
                "answers": In(stream.Signature(bits)), "replies": Out(leaving(bits)),
                "verdict": In(_VERDICT), "header": In(sizes.request_header.layout),
                "state": In(sizes.reply_header.layout),
                "sender": In(address_bits), "recipient": Out(address_bits), "length": Out(11),
            }
        )  # fmt: skip

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        sizes, verdict, out = self._sizes, self.verdict, self.replies
        bits, depth = 8 * sizes.beat, sizes.outbox // sizes.beat
        m.submodules.ring = ring = Ring(bits, depth)
        m.submodules.crc = crc = Crc(bits, packets.REPLY_SEED)
        m.d.comb += [
            self.answers.ready.eq(ring.head ^ ring.target != depth),
            ring.write.eq(self.answers.valid & self.answers.ready),
            ring.data.eq(self.answers.payload),
        ]
        with m.If(verdict.opened):
            m.d.sync += ring.head.eq(0)
        with m.Elif(ring.write):
            m.d.sync += ring.head.eq(ring.head + 1)

        layout = sizes.reply_header.layout
        clock = Signal(packets.CLOCK_SHIFT + layout["clock"].width, reset_less=True)
        tag, asker = Signal(8, reset_less=True), Signal.like(self.sender, reset_less=True)
        asked, obeyed, rewinding, fields = Signal(), Signal(), Signal(), Signal(layout)
        m.d.sync += clock.eq(clock + 1)
        m.d.comb += [
            fields.eq(self.state),
            fields.tag.eq(tag),
            fields.obeyed.eq(obeyed),
            fields.position.eq(ring.tail),
            fields.clock.eq(clock[packets.CLOCK_SHIFT :]),
        ]

        header, size = Signal(layout.size, reset_less=True), Signal.like(ring.head, reset_less=True)
        header_beats, crc_beats = layout.size // bits, packets.CRC_BYTES // sizes.beat
        count, most = Signal(range(header_beats)), sizes.reply // sizes.beat
        moves = out.valid & out.ready
        m.d.comb += [crc.data.eq(out.payload.data), crc.enable.eq(moves)]
        m.d.sync += self.length.eq(size + header_beats + crc_beats)
        with m.FSM():
            with m.State("wait"):
                m.d.comb += crc.clear.eq(1)
                m.d.sync += [header.eq(fields), self.recipient.eq(asker)]
                # Only the session's own host is sent answers.
                m.d.sync += size.eq(Mux(obeyed, ring.head - ring.tail, 0))
                with m.If(rewinding):
                    m.d.comb += ring.seek.eq(1)
                    m.d.sync += [ring.stop.eq(ring.target), rewinding.eq(0)]
                with m.Elif(asked):
                    m.d.sync += asked.eq(0)
                    m.next = "limit" if most < depth else "header"
                    with m.If(obeyed & (most == depth)):
                        m.d.sync += ring.stop.eq(ring.head)
            # Small parts save this arithmetic, as one reply can take their whole buffer.
            if most < depth:
                with m.State("limit"):
                    with m.If(size[most.bit_length() - 1 :]):
                        m.d.sync += size.eq(most)
                    m.next = "fetch"
                with m.State("fetch"):
                    m.d.sync += ring.stop.eq(ring.tail + size)
                    m.next = "header"
            with m.State("header"):
                m.d.comb += [out.valid.eq(1), out.payload.data.eq(header)]
                with m.If(out.ready):
                    m.d.sync += [header.eq(header[bits:]), count.eq(count + 1)]
                    with m.If(count == header_beats - 1):
                        m.d.sync += count.eq(0)
                        m.next = "payload"
            with m.State("payload"):
                m.d.comb += [out.valid.eq(ring.o.valid), out.payload.data.eq(ring.o.payload)]
                m.d.comb += ring.o.ready.eq(out.ready)
                with m.If(ring.drained):
                    m.next = "trailer"
            with m.State("trailer"):
                last = count == crc_beats - 1
                m.d.comb += [out.valid.eq(1), out.payload.eq(Cat(crc.trailer, last))]
                m.d.comb += crc.emit.eq(1)
                with m.If(out.ready):
                    m.d.sync += count.eq(Mux(last, 0, count + 1))
                    with m.If(last):
                        m.next = "wait"

        with m.If(verdict.whole):
            m.d.sync += [asked.eq(1), obeyed.eq(verdict.obeyed)]
            m.d.sync += [tag.eq(self.header.tag), asker.eq(self.sender)]
        with m.If(verdict.obeyed):
            m.d.sync += ring.target.eq(self.header.received)
        with m.If(verdict.rewind):
            m.d.sync += rewinding.eq(1)
        return m


class Framing(wiring.Component):
    """Turns a wire's packets into an exact stream of `commands`, and `answers` into packets.

    Members
    -------
    idle : In
        The bridge has carried out every command that it took, and given its answers.
    opened : Out
        Pulses as a session begins.
    """

    def __init__(self, sizes: Sizes, address_bits: int) -> None:
        self._sizes, beats = sizes, stream.Signature(8 * sizes.beat)
        super().__init__(
            {
                "wire": In(wire_signature(8 * sizes.beat, address_bits)),
                "commands": Out(beats), "answers": In(beats), "idle": In(1), "opened": Out(1),
            }
        )  # fmt: skip

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        wire = self.wire
        m.submodules.inbox = inbox = Inbox(self._sizes)
        m.submodules.outbox = outbox = Outbox(self._sizes, len(wire.sender))
        wiring.connect(m, wiring.flipped(wire.requests), inbox.requests)
        wiring.connect(m, inbox.commands, wiring.flipped(self.commands))
        wiring.connect(m, wiring.flipped(self.answers), outbox.answers)
        wiring.connect(m, outbox.replies, wiring.flipped(wire.replies))
        m.d.comb += [
            outbox.verdict.eq(inbox.verdict),
            outbox.header.eq(inbox.header),
            outbox.sender.eq(wire.sender),
            outbox.state.session.eq(inbox.session),
            outbox.state.sequence.eq(inbox.sequence),
            outbox.state.consumed.eq(inbox.consumed),
            outbox.state.idle.eq(inbox.drained & self.idle),
            wire.recipient.eq(outbox.recipient),
            wire.length.eq(outbox.length),
            self.opened.eq(inbox.verdict.opened),
        ]
        return m
