"""The full-size TBN ResNet-34 SSD300 on a photograph: exactness, CPU time and cycles.

python bench/detection/full_size.py PHOTOS_FOLDER MODEL.bml [--simulate]

If MODEL.bml does not exist, it is made with untrained weights, and with batch-norm statistics, Δ
and calibration from the photos. Neither time nor cycles depend on the weights.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import bitmill
from bitmill import cpu, detection, golden, inputs, zoo
from bitmill.data import images
from bitmill.detection import voc
from bitmill.summary import summarize

ARRAY = "1x32x64"


def make(photos):
    torch.manual_seed(0)
    network = zoo.build("ssd300", "tbn", len(voc.CLASSES))
    preprocessing = bitmill.Preprocessing(pixel_scale=1 / 64, mean=(2.0,))
    x = torch.tensor(preprocessing(images.read(photos, (300, 300, 3)))).permute(0, 3, 1, 2)
    for module in network.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    with torch.no_grad():
        network(x)
    return detection.convert(network.eval(), x, voc.CLASSES, preprocessing)


def milliseconds(function):
    times = []
    for _ in range(100):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return f"{1000 * min(times):.1f} ms"


def on_cpu(model, x):
    expected = golden.Engine(model).trace(x)
    assert all(len(np.unique(values)) > 1 for values in expected.values())
    with cpu.Engine(model, threads=1) as engine:
        layers = engine.trace(x)
        exact = all(np.array_equal(layers[name], expected[name]) for name in expected)
        print(f"cpu: {len(expected)} layers, bit-exact {exact}, {milliseconds(lambda: engine(x))}")
        outputs = engine(x)
    torch.set_num_threads(1)
    decoder = detection.Decoder(model, 0.5)
    boxes = len(decoder(outputs)[0].scores)
    print(f"host: {boxes} boxes above 0.5, {milliseconds(lambda: decoder(outputs))}")


def on_simulator(model, x):
    import bitmill_hw
    import bitmill_sim

    design = bitmill_hw.size_design([model], array=bitmill_hw.Array.parse(ARRAY))
    report = bitmill_sim.simulate(model, design=design, inputs=x)
    print(f"sim, {ARRAY}: bit-exact {report.bit_exact}, {report.latency_cycles:,} cycles")
    wide = {layer.name for layer in summarize(model).layers if layer.weight_bits == 8}
    share = sum(x.cycles for x in report.layers if x.name in wide) / report.latency_cycles
    print(f"{share:.0%} of the cycles are in layers with 8-bit weights")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--simulate", action="store_true")
    arguments = parser.parse_args()
    photo, *others = images.find(arguments.photos)[:9]
    if not arguments.model.exists():
        make(others).save(arguments.model)
    model = bitmill.load(arguments.model)
    summary = summarize(model)
    print(f"{summary.weight_bytes:,} bytes of weights, products {summary.products_by_bits}")
    (on_simulator if arguments.simulate else on_cpu)(model, inputs.read(model, photo))
