"""The NEON inner loops, as llvm-mca models them. Nothing here is measured on an Arm processor.

python bench/cpu/neon.py [--mca llvm-mca-22] [--show]
"""

import argparse
import re
import subprocess

import networks

from bitmill.cpu import TARGETS, plan
from bitmill.cpu.runtime import native

# Larq Compute Engine's best inner loop under llvm-mca 22, in products per cycle.
LARQ = {"cortex-a55": 34.4, "cortex-a72": 85.2, "neoverse-n1": 85.3, "neoverse-v1": 170}
ITERATIONS = 1000


def inner_loop(model):
    """The instructions of the innermost loop that counts the most bits."""
    triple, isa, _ = TARGETS["aarch64-linux"]
    program = plan.generate(model, isa, model.outputs)
    assembly = native.compile_module(program.text, isa, triple, assembly=True).decode()
    blocks = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?\tb\.\w+\t\1)$", assembly, re.M | re.S)
    body = max((body for _, body in blocks), key=lambda body: body.count("\tcnt\t"))
    return [line.strip() for line in body.splitlines() if re.match(r"\t\w", line)]


def cycles(mca, lines, cpu):
    command = [mca, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    )
    return int(re.search(r"Total Cycles:\s+(\d+)", report.stdout)[1]) / ITERATIONS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-22")
    parser.add_argument("--show", action="store_true", help="print the loop")
    options = parser.parse_args()
    print(f"{'Modelled products a cycle':28}" + "".join(f"{cpu:>13}" for cpu in LARQ))
    for pixels, width in (4, 28), (3, 9):
        lines = inner_loop(networks.one_layer("bireal", (256, width, width)))
        products = 256 * sum(line.startswith("cnt") for line in lines)
        rates = (products / cycles(options.mca, lines, cpu) for cpu in LARQ)
        print(f"{f'{pixels} pixels a tile':28}" + "".join(f"{rate:13.1f}" for rate in rates))
        if options.show:
            print("\n".join(lines))
    print(f"{'Larq Compute Engine':28}" + "".join(f"{rate:13.1f}" for rate in LARQ.values()))


if __name__ == "__main__":
    main()
