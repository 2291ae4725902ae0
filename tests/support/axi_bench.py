"""A cocotb bench: the driver reaches the bare accelerator through cocotbext-axi's bus models."""

import logging
import random

import cocotb
import pytest
from cocotb.clock import Clock
from cocotb.task import bridge, resume
from cocotb.triggers import ClockCycles, RisingEdge, with_timeout
from cocotbext import axi

from bitmill import BitmillError
from bitmill.model import INPUT
from bitmill_hw import registers
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.driver import Device
from bitmill_hw.registers import Register
from support import designs

DESIGN = designs.altered(
    designs.EXTERNAL,
    **dict.fromkeys(("vector_core", "affine", "shortcut", "lookups", "delta")),
    byte_core={"concurrent": False, "columns": 4, "lanes": 1},
    depths={"codes": 10, "bit_weights": 24, "thresholds": 4},
)
BASE = 0x9000_3000
PAGE = 4096


def pauses(seed):
    rng = random.Random(seed)
    while True:
        yield from [True] * rng.choice([0, 1, 1, 3, 12]) + [False] * rng.randint(1, 9)


class System:
    """A transport, and memory that answers with an error outside the accelerator's share."""

    def __init__(self, dut):
        self.dut = dut
        logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.ERROR)
        timing = dut.clk, dut.rst
        self.control = axi.AxiLiteMaster(axi.AxiLiteBus.from_prefix(dut, "s_axi"), *timing)
        self.source = axi.AxiStreamSource(axi.AxiStreamBus.from_prefix(dut, "s_axis"), *timing)
        self.sink = axi.AxiStreamSink(axi.AxiStreamBus.from_prefix(dut, "m_axis"), *timing)
        self.ram = axi.AxiRam(axi.AxiBus.from_prefix(dut, "m_axi"), *timing, size=2**32)
        channels = [self.source, self.sink]
        for bus in self.control, self.ram:
            writes, reads = bus.write_if, bus.read_if
            channels += [writes.aw_channel, writes.w_channel, writes.b_channel]
            channels += [reads.ar_channel, reads.r_channel]
        for seed, channel in enumerate(channels):
            channel.set_pause_generator(pauses(seed))
        share = range(BASE, BASE + DESIGN.backing.words * DESIGN.bus_bits // 8)
        self.allowed = {"read": share, "write": share}
        self.touched = {"read": set(), "write": set()}
        self._guard(self.ram.read_if, "read")
        self._guard(self.ram.write_if, "write")

    def _guard(self, port, access):
        serve = getattr(port, f"_{access}")

        async def guarded(address, argument):
            if address not in self.allowed[access]:
                raise PermissionError
            self.touched[access].add(address // PAGE)
            return await serve(address, argument)

        setattr(port, f"_{access}", guarded)

    @resume
    async def read(self, register):
        return await self.control.read_dword(register)

    @resume
    async def write(self, register, value):
        assert (await self.control.write(register, value.to_bytes(4, "little"))).resp == 0

    @resume
    async def exchange(self, command, data, reply_size, cycles):
        """The sink gives a frame only at TLAST, so a reply with one misplaced is a wrong one."""
        if data:
            self.source.send_nowait(data)
        await self.control.write_dword(Register.COMMAND, command)
        await ClockCycles(self.dut.clk, 2)
        if not self.dut.interrupt.value:
            await with_timeout(RisingEdge(self.dut.interrupt), 10 * (8 * cycles + 1000), "ns")
        self.source.clear()
        return b"" if self.sink.empty() else bytes(self.sink.recv_nowait().tdata)


async def start(dut, base=BASE):
    Clock(dut.clk, 10, "ns", impl="gpi").start()
    dut.rst.value = 1
    await ClockCycles(dut.clk, 2)
    system = System(dut)
    await ClockCycles(dut.clk, 2)
    dut.rst.value = 0
    await ClockCycles(dut.clk, 2)
    if base is not None:
        await system.control.write_dword(Register.MEMORY_BASE, base)
    return system


MODEL, X = designs.chain(shape=(1, 14, 8))
PROGRAM = compile_model(MODEL, DESIGN)


@bridge
def infer(system, samples):
    designs.assert_outputs(Device(DESIGN, system), PROGRAM, MODEL, X[:samples])


@cocotb.test(timeout_time=600, timeout_unit="us")
async def a_tiled_model_runs_from_memory_at_a_base(dut):
    """AxiRam itself asserts that no burst crosses 4 KiB, and that WLAST ends each."""
    assert any(stage.stores for stage in PROGRAM.plan.body)
    assert PROGRAM.plan.allocation.streamed
    system = await start(dut)
    await infer(system, 2)
    assert system.sink.empty()
    for pages in system.touched.values():
        assert {BASE // PAGE, BASE // PAGE + 1} <= pages


@cocotb.test(timeout_time=600, timeout_unit="us")
@cocotb.parametrize(access=["read", "write"])
async def a_bus_error_is_a_message(dut, access):
    system = await start(dut)
    device = await bridge(Device)(DESIGN, system)
    await bridge(device.load)(PROGRAM)
    system.allowed[access] = range(0)
    with pytest.raises(BitmillError, match=r"bus error.*MEMORY_BASE"):
        await bridge(device.run)(PROGRAM, {INPUT: MODEL.input.quantize(X[:1])})
    assert await system.control.read_dword(Register.MODEL) == 0


@cocotb.test(timeout_time=600, timeout_unit="us")
@cocotb.parametrize(channel=["r", "w"])
async def a_reset_in_a_burst_leaves_the_bus_in_order(dut, channel):
    system = await start(dut)
    await bridge(lambda: Device(DESIGN, system).load(PROGRAM))()
    system.source.send_nowait(PROGRAM.inputs[INPUT].pack(MODEL.input.quantize(X[:1])).tobytes())
    await system.control.write_dwords(Register.ENTRY, [PROGRAM.addresses[0], PROGRAM.addresses[-1]])
    await system.control.write_dword(Register.BATCHES, 1)
    await system.control.write_dword(Register.COMMAND, registers.command("run"))
    await RisingEdge(getattr(dut, f"m_axi_{channel}valid"))
    await bridge(Device)(DESIGN, system)
    # As a host would, empty the streams of the abandoned job.
    system.source.assert_reset()
    system.source.clear()
    await infer(system, 1)


@cocotb.test(timeout_time=600, timeout_unit="us")
async def registers_are_written_whole_or_not_at_all(dut):
    control = (await start(dut)).control
    await control.write_dword(Register.MODEL, 0xDEADBEEF)
    assert (await control.write(Register.MODEL, b"\0")).resp == axi.AxiResp.SLVERR
    await control.write_dword(Register.IDENTITY, 0)
    assert await control.read_dwords(0, 3) == [registers.IDENTITY, DESIGN.hash, 0xDEADBEEF]


@cocotb.test(timeout_time=600, timeout_unit="us")
async def nothing_runs_until_the_memory_base_is_set(dut):
    system = await start(dut, base=None)
    for name in "run", "obey":
        await system.control.write_dword(Register.COMMAND, registers.command(name))
        status = registers.STATUS.from_bits(await system.control.read_dword(Register.STATUS))
        assert (status.busy, status.done, status.bus_error) == (0, 1, 1)
    assert not any(system.touched.values())
