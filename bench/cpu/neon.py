"""Whole networks on NEON, as llvm-mca models them. Nothing here is measured on an Arm processor.

python bench/cpu/neon.py [--only PATTERN] [--mca llvm-mca-22] [--show PART]

A run under qemu-user counts how often each basic block of the generated code runs. llvm-mca gives
each block's cycles when it is repeated. That leaves out cache misses and mispredicted branches.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import networks
import numpy as np

from bitmill.cpu import TARGETS, lowering
from bitmill.cpu.runtime import native
from bitmill.model import Conv

CORES = ("cortex-a55", "neoverse-n1")
CASES = [
    ("resnet18", "bireal", "aarch64-linux-dotprod"),
    ("resnet18", "bireal", "aarch64-linux"),
    ("resnet18", "tbn", "aarch64-linux-dotprod"),
    ("resnet18", "dorefa", "aarch64-linux-dotprod"),
    ("mobilenet_v2", "int8", "aarch64-linux-dotprod"),
]
PARTS = ("stem", "low-bit", "8-bit", "depthwise", "rest")
ITERATIONS = 20

MAIN = """
#include <stdio.h>
unsigned long counts[BLOCKS];
static char constants[CONSTANTS] __attribute__((aligned(64)));
static char arena[ARENA] __attribute__((aligned(64)));
static float input[INPUT], output[OUTPUT];
int run(char *, char *, long, float *, float *);

int main(void) {
    if (!fread(constants, sizeof constants, 1, stdin)) return 1;
    run(constants, arena, 1, input, output);
    return !fwrite(counts, sizeof counts, 1, stdout);
}
"""
COUNT = """\
stp x16, x17, [sp, #-16]!
adrp x16, counts + {0}
ldr x17, [x16, :lo12:counts + {0}]
add x17, x17, #1
str x17, [x16, :lo12:counts + {0}]
ldp x16, x17, [sp], #16"""


def instrumented(assembly):
    """The assembly with a counter in each basic block, and each block's function and lines."""
    lines, blocks, function, fresh = [], [], None, True
    for line in assembly.splitlines():
        if label := re.match(r"([\w.]+):", line):
            function, fresh = function if line[0] == "." else label[1], True
        elif re.match(r"\t\w", line):
            if fresh:
                lines.append(COUNT.format(8 * len(blocks)))
                blocks.append((function, []))
            fresh = bool(re.match(r"\t(b|b\.\w+|[ct]bn?z|ret)\b", line))
            if not re.match(r"\t(bl|blr|ret)\b", line):  # llvm-mca charges a call 100 cycles
                blocks[-1][1].append(line)
        lines.append(line)
    return "\n".join(lines) + "\n", blocks


def counted_blocks(model, program, triple):
    """The function, lines and number of runs of each block that ran."""
    assembly = native.compile_module(program.text, program.isa, triple, assembly=True).decode()
    text, blocks = instrumented(assembly)
    sizes = {
        "BLOCKS": len(blocks),
        "CONSTANTS": program.constants.size,
        "ARENA": program.arena_bytes + program.thread_bytes,
        "INPUT": model.input.type.size,
        "OUTPUT": model.types[model.outputs[0].layer].size,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "net.s").write_text(text)
        Path(folder, "main.c").write_text(MAIN)
        options = ["-static", "-march=armv8.2-a+dotprod", *(f"-D{k}={v}" for k, v in sizes.items())]
        subprocess.run(
            ["aarch64-linux-gnu-gcc", *options, "main.c", "net.s"], cwd=folder, check=True
        )
        command, given = ["qemu-aarch64", f"{folder}/a.out"], program.constants.tobytes()
        printed = subprocess.run(command, input=given, capture_output=True, check=True).stdout
    counts = np.frombuffer(printed, np.int64).tolist()
    return [
        (*block, count) for block, count in zip(blocks, counts, strict=True) if count and block[1]
    ]


def block_cycles(mca, blocks, core):
    regions = "".join("\n".join(["# LLVM-MCA-BEGIN", *b[1], "# LLVM-MCA-END\n"]) for b in blocks)
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    command += ["-instruction-info=false", "-resource-pressure=false"]
    report = subprocess.run(command, input=regions, capture_output=True, text=True, check=True)
    return [int(n) / ITERATIONS for n in re.findall(r"Total Cycles:\s+(\d+)", report.stdout)]


def part_of(model, kernel):
    layer = next((layer for layer in model.layers if layer.name == kernel.split(" (")[0]), None)
    if not layer or not isinstance(layer.gather, Conv):
        return "rest"
    if layer.source == "input":
        return "stem"
    if layer.gather.groups > 1:
        return "depthwise"
    return "low-bit" if layer.gather.weights.encoding.bits < 8 else "8-bit"


def report(architecture, method, target, options):
    model, (triple, isa, _) = networks.zoo(architecture, method), TARGETS[target]
    program = lowering.generate(model, isa, model.outputs)
    symbols = re.findall(r"call void @(\w+)\(", program.text)
    parts = {s: part_of(model, name) for s, name in zip(symbols, program.kernels, strict=False)}
    products = Counter()
    for layer in model.layers:
        products[part_of(model, layer.name)] += model.products(layer)
    blocks = counted_blocks(model, program, triple)
    for core in CORES:
        totals, shown = Counter(), []
        for (symbol, lines, count), cycles in zip(
            blocks, block_cycles(options.mca, blocks, core), strict=True
        ):
            totals[parts.get(symbol, "rest")] += count * cycles
            if parts.get(symbol, "rest") == options.show:
                shown.append((count * cycles, cycles, lines))
        cells = [
            f"{totals[part] / 1e6:.2f}"
            + (f" ({products[part] / totals[part]:.1f})" if products[part] else "")
            for part in PARTS
        ]
        name = f"{architecture} {method}"
        print(f"{name:18}{isa.name:13}{core:12}{totals.total() / 1e6:7.2f}", end="")
        print("".join(f"{cell:>15}" for cell in cells), flush=True)
        for total, cycles, lines in sorted(shown, reverse=True)[:3]:
            print(f"{cycles:.1f} cycles a run, {total / 1e6:.2f} million in all", *lines, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases")
    parser.add_argument("--mca", default="llvm-mca-22")
    parser.add_argument("--show", choices=PARTS, help="print a part's costliest blocks")
    options = parser.parse_args()
    print("Modelled millions of cycles for one image (and products a cycle)")
    print(f"{'in all':>50}" + "".join(f"{part:>15}" for part in PARTS))
    for case in CASES:
        if re.search(options.only, " ".join(case)):
            report(*case, options)


if __name__ == "__main__":
    main()
