"""ResNet-18 and MobileNet-v2 at 224×224 against OpenVINO, on AVX2 and AVX-512, and on two threads.

python bench/cpu/targets.py [--seconds S] [--instruction-set avx2|avx512]

Batch 1, float32 in and out, from Python. Rivals are timed in turns, and each time is the fastest
call's. OpenVINO is held to the same instruction set, and its faster binary graph counts. The
figure for two threads needs two idle cores.
"""

import argparse
import os
import subprocess
import sys
from functools import partial

import networks
from timing import in_turns

import bitmill

PEER_LIMITS = {"avx2": "AVX2", "avx512": "ALL"}
ROWS = {
    ("resnet18", "bireal"): "binary resnet18",
    ("resnet18", "tbn"): "int8 resnet18",
    ("resnet18", "tbn-sample"): "int8 resnet18",
    ("resnet18", "dorefa"): "int8 resnet18",
    ("resnet18", "int8"): "int8 resnet18",
    ("mobilenet_v2", "int8"): "int8 mobilenet_v2",
}


def compare(instruction_set, seconds):
    os.environ["ONEDNN_MAX_CPU_ISA"] = PEER_LIMITS[instruction_set]
    import openvino_peer as peer

    models = {row: networks.zoo(*row) for row in ROWS}
    x = networks.samples(models["resnet18", "bireal"], 1)
    graphs = {
        "binary resnet18": peer.binary_resnet18,
        "int8 shortcuts": partial(peer.binary_resnet18, int8_shortcuts=True),
        "int8 resnet18": peer.int8_resnet18,
        "int8 mobilenet_v2": peer.int8_mobilenet_v2,
    }
    calls = {name: peer.compiled(graph, x) for name, graph in graphs.items()}
    for row, model in models.items():
        for threads in 1, 2:
            calls[row, threads] = partial(bitmill.cpu.Engine(model, threads, instruction_set), x)
    times = in_turns(calls, seconds, turn=0.04, summary=min)
    times["binary resnet18"] = min(times["binary resnet18"], times["int8 shortcuts"])
    print(f"{instruction_set:22}{'ms':>7}  {'OpenVINO':18}{'ms':>7}{'×':>7}{'two threads, ×':>16}")
    for row, rival in ROWS.items():
        own = times[row, 1]
        print(
            f"{' '.join(row):22}{own:7.3f}  {rival:18}{times[rival]:7.3f}"
            f"{times[rival] / own:7.2f}{own / times[row, 2]:16.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each instruction set")
    parser.add_argument("--instruction-set", choices=PEER_LIMITS)
    options = parser.parse_args()
    if options.instruction_set:
        compare(options.instruction_set, options.seconds)
        return
    # OpenVINO reads its limit once in a process.
    for name in PEER_LIMITS:
        if name in bitmill.cpu.supported():
            arguments = [f"--seconds={options.seconds}", f"--instruction-set={name}"]
            subprocess.run([sys.executable, __file__, *arguments], check=True)


if __name__ == "__main__":
    main()
