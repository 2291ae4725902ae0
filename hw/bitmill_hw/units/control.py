"""The AXI4-Lite registers, the interrupt and the cycle counter."""

from typing import Any

from amaranth import Cat, Const, Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitmill_hw import registers
from bitmill_hw.frame import Frame
from bitmill_hw.registers import Register
from bitmill_hw.units.pipeline import delay_strobe
from bitmill_hw.units.sequencer import job_port

AXI_LITE = wiring.Signature(
    {
        "awaddr": Out(registers.ADDRESS_BITS),
        "awvalid": Out(1),
        "awready": In(1),
        "wdata": Out(32),
        "wstrb": Out(4),
        "wvalid": Out(1),
        "wready": In(1),
        "bresp": In(2),
        "bvalid": In(1),
        "bready": Out(1),
        "araddr": Out(registers.ADDRESS_BITS),
        "arvalid": Out(1),
        "arready": In(1),
        "rdata": In(32),
        "rresp": In(2),
        "rvalid": In(1),
        "rready": Out(1),
    }
)
_SLVERR = 2


class Control(wiring.Component):
    """Registers are written whole: a write with some strobes low is answered with an error.

    Members
    -------
    took_input, gave_last : In
        A beat came in; a run's last beat went out.
    abort : Out
        The reset of everything but the registers and the memories, straight from a flip-flop. After
        a reset command it pulses, once the AXI4 master is not `active`.
    """

    def __init__(self, frame: Frame, design_hash: int) -> None:
        self._frame, self._hash = frame, design_hash
        super().__init__(
            {
                "bus": In(AXI_LITE),
                "interrupt": Out(1),
                "job": Out(job_port(frame)),
                "took_input": In(1),
                "gave_last": In(1),
                "abort": Out(1, init=1),
                "memory_base": Out(32),
                "bus_error": In(1),
                "active": In(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, job = self.bus, self.job
        model = Signal(32)
        command = Signal(registers.COMMAND)
        cycles = Signal(32)
        aborting = Signal()
        busy = (
            job.busy | aborting | self.abort
            if self._frame.has_axi_master
            else job.busy & ~self.abort
        )
        writable = {
            Register.MODEL: model,
            Register.ENTRY: job.entry,
            Register.STOP: job.stop,
            Register.BATCHES: job.batches,
        }
        if self._frame.has_axi_master:
            writable[Register.MEMORY_BASE] = self.memory_base
        readable = writable | {
            Register.IDENTITY: registers.IDENTITY,
            Register.DESIGN: self._hash,
            Register.STATUS: Cat(busy, self.interrupt, job.failed),
            Register.CYCLES: cycles,
            Register.POSITION: job.position,
        }

        m.d.sync += [
            bus.awready.eq(bus.awvalid & bus.wvalid & ~bus.awready & ~bus.bvalid),
            bus.bvalid.eq(bus.awready | bus.bvalid & ~bus.bready),
            command.eq(0),
        ]
        m.d.comb += bus.wready.eq(bus.awready)
        with m.If(bus.awready):
            m.d.sync += bus.bresp.eq(_SLVERR)
            with m.If(bus.wstrb.all()):
                m.d.sync += bus.bresp.eq(0)
                with m.Switch(bus.awaddr[2:]):
                    for register, signal in (writable | {Register.COMMAND: command}).items():
                        with m.Case(register >> 2):
                            m.d.sync += signal.eq(bus.wdata)

        m.d.comb += bus.arready.eq(~bus.rvalid)
        m.d.sync += bus.rvalid.eq(bus.rvalid & ~bus.rready)
        with m.If(bus.arvalid & bus.arready):
            m.d.sync += [bus.rvalid.eq(1), bus.rdata.eq(0)]
            with m.Switch(bus.araddr[2:]):
                for register, value in readable.items():
                    with m.Case(register >> 2):
                        m.d.sync += bus.rdata.eq(value)

        # Address 0 is seldom the core's to write, so jobs fail until the host has named one.
        based = Signal(name="based") if self._frame.has_axi_master else Const(1)
        if self._frame.has_axi_master:
            named = bus.awready & bus.wstrb.all() & (bus.awaddr[2:] == Register.MEMORY_BASE >> 2)
            m.d.sync += based.eq(based | named)
        m.d.comb += [job.run.eq(command.run & based), job.obey.eq(command.obey & based)]
        if self._frame.has_axi_master:
            m.d.sync += aborting.eq(command.reset | aborting & self.active)
            m.d.sync += self.abort.eq(aborting & ~self.active)
        else:
            m.d.sync += self.abort.eq(command.reset)
        was_busy = delay_strobe(m, job.busy & ~self.abort)
        with m.If(command.as_value().any() | self.abort):
            m.d.sync += self.interrupt.eq(0)
        with m.Elif(was_busy & ~job.busy):
            m.d.sync += self.interrupt.eq(1)

        m.d.sync += job.failed.eq(self.bus_error | job.failed & ~(job.run | job.obey | self.abort))
        if self._frame.has_axi_master:
            with m.If((command.run | command.obey) & ~based):
                m.d.sync += [job.failed.eq(1), self.interrupt.eq(1)]

        # Counting starts again at a job's first input word, so waiting for the host is left out.
        took, gave = delay_strobe(m, self.took_input), delay_strobe(m, self.gave_last)
        awaiting_input = Signal()
        counting = Signal()
        begins = (job.run | job.obey) & ~job.busy
        m.d.sync += awaiting_input.eq(begins | awaiting_input & ~took)
        m.d.sync += counting.eq(begins | counting & job.busy & ~gave)
        with m.If(begins | took & awaiting_input):
            m.d.sync += cycles.eq(~begins)
        with m.Elif(counting & job.busy):
            m.d.sync += cycles.eq(cycles + 1)
        return m
