"""Every figure of docs/performance.md. Exits 1 if a target is missed.

python bench/fpga/performance.py DATA [scores | latency | boards | array | papers | zynq | widths]
"""

import sys
import tempfile
from pathlib import Path

import array_area
import networks
import xilinx
import zoo_models

import bitmill
import bitmill_boards
import bitmill_sim
from bitmill_boards import plan
from bitmill_hw import Array, compile_model, performance, size_design

CNV = "cifar10_cnvW1A1"
SCORES = {CNV: (2.37, 4.74), "cifar10_cnvW1A2": (0.149, 2.8), "mnist_lfcW1A1": (55, 130)}
"""Frames per million cycles per thousand LUT6: the best published, and our target."""
MOST_LUT_LEVELS, MOST_DSPS = 4, 32
FRAME_RATES = {"ulx3s-85f": (CNV, 9_000), "icebreaker": ("pretrained:lenet5-tbn", 100)}
IMAGES = 64
WIDTHS = [
    ("mlp", "tbn", None), ("lenet5", "dorefa", None), ("simplenet", "tbn", None),
    ("cnv", "bnn", None), ("vgg7", "tbn", None), ("resnet20", "bireal", None),
    ("resnet20", "dorefa", None), ("alexnet", "dorefa", None), ("resnet18", "bireal", None),
    ("resnet34", "bireal", None), ("resnet20", "bireal", (3, 50, 70)), ("cnv", "bnn", (3, 45, 37)),
]  # fmt: skip


def load(data, name):
    if name.startswith("pretrained:"):
        return bitmill.load(name)
    path = data / "models" / f"{name}.onnx"
    return bitmill.qonnx.load(path, preprocessing=bitmill.Preprocessing())


def simulate(data, name, model, design):
    shape = (3, 32, 32) if "cifar" in name else (1, 28, 28)
    report = bitmill_sim.simulate(model, design, zoo_models.images(data, shape, IMAGES))
    print(
        f"{name} on {design.array}: {report.mismatch or 'bit-exact'}, "
        f"{report.cycles_per_frame:,.0f} cycles a frame, {report.latency_cycles:,} of latency",
        flush=True,
    )
    return report


def on_pynq(data, name, latency=False):
    """Whether the design is exact and keeps the rules, and its score."""
    model = load(data, name)
    design = plan.size_for(bitmill_boards.find_board("pynq-z2"), [model], latency=latency)
    report, area = simulate(data, name, model, design), xilinx.synthesize(design)
    score = 1e9 / report.cycles_per_frame / area["luts"]
    print(f"  {xilinx.describe(area)}")
    print(f"  score {score:.2f}, {score / SCORES[name][0]:.1f}× the best published", flush=True)
    rules = area["lut_levels"] <= MOST_LUT_LEVELS and area["dsps"] <= MOST_DSPS
    return report.bit_exact and xilinx.fits(area) and rules, score


def scores(data):
    results = {name: on_pynq(data, name) for name in SCORES}
    return all(fair and score >= SCORES[name][1] for name, (fair, score) in results.items())


def latency(data):
    return on_pynq(data, CNV, latency=True)[0]


def boards(data):
    """`build` raises unless the design meets its clock."""
    met = True
    for board, (name, target) in FRAME_RATES.items():
        model = load(data, name)
        with tempfile.TemporaryDirectory() as folder:
            design = bitmill_boards.generate(folder, board, [model]).design
            built = bitmill_boards.build(folder)
        report = simulate(data, name, model, design)
        rate = built.clock_mhz * 1e6 / report.cycles_per_frame
        print(
            f"  {board}: {rate:,.0f} frames/s at {built.clock_mhz:g} MHz; could reach "
            f"{built.fmax_mhz:.1f} MHz; {built.resources}",
            flush=True,
        )
        met &= report.bit_exact and rate >= target
    return met


def widths(data):
    """Modelled, with everything on chip."""
    array = Array.parse("4x64x64")
    for architecture, method, shape in WIDTHS:
        model = zoo_models.model(data, architecture, method, shape)
        batched, split = (
            compile_model(model, size_design([model], array, latency=latency))
            for latency in (False, True)
        )
        layers = tuple(layer.name for layer in model.layers)
        use = performance.utilization(model, batched.design, layers, 4 * batched.frame_cycles)
        size = "×".join(map(str, model.input.source_shape[1:]))
        latencies = " | ".join(f"{performance.latency(x):,}" for x in (batched, split))
        print(
            f"| `{architecture}` {method} | {size} | {use:.0%} | {batched.frame_cycles:,.0f} | "
            f"{latencies} |",
            flush=True,
        )
    return True


if __name__ == "__main__":
    parts = {
        "scores": scores, "latency": latency, "boards": boards, "widths": widths,
        "array": lambda _: array_area.measure(), "papers": networks.papers, "zynq": networks.zynq,
    }  # fmt: skip
    missed = [part for part in sys.argv[2:] or parts if not parts[part](Path(sys.argv[1]))]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
