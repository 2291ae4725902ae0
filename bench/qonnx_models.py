"""Import the five reference models, and run all 10,000 test images of each on golden.

    python bench/qonnx_models.py DATA [--simulate 100] [NAME ...]

DATA holds mnist.npz, cifar10.npz, and models/NAME.onnx with qonnx's own NAME.outputs.npy.
Exits with 1 if an output or an accuracy differs, or if the simulator is not bit-exact.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

from bitmill import Preprocessing, golden, qonnx

TOLERANCE = 1e-4
MODELS = {
    "TFC_1W1A": ("mnist", 92.96),
    "TFC_2W2A": ("mnist", 96.60),
    "mnist_lfcW1A1": ("mnist", 98.34),
    "cifar10_cnvW1A1": ("cifar10", 79.22),
    "cifar10_cnvW1A2": ("cifar10", 82.66),
}


def measure(folder, name, simulated):
    """Print a model's row of the table, and return whether it passed."""
    data_set, expected_accuracy = MODELS[name]
    data = np.load(folder / f"{data_set}.npz")
    images, labels = data["x_test"], data["y_test"].ravel()
    start = time.process_time()
    model, report = qonnx.load_with_report(
        folder / f"models/{name}.onnx", preprocessing=Preprocessing(pixel_scale=1 / 255)
    )
    seconds = time.process_time() - start
    outputs = golden.Engine(model)(images)
    difference = np.abs(outputs - np.load(folder / f"models/{name}.outputs.npy")).max()
    accuracy = round(100 * (outputs.argmax(axis=1) == labels).mean(), 2)
    passed = report.exact and difference <= TOLERANCE and accuracy == expected_accuracy
    verdict = "not run"
    if simulated:
        import bitmill_sim

        exact = bitmill_sim.simulate(model, inputs=images[:simulated]).bit_exact
        verdict, passed = f"{simulated} {'bit-exact' if exact else 'DIFFER'}", passed and exact
    print(
        f"| `{name}` | {seconds:.1f} | {len(images):,} | {difference:.1e} | {accuracy:.2f} | "
        f"{expected_accuracy:.2f} | {verdict} |",
        flush=True,
    )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--simulate", type=int, default=100, metavar="IMAGES")
    options = parser.parse_intermixed_args()
    print("| model | import, s | images | largest difference | accuracy | qonnx's | simulator |")
    print("|---" * 7 + "|")
    results = [measure(options.data, name, options.simulate) for name in options.names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
