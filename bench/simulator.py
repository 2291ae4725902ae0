"""The simulator's speed in CPU time, against bare Verilator on the same design and job.

    python bench/simulator.py [MODEL] [--design DESIGN] [--cycles N]

The bare build has no cocotb, no VPI and no public signal, only a C++ loop that toggles the clock.
Exits 1 if the simulator has less than half of its speed.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import bitmill
from bitmill.model import INPUT
from bitmill_hw.compiler.cycles import MEMORY_LATENCY
from bitmill_hw.driver import Device
from bitmill_hw.registers import Register
from bitmill_sim.executable import verilate
from bitmill_sim.simulator import Simulator, in_harness
from bitmill_sim.target import prepare

ROUNDS = 5
TARGET = 0.5

MAIN = b"""
#include <cstdio>
#include "Vtop.h"
int main() {
  Vtop top;
  auto tick = [&](int count) {
    while (count--) { top.clk = 1; top.eval(); top.clk = 0; top.eval(); }
  };
  top.memory_latency = %d;
  top.rst = 1; tick(4); top.rst = 0; tick(4);
  char kind; unsigned address, value;
  while (scanf(" %%c %%u %%u", &kind, &address, &value) == 3) {
    top.streaming = kind == 'x';
    top.s_axi_araddr = top.s_axi_awaddr = address;
    top.s_axi_wdata = value;
    top.s_axi_arvalid = kind == 'r';
    top.s_axi_awvalid = top.s_axi_wvalid = kind != 'r';
    do tick(1); while (!top.s_axi_rvalid && !top.s_axi_bvalid);
    top.s_axi_arvalid = top.s_axi_awvalid = top.s_axi_wvalid = 0;
    do tick(2); while (top.streaming && !top.__SYM__interrupt);
    top.streaming = 0; tick(2);
    printf("%%u\\n", top.s_axi_rdata); fflush(stdout);
  }
}
"""


class Bare:
    """A transport to the bare build."""

    def __init__(self, design, verilog, folder):
        top, sources, options = in_harness(design, verilog)
        executable = verilate(top, sources | {"bare.cpp": MAIN % MEMORY_LATENCY}, options)
        self.folder = Path(folder)
        self.process = subprocess.Popen(
            executable, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def read(self, register):
        return self.call("r", register, 0)

    def write(self, register, value):
        self.call("w", register, value)

    def exchange(self, command, data, reply_size, cycles):
        (self.folder / "input.bin").write_bytes(data)
        self.call("x", Register.COMMAND, command)
        return (self.folder / "output.bin").read_bytes()

    def call(self, kind, register, value):
        print(kind, int(register), value, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())


def cpu_seconds(process):
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="pretrained:lenet5-tbn")
    parser.add_argument("--design", help="a folder from `bitmill generate`")
    parser.add_argument("--cycles", type=int, default=500_000, help="in each timed run")
    arguments = parser.parse_args()

    model = bitmill.load(arguments.model)
    program, verilog = prepare(model, arguments.design)
    design = program.design
    samples = program.batch * max(1, arguments.cycles // program.cycles())
    x = np.random.default_rng(0).random((samples, *model.input.source_shape), np.float32)
    inputs = {INPUT: model.input.quantize(x)}
    expected = bitmill.golden.Engine(model).trace(x)

    with tempfile.TemporaryDirectory() as folder, Simulator(design, verilog) as simulator:
        bare = Bare(design, verilog, folder)
        devices = {"bitmill_sim": Device(design, simulator), "bare": Device(design, bare)}
        processes = {"bitmill_sim": simulator._process, "bare": bare.process}
        speeds = dict.fromkeys(devices, 0.0)
        for _ in range(ROUNDS):
            for name, device in devices.items():
                device.load(program)
                began = cpu_seconds(processes[name])
                run = device.run(program, inputs)
                seconds = cpu_seconds(processes[name]) - began
                speeds[name] = max(speeds[name], run.cycles / seconds)
                for layer, tensor in run.tensors.items():
                    np.testing.assert_array_equal(tensor, expected[layer])
        bare.process.communicate()

    ratio = speeds["bitmill_sim"] / speeds["bare"]
    print(f"Array {design.array}, {run.cycles / samples:,.0f} cycles a frame, best of {ROUNDS}:")
    for name, speed in speeds.items():
        print(f"  {name:12}{speed:12,.0f} cycles/s{speed * samples / run.cycles:10,.1f} frames/s")
    print(f"  ratio {ratio:.2f}; the target is {TARGET}")
    raise SystemExit(ratio < TARGET)


if __name__ == "__main__":
    main()
