"""The networks that people bring, at full size: conversion, CPU time and modelled cycles.

    python bench/known_networks.py [cpu | cycles] [NAME ...]

Exits 1 if the CPU engine differs from golden, or takes over 1.1× the time of the int8 twin, or
if moves add a tenth to the cycles of `unet_nearest`.
"""

import hashlib
import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import bitmill
from bitmill.model import DepthToSpace, Select
from bitmill.support import files
from bitmill_boards import find_board, plan
from bitmill_hw import compile_model, predict, size_design
from bitmill_hw.budget import external_memory

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "bench" / "cpu")]

from onnxruntime_peer import int8_twin  # noqa: E402
from timing import in_turns  # noqa: E402

from support.known_networks import NETWORKS, network  # noqa: E402

SLOWEST = 1.1
MOST_FOR_MOVES = 0.1
BOARD = "pynq-z2"


def converted(name):
    """A model, an input and the seconds that `convert` took, kept until the code changes."""
    folders = ROOT / "sw/bitmill/fold", ROOT / "sw/bitmill/tracing"
    sources = [*(p for f in folders for p in f.glob("*.py")), ROOT / "tests/support/papers.py"]
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    path = files.cache_folder("bench") / f"{name}-{version[:12]}.bml"
    if not path.with_suffix(".json").exists():
        net, x = network(name, narrow=False, samples=5)
        start = time.process_time()
        model, _ = bitmill.tracing.convert_with_report(net, x[:4], held_out=x[4:])
        seconds = time.process_time() - start
        model.save(path)
        np.save(path.with_suffix(".npy"), x[4:].numpy())
        path.with_suffix(".json").write_text(json.dumps(seconds))
    seconds = json.loads(path.with_suffix(".json").read_text())
    return bitmill.load(path), np.load(path.with_suffix(".npy")), seconds


def cpu(names):
    print("| network | layers | convert, s | bit-exact | bitmill, ms | int8 twin, ms | ratio |")
    print("|---|--:|--:|---|--:|--:|--:|")
    passed = True
    for name in names:
        model, x, seconds = converted(name)
        with bitmill.cpu.Engine(model, threads=1) as engine:
            wanted, got = bitmill.golden.Engine(model).trace(x), engine.trace(x)
            exact = all(np.array_equal(wanted[layer], got[layer]) for layer in wanted)
            twin = int8_twin(model)
            calls = {"ours": lambda: engine(x), "twin": lambda: twin(x)}  # noqa: B023
            ours, theirs = in_turns(calls, 0.5, clock=time.process_time).values()
        print(
            f"| `{name}` | {len(model.layers)} | {seconds:.1f} | {'yes' if exact else 'NO'} "
            f"| {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |",
            flush=True,
        )
        passed &= exact and ours <= SLOWEST * theirs
    return passed


def cycles(names):
    """Each on the design that `generate` chooses. Moves are timed as layers run alone."""
    print("| network | modelled cycles a frame | added by moves |\n|---|--:|--:|")
    passed = True
    for name in names:
        model = converted(name)[0]
        budget = plan.budget(find_board(BOARD))
        if name == "vgg16":  # Its weights are twice the memory that the board sets aside.
            budget = replace(budget, backing=external_memory())
        program = compile_model(model, size_design([model], budget=budget))
        costs = predict(model, program)
        moves = sum(x.cycles for x in costs if only_moves(model.layer(x.name)))
        added = moves / (sum(x.cycles for x in costs) - moves)
        print(f"| `{name}` | {program.frame_cycles:,.0f} | {added:.1%} |", flush=True)
        passed &= added < MOST_FOR_MOVES or name != "unet_nearest"
    return passed


def only_moves(layer):
    return all(isinstance(op, Select | DepthToSpace) for op in layer.ops)


if __name__ == "__main__":
    tables = [table for table in (cpu, cycles) if table.__name__ in sys.argv] or [cpu, cycles]
    chosen = [name for name in NETWORKS if name in sys.argv] or NETWORKS
    sys.exit(not all([table(chosen) for table in tables]))  # noqa: C419
