"""What a host would do with the core's registers."""

from typing import Any

from amaranth import Module
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import registers
from bitmill_hw.registers import Register
from bitmill_hw.units.control import AXI_LITE


class Controller(wiring.Component):
    """Loads the core, and then keeps it in runs of `batches` frames.

    Members
    -------
    beats : In
        The program's entry, its stop, one sequence for the core to obey, and then frames.
    feeding : Out
        The beats are for the core.
    verified : In
        The model's last byte has come, and its checksum was right.
    restart : In
        Abandon the run, and start another. `clear` is high meanwhile.
    failed : Out
        External memory gave an error. Nothing more happens until a reset.
    """

    def __init__(self, bus_bits: int, batches: int = (1 << registers.BATCH_BITS) - 1) -> None:
        self._batches = batches
        flags = dict.fromkeys(("memory_ready", "verified", "interrupt", "restart"), In(1))
        flags |= dict.fromkeys(("feeding", "loaded", "running", "clear", "failed"), Out(1))
        buses = {"bus": Out(AXI_LITE), "beats": In(stream.Signature(bus_bits))}
        super().__init__(buses | flags | {"memory_base": In(32)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, beats = self.bus, self.beats
        m.d.comb += [bus.wstrb.eq(-1), bus.bready.eq(1), bus.rready.eq(1)]
        m.d.comb += [bus.wvalid.eq(bus.awvalid), bus.araddr.eq(Register.STATUS)]
        status = registers.STATUS(bus.rdata[: registers.STATUS.size])

        def write(register: Register, value: Any, then: str, when: Any = 1) -> None:
            m.d.comb += [bus.awaddr.eq(register), bus.wdata.eq(value), bus.awvalid.eq(when)]
            with m.If(bus.awready):
                m.next = then

        with m.FSM():
            with m.State("base"):
                write(Register.MEMORY_BASE, self.memory_base, "batches", self.memory_ready)
            with m.State("batches"):
                write(Register.BATCHES, self._batches, "entry")
            with m.State("entry"):
                write(Register.ENTRY, beats.payload, "stop", beats.valid)
                m.d.comb += beats.ready.eq(bus.awready)
            with m.State("stop"):
                write(Register.STOP, beats.payload, "obey", beats.valid)
                m.d.comb += beats.ready.eq(bus.awready)
            with m.State("obey"):
                write(Register.COMMAND, registers.command("obey"), "loading")
            with m.State("loading"):
                m.d.comb += self.feeding.eq(1)
                with m.If(self.interrupt & self.verified):
                    m.next = "ask"
            with m.State("ask"):
                m.d.comb += bus.arvalid.eq(1)
                with m.If(bus.arready):
                    m.next = "status"
            with m.State("status"):
                with m.If(bus.rvalid & status.bus_error):
                    m.d.sync += [self.failed.eq(1), self.loaded.eq(0)]
                    m.next = "failed"
                with m.Elif(bus.rvalid & status.busy):
                    m.next = "ask"
                with m.Elif(bus.rvalid):
                    m.next = "run"
            with m.State("run"):
                write(Register.COMMAND, registers.command("run"), "starting")
            with m.State("starting"):
                with m.If(~self.interrupt):
                    m.d.sync += self.loaded.eq(1)
                    m.next = "running"
            with m.State("running"):
                m.d.comb += [self.feeding.eq(1), self.running.eq(1)]
                with m.If(self.interrupt):
                    m.next = "ask"
                with m.Elif(self.restart):
                    m.next = "reset"
            with m.State("reset"):
                m.d.comb += self.clear.eq(1)
                write(Register.COMMAND, registers.command("reset"), "resetting")
            with m.State("resetting"):
                with m.If(bus.bvalid):
                    m.next = "ask"
            with m.State("failed"):
                pass
        return m
