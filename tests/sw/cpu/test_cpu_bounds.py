"""Generated code stays within each of its buffers, whatever they held before.

Run as a program, this puts an unreadable page against every buffer, so that a stray access ends it.
"""

import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bitmill import cpu, golden
from bitmill.cpu.codegen import memory, program
from support import kernel_cases, random_models


def fenced(sizes, at_end):
    """A block of noise with room for each size between two unreadable pages, and their offsets."""
    spans = [memory.round_up(size, mmap.PAGESIZE) + mmap.PAGESIZE for size in sizes]
    fences = np.cumsum([0, *spans]).tolist()
    block = np.frombuffer(mmap.mmap(-1, fences[-1] + mmap.PAGESIZE), np.uint8)
    block[:] = np.random.default_rng(0).integers(256, size=len(block), dtype=np.uint8)
    for fence in fences:
        address = ctypes.c_void_p(block.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    if at_end:
        return block, [fence - size for fence, size in zip(fences[1:], sizes, strict=True)]
    return block, [fence + mmap.PAGESIZE for fence in fences[:-1]]


def run_fenced(model, x, instruction_set, at_end):
    arenas = []

    def place(uses):
        buffers = list(dict.fromkeys(buffer for used in uses for buffer in used))
        block, offsets = fenced([buffer.size for buffer in buffers], at_end)
        arenas.append(block)
        return dict(zip(buffers, offsets, strict=True)), len(arenas) - 1

    def gather(buffers):
        block, offsets = fenced([buffer.size for buffer in buffers], at_end)
        for buffer, offset in zip(buffers, offsets, strict=True):
            block[offset : offset + buffer.size] = buffer.content.reshape(-1).view(np.uint8)
        return dict(zip(buffers, offsets, strict=True)), block

    memory.place, memory.allocate, program._gather = place, arenas.__getitem__, gather
    np.testing.assert_equal(cpu.Engine(model, 1, instruction_set)(x), golden.Engine(model)(x))


def main(first, stop):
    models = [kernel_cases.case(name) for name in kernel_cases.CASES]
    models += [random_models.graph(seed, 70, 14) for seed in range(first, stop)]
    models += [kernel_cases.at_the_limits(seed) for seed in range(first, stop)]
    for number, (model, x) in enumerate(models, first):
        print(number, flush=True)
        x = np.concatenate([x] * (6 if number % 5 == 0 else 1))
        for instruction_set in {cpu.supported()[0], cpu.supported()[number % len(cpu.supported())]}:
            run_fenced(model, x, instruction_set, at_end=True)
        run_fenced(model, x, None, at_end=False)


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_no_access_leaves_its_buffer():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, __file__, "100", "120"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"model {done.stdout.split()[-1:]}: {done.stderr}"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
