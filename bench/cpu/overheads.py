"""What surrounds the kernels: a call, threads, and the start and memory of a new process.

python bench/cpu/overheads.py        (the memory figures need Linux)
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import networks
from timing import in_turns

import bitmill

START = """
import re, sys, time
import numpy, bitmill.cpu

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6

x = numpy.ones((1, 3, 224, 224), numpy.float32)
before, start = peak(), time.perf_counter()
bitmill.cpu.Engine(bitmill.load(sys.argv[1]), threads=1)(x)
print(f"{time.perf_counter() - start:.2f} s, {peak() - before:.1f} MB above the imports")
"""


def main():
    tiny = networks.one_layer("bireal", (8, 1, 1))
    call = partial(bitmill.cpu.Engine(tiny), networks.samples(tiny, 1))
    print(f"A whole call of a tiny model: {1e3 * in_turns({'call': call})['call']:.1f} µs")

    for architecture, count in ("resnet18", 32), ("cnv", 256), ("lenet5", 256):
        model = networks.zoo(architecture, "bireal")
        x = networks.samples(model, count)
        times = in_turns({n: partial(bitmill.cpu.Engine(model, n), x) for n in (1, 2)}, 2, 0.05)
        print(f"Two threads, {architecture} at batch {count}: {times[1] / times[2]:.2f}×")

    command = [sys.executable, "-c", START, networks.zoo_file("resnet18", "bireal")]
    with tempfile.TemporaryDirectory() as cache:
        for name in "Cold", "Warm":
            print(f"{name} start of resnet18, from load to first result: ", end="", flush=True)
            subprocess.run(command, env=os.environ | {"BITMILL_CACHE": cache}, check=True)


if __name__ == "__main__":
    main()
