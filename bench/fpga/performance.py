"""Every figure of docs/performance.md, for default designs. Exits 1 if a target is missed.

python bench/fpga/performance.py DATA cycles|area|build|arrays [NETWORK@BOARD ...]

`cycles` simulates, `area` also synthesizes for Xilinx parts, and `build` also places and routes.
`arrays` sets hand-picked arrays beside the default, by the cycle model.
"""

import random
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import brevitas_models
import xilinx
import zoo_models

import bitmill
import bitmill_boards
import bitmill_sim
from bitmill.zoo.separable import DSCNN, MOBILENET
from bitmill_boards import plan
from bitmill_hw import Array, area, compile_model

QONNX = {"cnv": "cifar10_cnvW1A1", "cnv-w1a2": "cifar10_cnvW1A2", "lfc": "mnist_lfcW1A1"}
UNTRAINED = {
    "resnet18-bireal": ("resnet18", "bireal"),
    "mobilenet": ("mobilenet", "lsq", (3, 224, 224)),
    "mobilenet-0.25": ("mobilenet", "lsq", (3, 96, 96), 2, 0.25),
    "dscnn": ("dscnn", "lsq", (1, 49, 10), 12),
    "mobilenet-dorefa": ("mobilenet", "lsq+dorefa", (3, 224, 224)),
    "dscnn-dorefa": ("dscnn", "lsq+dorefa", (1, 49, 10), 12),
    "resnet20-50x70": ("resnet20", "bireal", (3, 50, 70)),
    "resnet20-37-channels": ("resnet20", "bireal", None, 10, 37 / 16),
    "resnet20-1d": ("resnet20", "bireal", (3, 1000), 10),
    "cnv-45x37": ("cnv", "bnn", (3, 45, 37)),
}
BREVITAS = {
    "brevitas-mobilenet": (MOBILENET, (3, 224, 224), 1000),
    "brevitas-mobilenet-0.25": (MOBILENET, (3, 96, 96), 2, 0.25),
    "brevitas-dscnn": (DSCNN, (1, 49, 10), 12),
}


class Target(NamedTuple):
    cycles: float = float("inf")
    score: float = 0
    """Frames per million cycles per thousand LUT6."""


TARGETS = {
    "resnet20-bireal@pynq-z2": Target(16_000, 1.9),
    "resnet20-dorefa@pynq-z2": Target(18_000),
    "resnet20-tbn@pynq-z2": Target(40_000, 0.72),
    "simplenet-tbn@pynq-z2": Target(14_000),
    "resnet18-bireal@pynq-z2": Target(750_000, 0.04),
    "mobilenet@pynq-z2": Target(1_500_000),
    "cnv@pynq-z2": Target(score=6.4),
    "cnv-w1a2@pynq-z2": Target(score=3.861),
    "lfc@pynq-z2": Target(score=151),
    "mobilenet-0.25@ulx3s-85f": Target(150_000),
    "resnet20-bireal@ulx3s-85f": Target(24_000),
    "cnv@ulx3s-85f": Target(8_340),
    "dscnn@icebreaker": Target(800_000),
    "lenet5-tbn@icebreaker": Target(135_000),
    "lenet5-dorefa@tang-primer-20k": Target(),
    "brevitas-mobilenet@pynq-z2": Target(1_500_000),
    "brevitas-mobilenet-0.25@ulx3s-85f": Target(150_000),
    "brevitas-dscnn@icebreaker": Target(800_000),
    "mobilenet-dorefa@pynq-z2": Target(1_500_000),
    "dscnn-dorefa@icebreaker": Target(800_000),
    "resnet20-50x70@pynq-z2": Target(),
    "resnet20-37-channels@pynq-z2": Target(),
    "resnet20-1d@pynq-z2": Target(),
    "cnv-45x37@pynq-z2": Target(),
    "lenet5-dorefa@pynq-z2": Target(),
}
MOST_LUT_LEVELS, MOST_SIZING_SECONDS = 5, 20
MOST_LAYER_ERROR, MOST_AREA_ERROR = 0.05, 0.12
SIMULATED_CYCLES = 100_000
RIVAL_ARRAYS, MOST_RIVAL_GAIN = 24, 1.1


def load(data, name):
    if name in QONNX:
        path = data / "models" / f"{QONNX[name]}.onnx"
        return bitmill.qonnx.load(path, preprocessing=bitmill.Preprocessing())
    if name in UNTRAINED:
        return zoo_models.model(data, *UNTRAINED[name])
    if name in BREVITAS:
        return brevitas_models.model(data, *BREVITAS[name])
    return bitmill.load(f"pretrained:{name}")


