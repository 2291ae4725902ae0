"""Every zoo network, odd shapes and any given models, against int8 twins in ONNX Runtime.

python bench/cpu/cliffs.py [--only PATTERN] [--batches 1 256] [MODEL.bml ...]

One thread, in processor time, because a long call is often interrupted.
Exits 1 if any is slower than its twin.
"""

import argparse
import itertools
import re
import sys
import time
from functools import partial
from pathlib import Path

import networks
from onnxruntime_peer import int8_twin
from timing import in_turns

import bitmill

METHODS = ("bireal", "tbn", "dorefa")
MOST_INPUTS = 256 * 3 * 224 * 224
"""Detectors get smaller batches, or their twins would not fit in memory."""
GROUPED = ((96, 2), (256, 2), (128, 32), (100, 100))
WINDOWS = ((1, 1), (3, 1), (5, 1), (3, 2))


def cases(paths):
    architectures = bitmill.zoo.ARCHITECTURES | bitmill.zoo.DETECTORS
    for architecture, method in itertools.product(architectures, METHODS):
        yield f"{architecture} {method}", partial(networks.zoo, architecture, method)
    for channels, (kernel, stride), method in itertools.product((3, 37, 100), WINDOWS, METHODS):
        name = f"{channels} channels {kernel}x{kernel}/{stride} {method}"
        yield name, partial(networks.chain, method, channels, kernel, stride)
    for (channels, groups), method in itertools.product(GROUPED, METHODS):
        name = f"{channels} channels {groups} groups {method}"
        yield name, partial(networks.chain, method, channels, 3, 1, groups)
    for path in paths:
        yield path.name, partial(bitmill.load, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 256])
    parser.add_argument("--instruction-set")
    options = parser.parse_args()
    print(
        f"{'':30}" + "".join(f"{f'µs/image, batch {n}':>22}{'× twin':>8}" for n in options.batches)
    )
    worst = float("inf")
    for name, make in cases(options.models):
        if not re.search(options.only, name):
            continue
        model = make()
        engine, twin = bitmill.cpu.Engine(model, 1, options.instruction_set), int8_twin(model)
        line = f"{name:30}"
        for count in options.batches:
            count = min(count, MOST_INPUTS // model.input.type.size)
            x = networks.samples(model, count)
            calls = {"own": partial(engine, x), "twin": partial(twin, x)}
            times = in_turns(calls, 0.1, 0.005, time.process_time)
            worst = min(worst, times["twin"] / times["own"])
            line += f"{1e3 * times['own'] / count:22.1f}{times['twin'] / times['own']:8.2f}"
        print(line, flush=True)
    print(f"The worst case is {worst:.2f} times as fast as its twin.")
    sys.exit(worst < 1)


if __name__ == "__main__":
    main()
