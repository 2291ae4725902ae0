"""The cocotb bench. It runs inside the simulator, and serves a driver in another process.

Python sleeps through each job, and wakes for the interrupt or to report progress.
"""

import os
from multiprocessing.connection import Connection
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, FallingEdge, First, RisingEdge, Timer

_PERIOD_NS = 10
_REPORT_CYCLES = 16_384
_BUS_CYCLES = 100


class _Bench:
    """The driver's requests, as bus cycles. Signals are set and read on falling edges."""

    def __init__(self, dut: Any, host: Connection) -> None:
        self._dut, self._host = dut, host

    async def reset(self, stall: int, seed: int, memory_latency: int) -> None:
        dut = self._dut
        dut.stall.value, dut.seed.value, dut.memory_latency.value = stall, seed, memory_latency
        valids = dut.s_axi_awvalid, dut.s_axi_wvalid, dut.s_axi_arvalid
        for idle in dut.streaming, dut.hurry, *valids:
            idle.value = 0
        for level in 1, 0:
            dut.rst.value = level
            await ClockCycles(dut.clk, 4, FallingEdge)

    async def read(self, address: int) -> int:
        dut = self._dut
        dut.s_axi_araddr.value = address
        await self._handshake(dut.s_axi_arready, dut.s_axi_arvalid)
        await self._until(dut.s_axi_rvalid)
        return int(dut.s_axi_rdata.value)

    async def write(self, address: int, value: int) -> None:
        dut = self._dut
        dut.s_axi_awaddr.value, dut.s_axi_wdata.value = address, value
        await self._handshake(dut.s_axi_awready, dut.s_axi_awvalid, dut.s_axi_wvalid)
        await self._until(dut.s_axi_bvalid)

    async def exchange(self, address: int, command: int, limit: int, burst: int) -> bool:
        """Start a job with the streams open; returns whether it ended within `limit` cycles.

        `burst` is the harness's ``BURST``, to hurry through the job, or 1 to trace every cycle.
        """
        dut = self._dut
        dut.streaming.value = 1
        await self.write(address, command)
        await FallingEdge(dut.clk)
        dut.hurry.value = int(burst > 1)
        between_reports = Timer(_REPORT_CYCLES // burst * _PERIOD_NS, "ns")
        while limit > 0 and not dut.interrupt.value:
            began = int(dut.cycles.value)
            await First(RisingEdge(dut.interrupt), between_reports)
            cycles = (int(dut.cycles.value) - began) % 2**32
            limit -= cycles
            self._host.send(("progress", cycles))
        await FallingEdge(dut.clk)
        dut.streaming.value = dut.hurry.value = 0
        await ClockCycles(dut.clk, 2, FallingEdge)
        return bool(dut.interrupt.value)

    async def _handshake(self, ready: Any, *valids: Any) -> None:
        for valid in valids:
            valid.value = 1
        await self._until(ready)
        await FallingEdge(self._dut.clk)
        for valid in valids:
            valid.value = 0

    async def _until(self, signal: Any) -> None:
        for _ in range(_BUS_CYCLES):
            if signal.value:
                return
            await FallingEdge(self._dut.clk)
        raise TimeoutError(f"{signal._name} never rose")


@cocotb.test()
async def serve(dut: Any) -> None:
    Clock(dut.clk, _PERIOD_NS, "ns", impl="gpi").start()
    host: Connection = Connection(int(os.environ["BITMILL_BENCH_SOCKET"]))
    bench = _Bench(dut, host)
    while True:
        try:
            method, *arguments = host.recv()
        except EOFError:
            return
        host.send(("result", await getattr(bench, method)(*arguments)))
