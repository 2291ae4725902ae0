"""ResNet-18 at 224×224 against OpenVINO: one thread, batch 1, float32 in and out, from Python.

python bench/cpu/resnet18.py [--seconds S] [--instruction-set NAME]
"""

import argparse
from functools import partial

import networks
import openvino_peer as peer
from timing import in_turns

import bitmill

BINARY = ("OpenVINO binary, float shortcuts", "OpenVINO binary, int8 shortcuts")
INT8 = "OpenVINO int8"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--instruction-set")
    options = parser.parse_args()
    models = {method: networks.zoo("resnet18", method) for method in networks.METHODS}
    x = networks.samples(models["bireal"], 1)
    calls = {
        method: partial(bitmill.cpu.Engine(model, 1, options.instruction_set), x)
        for method, model in models.items()
    }
    graphs = peer.binary_resnet18, partial(peer.binary_resnet18, int8_shortcuts=True)
    calls |= {name: peer.compiled(graph, x) for name, graph in zip(BINARY, graphs, strict=True)}
    calls[INT8] = peer.compiled(peer.int8_resnet18, x)
    times = in_turns(calls, options.seconds, turn=0.03)
    binary = min(times[name] for name in BINARY)
    print(f"{'':34}{'ms':>7}{'× binary':>10}{'× int8':>8}")
    for name, time in times.items():
        print(f"{name:34}{time:7.3f}{binary / time:10.2f}{times[INT8] / time:8.2f}")


if __name__ == "__main__":
    main()
