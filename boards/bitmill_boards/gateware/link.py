"""The board's end of the host link. It obeys one checked frame at a time, and answers it."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards import frames
from bitmill_boards.frames import Kind
from bitmill_boards.gateware.uart import Receiver, Transmitter
from bitmill_hw.accelerator import axi_stream
from bitmill_hw.fabric import Bank
from bitmill_hw.units.control import AXI_LITE
from bitmill_hw.units.memory import RamPorts

_POLYNOMIAL = 0xEDB88320
_RESIDUE = 0xDEBB20E3
"""What the register holds after any frame and its own CRC."""


class _Crc:
    """CRC-32, a bit a cycle: far less logic than a byte a cycle, and faster than the UART."""

    def __init__(self, m: Module) -> None:
        self.value = Signal(32, name="crc", reset_less=True)
        self.byte = Signal(8, name="crc_byte", reset_less=True)
        self.start, self.busy = Signal(name="crc_start"), Signal(name="crc_busy")
        self.emitting = Signal(name="crc_emitting")
        """Move the next byte of `value` down, instead of taking `byte` in."""
        bit = Signal(3, name="crc_bit")
        feedback = (self.value[0] ^ self.byte.bit_select(bit, 1)) & ~self.emitting
        m.d.sync += self.busy.eq(self.start | self.busy & ~bit.all())
        with m.If(self.busy):
            m.d.sync += self.value.eq(self.value[1:] ^ Mux(feedback, _POLYNOMIAL, 0))
            m.d.sync += bit.eq(bit + 1)

    def seed(self, seed: int) -> Any:
        return self.value.eq(~Const(seed, 32))


class Link(wiring.Component):
    """One RAM holds a request's payload, which the core sees only once its CRC has passed,
    and the latest reply, in case the host asks again. Each has `frame_bytes`.
    """

    def __init__(self, divisor: int, bus_bits: int, frame_bytes: int, in_luts: bool) -> None:
        self._in_luts = in_luts
        self._divisor, self._bus_bits, self._frame_bytes = divisor, bus_bits, frame_bytes
        super().__init__(
            {
                "rx": In(1, init=1),
                "tx": Out(1, init=1),
                "registers": Out(AXI_LITE),
                "inputs": Out(axi_stream(bus_bits)),
                "outputs": In(axi_stream(bus_bits)),
                "interrupt": In(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.receiver = receiver = Receiver(self._divisor)
        m.submodules.transmitter = transmitter = Transmitter(self._divisor)
        m.d.comb += [receiver.rx.eq(self.rx), self.tx.eq(transmitter.tx)]
        bank = Bank(range(2 * self._frame_bytes), self._in_luts)
        buffer = RamPorts(m, "frames", [bank], bits=8, part_bits=8)
        crc, bus, out = _Crc(m), self.registers, transmitter.i

        size = range(self._frame_bytes + 1)
        received, taken = (Signal(size, reset_less=True, name=n) for n in ("received", "taken"))
        gathered, sent = Signal(size), Signal(size, reset_less=True)
        byte_bits = (self._bus_bits // 8).bit_length() - 1
        incoming, request = Signal(frames.REQUEST, reset_less=True), Signal(frames.REQUEST)
        headed, escaped, intact, unread, exhausted = (Signal() for _ in range(5))
        m.d.sync += [
            intact.eq(crc.value == _RESIDUE),
            exhausted.eq(taken[2:] + 1 == received[2:]),  # only the CRC is left
        ]

        word, offered = Signal(self._bus_bits, reset_less=True), Signal()
        writing, reading = request.kind == Kind.WRITE, request.kind == Kind.READ
        with m.If(Mux(writing, bus.wready, self.inputs.tready)):
            m.d.sync += offered.eq(0)
        with m.If(bus.arready):
            m.d.sync += bus.arvalid.eq(0)
        answering = Mux(reading, bus.rvalid, self.outputs.tvalid & (request.kind == Kind.STREAM))
        answer = Mux(reading, bus.rdata, self.outputs.tdata)
        m.d.comb += [
            self.inputs.tdata.eq(word),
            self.inputs.tvalid.eq(offered & ~writing),
            Cat(bus.awaddr[2:], bus.araddr[2:]).eq(request.register.replicate(2)),
            Cat(bus.awvalid, bus.wvalid).eq((offered & writing).replicate(2)),
            bus.wdata.eq(word),
            bus.wstrb.eq(-1),
            bus.bready.eq(1),
            buffer.write_address.eq(received[:-1]),
            buffer.write_data.eq(crc.byte),
            buffer.read_address.eq(Cat(sent[:-1], 1)),
        ]
        special = (crc.byte == frames.FLAG) | (crc.byte == frames.ESCAPE)
        reply = Signal(frames.REPLY)
        m.d.comb += [
            reply.tag.eq(request.tag),
            reply.holding.eq(unread | offered),
            reply.done.eq(self.interrupt),
        ]

        with m.FSM():
            with m.State("listen"):
                m.d.sync += [crc.seed(frames.REQUEST_SEED), headed.eq(0), escaped.eq(0)]
                with m.If(~unread):
                    m.d.sync += [received.eq(0), taken.eq(0)]
                m.next = "receive"
            with m.State("receive"):
                byte = receiver.o.payload
                with m.If(receiver.o.valid):
                    m.d.sync += escaped.eq(byte == frames.ESCAPE)
                    m.d.sync += crc.byte.eq(byte ^ Mux(escaped, frames.ESCAPED_BIT, 0))
                    with m.If((byte == frames.FLAG) & intact):
                        m.next = "accept"
                    with m.Elif(byte == frames.FLAG):
                        m.next = "listen"
                    with m.Elif(byte != frames.ESCAPE):
                        m.next = "store"
            with m.State("store"):
                m.d.comb += crc.start.eq(1)
                m.d.sync += headed.eq(1)
                with m.If(~headed):
                    m.d.sync += incoming.eq(crc.byte)
                with m.Elif(~unread):
                    m.d.comb += buffer.write_enable.eq(~received[-1])  # a full frame's CRC
                    m.d.sync += received.eq(received + 1)
                m.next = "receive"
            with m.State("accept"):
                m.d.sync += sent.eq(0)
                with m.If(incoming.tag == request.tag):
                    m.next = "open"
                with m.Else():
                    m.d.sync += [request.eq(incoming), gathered.eq(0), unread.eq(1)]
                    m.d.sync += bus.arvalid.eq(incoming.kind == Kind.READ)
                    m.next = "work"
            with m.State("work"):
                # `sent` is free until the reply, and counts the cycles in which nothing moves.
                m.d.sync += sent.eq(sent + 1)
                with m.If(request.kind == Kind.CLEAR):
                    m.d.sync += [unread.eq(0), offered.eq(0)]
                    m.next = "open"
                with m.Elif(unread & exhausted):
                    m.d.sync += unread.eq(0)
                with m.Elif(unread & ~offered):
                    m.next = "fetch"
                with m.Elif(gathered[-1] | sent[-1]):
                    m.next = "open"
                with m.Elif(answering):
                    m.next = "gather"
            with m.State("fetch"):
                m.d.comb += buffer.read_address.eq(taken[:-1])
                m.d.sync += [taken.eq(taken + 1), sent.eq(0)]
                m.next = "shift"
            with m.State("shift"):
                m.d.sync += word.eq(Cat(word[8:], buffer.read_data))
                m.next = "fetch"
                with m.If(taken[:byte_bits] == 0):
                    m.d.sync += offered.eq(1)
                    m.next = "work"
            with m.State("gather"):
                m.d.comb += [
                    buffer.write_address.eq(Cat(gathered[:-1], 1)),
                    buffer.write_data.eq(answer.word_select(gathered[:byte_bits], 8)),
                    buffer.write_enable.eq(1),
                ]
                m.d.sync += [gathered.eq(gathered + 1), sent.eq(0)]
                with m.If(gathered[:byte_bits].all()):
                    m.d.comb += [bus.rready.eq(1), self.outputs.tready.eq(~reading)]
                    m.next = "work"
            with m.State("open"):
                m.d.sync += [crc.seed(frames.REPLY_SEED), crc.byte.eq(reply), sent.eq(0)]
                m.d.comb += [out.payload.eq(frames.FLAG), out.valid.eq(1)]
                with m.If(out.ready):
                    m.next = "escape"
            with m.State("escape"):
                m.d.sync += escaped.eq(special)
                m.d.comb += [out.payload.eq(frames.ESCAPE), out.valid.eq(special)]
                with m.If(out.ready):
                    m.next = "send"
            with m.State("send"):
                m.d.comb += out.payload.eq(crc.byte ^ Mux(escaped, frames.ESCAPED_BIT, 0))
                m.d.comb += [out.valid.eq(1), crc.start.eq(out.ready)]
                with m.If(out.ready):
                    m.next = "choose"
            with m.State("choose"):
                with m.If(~crc.busy):
                    m.d.sync += [sent.eq(sent + 1), crc.byte.eq(buffer.read_data)]
                    # A payload is whole words, so the low bits of `sent` count the CRC's bytes.
                    with m.If(crc.emitting | (sent == gathered)):
                        m.d.sync += [crc.emitting.eq(1), crc.byte.eq(~crc.value)]
                    m.next = "escape"
                    with m.If(crc.emitting & (sent[:2] == 0)):
                        m.next = "close"
            with m.State("close"):
                m.d.sync += crc.emitting.eq(0)
                m.d.comb += [out.payload.eq(frames.FLAG), out.valid.eq(1)]
                with m.If(out.ready):
                    m.next = "listen"
        return m
