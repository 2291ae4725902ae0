"""Where one inference's time goes, kernel by kernel.

python bench/cpu/kernels.py MODEL.bml | ARCHITECTURE METHOD [--instruction-set NAME]
"""

import argparse

import networks
import numpy as np
from timing import in_turns

import bitmill
from bitmill.cpu import lowering
from bitmill.cpu.runtime import native


def profile(model, instruction_set=None, seconds=1.0):
    """Each kernel's name and microseconds."""
    isa = native.instruction_set(instruction_set)
    program = lowering.generate(model, isa, model.outputs, timed=True)
    executable = native.Executable(program)
    outputs = [np.empty(output.source_shape, np.float32) for output in model.outputs]
    ticks, runs = np.zeros(len(program.kernels), np.int64), []
    arrays = [networks.samples(model, 1), *outputs, ticks]
    addresses = [array.ctypes.data for array in arrays]

    def run():
        ticks[:] = 0
        executable.run(1, *addresses)
        runs.append(ticks.copy())

    total = in_turns({"all": run}, seconds, summary=min)["all"]
    shares = np.min(runs, axis=0) / np.min(np.sum(runs, axis=1))
    return list(zip(program.kernels, 1e3 * total * shares, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="+")
    parser.add_argument("--instruction-set")
    options = parser.parse_args()
    model = (networks.zoo if len(options.model) == 2 else bitmill.load)(*options.model)
    products = {layer.name: model.products(layer) for layer in model.layers}
    rows = profile(model, options.instruction_set)
    print(f"{'µs':>8} {'G products/s':>13}  kernel")
    for name, time in rows:
        rate = f"{products[name] / time / 1e3:.0f}" if products.get(name) else ""
        print(f"{time:8.1f} {rate:>13}  {name}")
    print(f"{sum(time for _, time in rows):8.1f} {'':13}  in all")


if __name__ == "__main__":
    main()
