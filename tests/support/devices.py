"""Running exported objects: linked with a C harness, and under qemu-user if they are for Arm."""

import os
import platform
import shutil
import subprocess

import numpy as np
import pytest

from bitmill import cpu

# The harness ends every array at an unreadable page, and fills the workspace with noise.
HARNESS = """
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include "net.h"

static void *fenced(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), span = (size + page - 1) / page * page;
    char *start = mmap(0, span + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + page, span, PROT_READ | PROT_WRITE);
    return start + page + span - size;
}

int main(void) {
    size_t sizes[] = {SIZES}, count = sizeof sizes / sizeof *sizes;
    float *input = fenced(COUNT * NET_INPUT_SIZE * 4), *outputs[sizeof sizes / sizeof *sizes];
    unsigned char *workspace = fenced(NET_WORKSPACE_BYTES);
    for (size_t k = 0; k < NET_WORKSPACE_BYTES; k++) workspace[k] = rand();
    for (size_t k = 0; k < count; k++) outputs[k] = fenced(COUNT * sizes[k] * 4);
    if (fread(input, NET_INPUT_SIZE * 4, COUNT, stdin) != COUNT) return 9;
    int status = net_run(input, OUTPUTS, COUNT, workspace);
    for (size_t k = 0; k < count; k++) fwrite(outputs[k], sizes[k] * 4, COUNT, stdout);
    return status;
}
"""

_ARM = {
    "aarch64-linux": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-cpu", "cortex-a53"]),
    "aarch64-linux-dotprod": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-cpu", "cortex-a76"]),
    "armv7-linux": ("arm-linux-gnueabihf-gcc", ["qemu-arm", "-cpu", "cortex-a9"]),
    "armv7-android": ("arm-linux-gnueabihf-gcc", ["qemu-arm", "-cpu", "cortex-a9"]),
}
ARM_TARGETS = [target for target in _ARM if "linux" in target]


def tool(name):
    """Skip the test if a program is absent, unless BITMILL_CROSS_TOOLS promises that it is not."""
    if not shutil.which(name):
        (pytest.fail if "BITMILL_CROSS_TOOLS" in os.environ else pytest.skip)(
            f"{name} is not installed"
        )
    return name


def triple(target):
    return cpu.TARGETS[target].triple


def require(target, instruction_set=None):
    """Skip the test unless this machine can link and run the target's code."""
    compiler, emulator = _ARM.get(target, ("gcc", []))
    if not emulator:
        needed = instruction_set or cpu.TARGETS[target].instruction_set.name
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            pytest.skip("this is not x86-64 Linux")
        if needed not in cpu.supported():
            pytest.skip(f"this processor has no {needed}")
    for name in (compiler, *emulator[:1]):
        tool(name)


def build(target, folder, source, *flags, objects=None):
    """Link `source` with `objects`, or the folder's net.o. Returns the command that runs it."""
    require(target)
    compiler, emulator = _ARM.get(target, ("gcc", []))
    program, objects = folder / "program", objects or [folder / "net.o"]
    options = ["-static", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings", f"-I{folder}"]
    if target == "armv7-android":  # it passes floats in other registers, and no function takes one
        options.append("-Wl,--no-warn-mismatch")
    subprocess.run([compiler, *options, *flags, source, *objects, "-o", program], check=True)
    return [*emulator, program]


def run_exported(model, x, target, folder, emulator=None):
    """The exported model's status and outputs."""
    cpu.export(model, target, folder / "net.o", force=True)
    (folder / "harness.c").write_text(HARNESS)
    numbers = range(len(model.outputs))
    sizes = [f"NET_OUTPUT{k}_SIZE" for k in numbers] if len(numbers) > 1 else ["NET_OUTPUT_SIZE"]
    command = build(
        target, folder, folder / "harness.c", f"-DCOUNT={len(x)}", f"-DSIZES={','.join(sizes)}",
        f"-DOUTPUTS={','.join(f'outputs[{k}]' for k in numbers)}",
    )  # fmt: skip
    if emulator:
        command = [tool(emulator[0]), *emulator[1:], command[-1]]
    done = subprocess.run(command, input=x.tobytes(), capture_output=True, timeout=120)
    assert done.returncode in (0, 1, 2), done.stderr
    shapes = [(len(x), *output.source_shape) for output in model.outputs]
    parts = np.split(np.frombuffer(done.stdout, np.float32), np.cumsum(list(map(np.prod, shapes))))
    return done.returncode, [
        part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)
    ]
