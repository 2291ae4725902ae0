"""`matmul`, and a DoReFa (1, 2, 6) training step on bit kernels, against float32. One thread.

python bench/cpu/bit_training.py
"""

from functools import partial

import numpy as np
import torch
from timing import in_turns

import bitmill
from bitmill.cpu.training import bit_kernels
from bitmill.model import BIPOLAR, odd, unsigned


def step(network, x):
    network.zero_grad()
    network(x).square().mean().backward()


def step_on_bits(network, x):
    with bit_kernels(network):
        step(network, x)


def report(name, calls):
    times = in_turns(calls, 2)
    ratio = times["float"] / times["bits"]
    print(f"{name:34}{times['bits']:9.1f}{times['float']:10.1f}{ratio:7.2f}")


def main():
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    print(f"{'':34}{'bits ms':>9}{'float ms':>10}{'×':>7}")
    for encoding in BIPOLAR, unsigned(2), odd(6):
        a, b = (
            (e.low + e.step * rng.integers(e.count, size=shape)).astype(np.int8)
            for e, shape in ((encoding, (1024, 2304)), (BIPOLAR, (2304, 1024)))
        )
        floats = [torch.from_numpy(matrix).float() for matrix in (a, b)]
        calls = {
            "bits": partial(bitmill.cpu.matmul, a, b, encoding, BIPOLAR),
            "float": partial(torch.matmul, *floats),
        }
        report(f"1024×2304×1024, {encoding} × bipolar", calls)
    for architecture, count in ("lenet5", 128), ("resnet20", 32), ("vgg7", 16):
        network = bitmill.zoo.build(architecture, "dorefa", bits=(1, 2, 6))
        x = torch.randn(count, *bitmill.zoo.ARCHITECTURES[architecture].shape)
        calls = {"bits": partial(step_on_bits, network, x), "float": partial(step, network, x)}
        report(f"{architecture}, a step of {count} images", calls)


if __name__ == "__main__":
    main()