def measure(data, case, part):
    """Yield what a case misses."""
    (name, board), target = case.split("@"), TARGETS.get(case, Target())
    model, board = load(data, name), bitmill_boards.find_board(board)
    began = time.process_time()
    design = plan.size_for(board, [model])
    seconds, program = time.process_time() - began, compile_model(model, design)
    batches = max(3, min(32, int(SIMULATED_CYCLES / program.frame_cycles / program.batch)))
    shape = (1, 28, 28) if name == "lfc" else model.input.source_shape
    images = zoo_models.images(data, shape, batches * program.batch)
    report = bitmill_sim.simulate(model, design, images if len(shape) == 3 else images / 255)
    # What each batch after the first adds to a run.
    cycles = (report.cycles_per_frame * len(images) - report.latency_cycles) / (
        len(images) - program.batch
    )
    error = max(abs(x.modelled_cycles / x.cycles - 1) for x in report.layers if x.cycles)
    used, products = area.estimate(design), bitmill.summary.summarize(model).products / cycles
    print(
        f"{case}: design {design.hash:08x}, {design.core_sizes}, sized in {seconds:.0f} s; "
        f"{report.mismatch or 'bit-exact'}; {cycles:,.0f} cycles a frame (modelled "
        f"{program.frame_cycles:,.0f}; worst layer off by {error:.1%}), latency "
        f"{report.latency_cycles:,}, {products:,.0f} products a cycle; modelled {used.luts:,} "
        f"LUTs, {used.multipliers} multipliers",
        flush=True,
    )
    checks = {
        "exactness": report.bit_exact,
        "cycles": cycles <= target.cycles,
        "latency": report.latency_cycles <= 2 * cycles * program.batch + 2000,
        "sizing time": seconds <= MOST_SIZING_SECONDS,
        "cycle model": error <= MOST_LAYER_ERROR,
    }
    if part != "cycles" and board.family == "xc7":
        counted = xilinx.synthesize(design)
        score = 1e9 / cycles / counted["luts"]
        print(f"  {xilinx.describe(counted)}; score {score:.3g}", flush=True)
        checks |= {
            "score": score >= target.score,
            "fit": xilinx.fits(counted) and counted["lut_levels"] <= MOST_LUT_LEVELS,
            "area model": abs(used.luts / counted["luts"] - 1) <= MOST_AREA_ERROR,
        }
    elif part == "build":
        with tempfile.TemporaryDirectory() as folder:
            bitmill_boards.generate(folder, board, [model])
            built = bitmill_boards.build(folder)  # It raises unless the design meets its clock.
        rate = built.clock_mhz * 1e6 / cycles
        print(f"  {rate:,.0f} frames/s; could reach {built.fmax_mhz:.1f} MHz; {built.resources}")
    yield from (f"{case} {what}" for what, met in checks.items() if not met)


def arrays(data, case):
    """Yield a miss if a seeded draw of arrays, of about the default's size, has a better one."""
    name, board = case.split("@")
    model, board = load(data, name), bitmill_boards.find_board(board)
    design = plan.size_for(board, [model])
    lanes = (4, 8, 16, 24, 32, 48, 64, 72, 96, 128, 144, 192, 288)
    rivals = [
        Array(rows=rows, columns=columns, lanes=count)
        for rows, columns, count in product(range(1, 13), (2, 4, 8, 16, 24, 32, 48, 64, 128), lanes)
        if 0.5 <= rows * columns * count / max(design.array.products, 32) <= 1.3
    ]
    cycles = {}
    for array in random.Random(0).sample(rivals, min(len(rivals), RIVAL_ARRAYS)):
        with suppress(bitmill.BitmillError):
            rival = plan.size_for(board, [model], array)
            cycles[str(array)] = compile_model(model, rival).frame_cycles
    ours, best = compile_model(model, design).frame_cycles, min(cycles, key=cycles.get, default=0)
    gain = ours / cycles[best] if cycles else 0
    print(
        f"{case}: {len(cycles)} arrays fit; the best, {best}, has {gain:.2f} times the rate of "
        f"{design.array}",
        flush=True,
    )
    if gain > MOST_RIVAL_GAIN:
        yield f"{case} array"


if __name__ == "__main__":
    folder, part, *cases = sys.argv[1:]
    run = arrays if part == "arrays" else partial(measure, part=part)
    missed = [miss for case in cases or TARGETS for miss in run(Path(folder), case)]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
