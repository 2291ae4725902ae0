"""The bridge from a stream of commands to the core's registers and streams."""

from collections.abc import Mapping, Sequence
from typing import Any

from amaranth import Cat, Const, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_boards.links.packets import COMMAND, Operation


class Bridge(wiring.Component):
    """Carries out commands in order. No handshake passes through it without a register.

    Parameters
    ----------
    core
        The accelerator's signature.
    readable
        By address, registers of the top level that a host reads as it does the core's.

    Members
    -------
    enable : In
        No command is begun while this is low.
    idle : Out
        Every command that was taken has been carried out, and its answers have been taken.
    """

    def __init__(self, bits: int, core: wiring.Signature, readable: Mapping[int, Value]) -> None:
        self._readable, beats = readable, stream.Signature(bits)
        buses = {name: core.members[name].flip() for name in ("s_axi", "s_axis", "m_axis")}
        own = {"commands": In(beats), "answers": Out(beats), "enable": In(1), "idle": Out(1)}
        super().__init__(buses | own | {"interrupt": In(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, inputs, outputs = self.s_axi, self.s_axis, self.m_axis
        word, filled, fills = self._gather(m)
        command, forwarding, reading = Signal(COMMAND, reset_less=True), Signal(), Signal()
        valid = reading & bus.rvalid | forwarding & outputs.tvalid
        choices = [(command.register == at >> 2, x) for at, x in self._readable.items()]
        choices = [(~reading, outputs.tdata), *choices, (Const(1), bus.rdata)]
        taken = self._scatter(m, choices, valid)
        m.d.comb += [
            inputs.tdata.eq(word),
            outputs.tready.eq(forwarding & taken),
            Cat(bus.awaddr[2:], bus.araddr[2:]).eq(command.register.replicate(2)),
            bus.wdata.eq(word),
            bus.wstrb.eq(-1),
            bus.bready.eq(1),
            bus.rready.eq(~reading | taken),
        ]

        # A job that has ended early takes no more, so the rest of its input is dropped.
        offers, waits = Signal(), inputs.tvalid & ~inputs.tready & ~self.interrupt
        m.d.sync += inputs.tvalid.eq(offers | waits)
        with m.FSM():
            with m.State("decode"):
                m.d.comb += self.idle.eq(~filled & ~self.answers.valid)
                m.d.sync += command.eq(word)
                with m.If(filled & self.enable):
                    m.d.sync += filled.eq(0)
                    with m.Switch(COMMAND(word[: COMMAND.size]).operation):
                        for operation in Operation:
                            with m.Case(operation):
                                m.next = operation.name
            with m.State(Operation.READ.name):
                m.d.comb += bus.arvalid.eq(1)
                with m.If(bus.arready):
                    m.next = "answer"
            with m.State("answer"):
                m.d.comb += reading.eq(1)
                with m.If(bus.rvalid & taken):
                    m.next = "decode"
            with m.State(Operation.WRITE.name):
                m.d.comb += [bus.awvalid.eq(filled), bus.wvalid.eq(filled)]
                with m.If(filled & bus.wready):
                    m.d.sync += filled.eq(0)
                    m.next = "written"
            with m.State("written"):
                with m.If(bus.bvalid):
                    m.next = "decode"
            with m.State(Operation.STREAM.name):
                m.d.comb += [forwarding.eq(1), offers.eq(fills)]
                with m.If(filled & ~inputs.tvalid):
                    m.d.sync += [filled.eq(0), command.more.eq(command.more - 1)]
                    with m.If(command.more == 0):
                        m.next = "decode"
            with m.State(Operation.FINISH.name):
                m.d.comb += forwarding.eq(1)
                with m.If(self.interrupt & ~outputs.tvalid):
                    m.next = "decode"
        return m

    def _gather(self, m: Module) -> tuple[Signal, Signal, Value]:
        """Join beats into a bus word. Returns it, a flag that its user must lower, and whether that
        flag is about to rise."""
        beat, word, filled = (
            self.commands,
            Signal.like(self.s_axis.tdata, reset_less=True),
            Signal(),
        )
        parts = len(word) // len(beat.payload)
        part = Signal(range(parts))
        m.d.comb += beat.ready.eq(~filled)
        with m.If(beat.valid & ~filled):
            m.d.sync += word.eq(Cat(word[len(beat.payload) :], beat.payload))
            m.d.sync += [part.eq(part + 1), filled.eq(part == parts - 1)]
        return word, filled, beat.valid & ~filled & (part == parts - 1)

    def _scatter(self, m: Module, choices: Sequence[tuple[Value, Value]], valid: Value) -> Value:
        """Cut the first chosen word into answers. Returns whether it is now taken whole."""
        beat, bits = self.answers, len(self.answers.payload)
        parts = len(self.m_axis.tdata) // bits
        part = Signal(range(parts))
        with m.If(beat.valid):
            m.d.sync += beat.valid.eq(~beat.ready)
        with m.Else():
            m.d.sync += [beat.valid.eq(valid), part.eq(part + valid)]
            for chosen, word in reversed(choices):
                with m.If(chosen):
                    m.d.sync += beat.payload.eq(word.word_select(part, bits))
        return ~beat.valid & (part == parts - 1)
