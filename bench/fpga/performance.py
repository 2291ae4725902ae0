"""The figures of docs/performance.md that compare bitmill with FINN, and the table of widths.

python bench/fpga/performance.py DATA [scores | ulx3s | widths]
"""

import sys
import tempfile
from pathlib import Path

import xilinx
import zoo_models

import bitmill
import bitmill_boards
import bitmill_sim
from bitmill_boards import plan
from bitmill_hw import Array, compile_model, performance, size_design

PEERS = {"cifar10_cnvW1A1": 2.37, "cifar10_cnvW1A2": 0.149, "mnist_lfcW1A1": 55}
"""The best published score: frames per million cycles per thousand LUT6."""
IMAGES = 64
WIDTHS = [
    ("mlp", "tbn", None), ("lenet5", "dorefa", None), ("simplenet", "tbn", None),
    ("cnv", "bnn", None), ("vgg7", "tbn", None), ("resnet20", "bireal", None),
    ("resnet20", "dorefa", None), ("alexnet", "dorefa", None), ("resnet18", "bireal", None),
    ("resnet34", "bireal", None), ("resnet20", "bireal", (3, 50, 70)), ("cnv", "bnn", (3, 45, 37)),
]  # fmt: skip


def imported(data, name):
    return bitmill.qonnx.load(
        data / "models" / f"{name}.onnx", preprocessing=bitmill.Preprocessing()
    )


def scores(data):
    for name, peer in PEERS.items():
        model = imported(data, name)
        design = plan.size_for(bitmill_boards.find_board("pynq-z2"), [model])
        shape = (3, 32, 32) if "cifar" in name else (1, 28, 28)
        report = bitmill_sim.simulate(model, design, zoo_models.images(data, shape, IMAGES))
        print(
            f"{name} on {design.array}: {report.mismatch or 'bit-exact'}, "
            f"{report.cycles_per_frame:,.0f} cycles a frame, {report.latency_cycles:,} of latency",
            flush=True,
        )
        area = xilinx.synthesize(design)
        score = 1e9 / report.cycles_per_frame / area["luts"]
        print(f"  {xilinx.describe(area)}")
        print(f"  score {score:.2f}, {score / peer:.1f}× the best published", flush=True)


def ulx3s(data):
    model = imported(data, "cifar10_cnvW1A1")
    with tempfile.TemporaryDirectory() as folder:
        made = bitmill_boards.generate(folder, "ulx3s-85f", [model], "3x64x64", clock_mhz=100)
        built = bitmill_boards.build(folder)
    rate = built.clock_mhz * 1e6 / compile_model(model, made.design).frame_cycles
    print(f"Reaches {built.fmax_mhz:.1f} MHz; {rate:,.0f} frames/s at 100 MHz. {built.resources}")


def widths(data):
    """Modelled, with everything on chip."""
    for architecture, method, shape in WIDTHS:
        model = zoo_models.model(data, architecture, method, shape)
        design = size_design([model], Array.parse("4x64x64"))
        program = compile_model(model, design)
        layers = tuple(layer.name for layer in model.layers)
        use = performance.utilization(model, design, layers, 4 * program.frame_cycles)
        size = "×".join(map(str, model.input.source_shape[1:]))
        cycles = f"{program.frame_cycles:,.0f} | {program.cycles():,}"
        print(f"| `{architecture}` {method} | {size} | {cycles} | {use:.0%} |", flush=True)


if __name__ == "__main__":
    parts = {"scores": scores, "ulx3s": ulx3s, "widths": widths}
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]))
