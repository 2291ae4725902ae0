"""Import the five reference models, and run them on golden and in the simulator.

    python bench/qonnx_models.py DATA [--only golden|sim]

DATA holds mnist.npz, cifar10.npz, and models/NAME.onnx with qonnx's own NAME.outputs.npy. Golden
runs all 10,000 test images, and one simulated design runs the first 100 for every model.
Exits with 1 if an output or an accuracy differs, or if the simulator is not bit-exact.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import bitmill_hw
import bitmill_sim
from bitmill import Preprocessing, golden, qonnx

TOLERANCE = 1e-4
SIMULATED = 100
ARRAY = "2x16x64"
MODELS = {
    "TFC_1W1A": ("mnist", 92.96),
    "TFC_2W2A": ("mnist", 96.60),
    "mnist_lfcW1A1": ("mnist", 98.34),
    "cifar10_cnvW1A1": ("cifar10", 79.22),
    "cifar10_cnvW1A2": ("cifar10", 82.66),
}


def on_golden(folder, name, model, data):
    outputs = golden.Engine(model)(data["x_test"])
    difference = np.abs(outputs - np.load(folder / f"models/{name}.outputs.npy")).max()
    accuracy = round(100 * (outputs.argmax(axis=1) == data["y_test"].ravel()).mean(), 2)
    expected = MODELS[name][1]
    print(
        f"{name}: golden is within {difference:.1e} of qonnx on {len(outputs):,} images; "
        f"accuracy {accuracy:.2f}%, qonnx's {expected:.2f}%",
        flush=True,
    )
    return difference <= TOLERANCE and accuracy == expected


def in_simulator(design, name, model, data):
    report = bitmill_sim.simulate(model, design, inputs=data["x_test"][:SIMULATED])
    verdict = "bit-exact in every layer" if report.bit_exact else report.mismatch
    print(f"{name}: {SIMULATED} simulated images: {verdict}", flush=True)
    return report.bit_exact


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["golden", "sim"])
    options = parser.parse_args()
    pixels = Preprocessing(pixel_scale=1 / 255)
    models = {
        name: qonnx.load(options.data / f"models/{name}.onnx", preprocessing=pixels)
        for name in MODELS
    }
    design = bitmill_hw.size_design(list(models.values()), array=bitmill_hw.Array.parse(ARRAY))
    passed = []
    for name, model in models.items():
        data = np.load(options.data / f"{MODELS[name][0]}.npz")
        if options.only != "sim":
            passed.append(on_golden(options.data, name, model, data))
        if options.only != "golden":
            passed.append(in_simulator(design, name, model, data))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
