"""A whole test set through the simulator, as `eval --on sim` runs it, checked against golden.

    python bench/simulated_data_set.py DATA [MODEL] [--samples N]

Exits 1 at the first batch that differs.
"""

import argparse
import os
import time

import numpy as np

import bitmill
import bitmill_sim
from bitmill.evaluation import evaluate


class Checked(bitmill_sim.Engine):
    def compute(self, values, names):
        tensors = super().compute(values, names)
        np.testing.assert_equal(tensors, bitmill.golden.Engine(self.model).compute(values, names))
        return tensors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("model", nargs="?", default="pretrained:lenet5-tbn")
    parser.add_argument("--samples", type=int)
    arguments = parser.parse_args()
    began = time.perf_counter()

    def progress(done, total):
        elapsed = time.perf_counter() - began
        print(f"{done:,} of {total:,} equal golden's after {elapsed:.0f} s", flush=True)

    with Checked(bitmill.load(arguments.model)) as engine:
        result = evaluate(engine, arguments.data, samples=arguments.samples, progress=progress)
    print(f"Array {engine.program.design.array}: accuracy {result.accuracy:.2%}.")
    print(f"{time.perf_counter() - began:.0f} s of wall time, {sum(os.times()[:4]):.0f} s of CPU.")


if __name__ == "__main__":
    main()
