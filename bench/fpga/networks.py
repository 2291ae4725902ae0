"""The papers' networks through the simulator on real images, every layer against golden.

`papers` runs them all on one design with external memory. `zynq` runs Bi-Real ResNet-18 at batch 4
on a design for the Zynq-7020, and synthesizes that design.
"""

import time

import xilinx
import zoo_models

import bitmill_sim
from bitmill_hw import Budget, sizing
from bitmill_hw.design import Array, Backing

NETWORKS = [
    ("resnet20", "bireal"), ("resnet20", "tbn"), ("resnet20", "dorefa"), ("simplenet", "tbn"),
    ("vgg7", "tbn"), ("alexnet", "dorefa"), ("resnet18", "bireal"), ("resnet18", "tbn"),
    ("resnet34", "bireal"),
]  # fmt: skip
EXTERNAL = Backing(kind="axi", words=1 << 22)
TARGET_CYCLES = 1_500_000


def run(data, name, model, design, samples):
    began = time.monotonic()
    inputs = zoo_models.images(data, model.input.source_shape, samples)
    report = bitmill_sim.simulate(model, design, inputs)
    error = max(abs(x.modelled_cycles / x.cycles - 1) for x in report.layers if x.cycles)
    print(
        f"{name:16} {len(report.layers):3} layers, {report.mismatch or 'bit-exact'}; "
        f"{report.cycles_per_frame:,.0f} cycles a frame; the model's worst layer is off by "
        f"{error:.1%}; {time.monotonic() - began:.0f} s",
        flush=True,
    )
    return report


def papers(data):
    models = {"-".join(network): zoo_models.model(data, *network) for network in NETWORKS}
    budget = Budget(memory_kib=512, backing=EXTERNAL)
    design = sizing.size_design(list(models.values()), Array.parse("1x32x128"), budget)
    print(design, flush=True)
    return all([run(data, name, model, design, 1).bit_exact for name, model in models.items()])  # noqa: C419


def zynq(data):
    model = zoo_models.model(data, "resnet18", "bireal")
    # 76 lanes take the stem's 49 taps in two words. Every block RAM goes to weights or activations.
    roomy = sizing.size_design([model], Array.parse("4x64x76"), Budget(family="xc7"))
    design = roomy.replace(
        units=4, activation_words=8192, weight_words=512, parameter_words=128, step_words=256,
        program_words=64, backing=EXTERNAL,
    )  # fmt: skip
    print(design, flush=True)
    # The slices' own multiplexers take over the drain's and the writer's 16:1 selects.
    area = xilinx.synthesize(design, "-flatten -nosrl -widemux 5")
    print(xilinx.describe(area), flush=True)
    report = run(data, "resnet18-bireal", model, design, 4)
    return report.bit_exact and xilinx.fits(area) and report.cycles_per_frame <= TARGET_CYCLES
