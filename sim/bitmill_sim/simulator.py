"""A design's Verilog running in Verilator under cocotb, as a transport for the driver."""

import multiprocessing
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from bitmill.errors import BitmillError
from bitmill.support import files
from bitmill.support.closing import Closing
from bitmill_hw.compiler.cycles import MEMORY_LATENCY
from bitmill_hw.design import Design
from bitmill_hw.driver import cycle_limit
from bitmill_hw.naming import renamed
from bitmill_hw.registers import Register
from bitmill_sim.cocotb_build import build, cocotb_environment

_TOP = "harness"
_WAVES_FILE = "waves.vcd"
_BURST = 1024
"""The cycles that the harness runs for each of the bench's. A trace shows only one of them."""


def in_harness(design: Design, verilog: bytes) -> tuple[str, dict[str, bytes], list[str]]:
    """Return the top module, sources and Verilator options of a design between its bus models."""
    harness = resources.files("bitmill_sim").joinpath("harness.sv").read_text()
    harness = renamed(harness, design.name)
    options = [f"-GBUS_BITS={design.bus_bits}"]
    if design.has_axi_master:
        options += ["-DEXTERNAL_MEMORY", f"-GMEMORY_WORDS={design.program_limit}"]
    return _TOP, {"harness.sv": harness.encode(), design.verilog_file: verilog}, options


def build_simulator(design: Design, verilog: bytes, waves: bool = False) -> Path:
    """Return the executable for a design's Verilog.

    It is built once, and then comes from the cache.
    """
    top, sources, options = in_harness(design, verilog)
    # A burst's edges all come at one instant, which Verilator would take for an endless loop.
    options += [f"-GBURST={_BURST}", "--converge-limit", str(4 * _BURST)]
    return build(top, sources, options + ["--trace"] * waves)


class Simulator(Closing):
    """One running simulation. Registers and memories start with random contents.

    Parameters
    ----------
    stalls
        The share of cycles in which each bus holds the accelerator up, from 0 to 0.9.
    waves
        A VCD file to write on closing.
    """

    def __init__(
        self,
        design: Design,
        verilog: bytes,
        *,
        stalls: float = 0.0,
        seed: int = 1,
        memory_latency: int = MEMORY_LATENCY,
        waves: Path | None = None,
    ) -> None:
        if not 0 <= stalls <= 0.9:
            raise BitmillError(f"the share of stalled cycles must be from 0 to 0.9, not {stalls}.")
        executable = build_simulator(design, verilog, waves is not None)
        self.on_progress: Callable[[int], None] = lambda cycles: None
        """Called with the cycles that have passed, now and then during a job."""
        self.tracing = waves is not None
        """Whether the trace shows every cycle of the next jobs, or skips through them."""
        self._slowdown = max(1, memory_latency / MEMORY_LATENCY) / (1 - stalls)
        self._waves = waves
        environment = cocotb_environment(_TOP, "bitmill_sim.bench")
        self._scratch = tempfile.TemporaryDirectory(prefix="bitmill-")
        self._folder = Path(self._scratch.name)
        self._bench, theirs = multiprocessing.Pipe()
        tracing = ["--trace", "--trace-file", _WAVES_FILE] if waves else []
        with theirs, (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [
                    executable,
                    "+verilator+rand+reset+2",
                    f"+verilator+seed+{seed % 2**30 + 1}",
                    *tracing,
                ],
                cwd=self._folder,
                env=environment | {"BITMILL_BENCH_SOCKET": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        try:
            self._call("reset", round(stalls * 256), seed % 2**32, memory_latency)
            self.write(Register.MEMORY_BASE, 0)
        except BaseException:
            self._waves = None
            self.close()
            raise

    def read(self, register: Register) -> int:
        return int(self._call("read", int(register)))

    def write(self, register: Register, value: int) -> None:
        self._call("write", int(register), value)

    def exchange(self, command: int, data: bytes, reply_size: int, cycles: int) -> bytes:
        (self._folder / "input.bin").write_bytes(data)
        limit, burst = cycle_limit(round(self._slowdown * cycles)), 1 if self.tracing else _BURST
        if not self._call("exchange", int(Register.COMMAND), command, limit, burst):
            raise TimeoutError
        return (self._folder / "output.bin").read_bytes()

    def close(self) -> None:
        """Stop the simulation, even in the middle of a job, and write the trace."""
        self._bench.close()
        if self._waves is None:
            self._process.kill()
        self._process.wait()
        if self._waves and (self._folder / _WAVES_FILE).exists():
            with files.atomic(self._waves) as scratch:
                shutil.move(self._folder / _WAVES_FILE, scratch)
        self._scratch.cleanup()

    def _call(self, *request: Any) -> Any:
        try:
            self._bench.send(request)
            while (message := self._bench.recv())[0] == "progress":
                self.on_progress(message[1])
        except (EOFError, ConnectionError):
            self._process.wait()
            log = (self._folder / "log").read_text(errors="replace")[-2000:]
            raise BitmillError(f"the simulator stopped unexpectedly:\n{log}") from None
        return message[1]
