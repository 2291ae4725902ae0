"""The Python calls that no command makes alone. Prints one's CPU seconds and wall seconds.

python bench/scaling/calls.py NAME SCALE        (in a folder that inputs.py wrote)
"""

import sys
import time
from functools import partial

import inputs
import numpy as np
from torch import nn

import bitmill
from bitmill.model import BIPOLAR, unsigned


def convert_deep(scale):
    return partial(bitmill.convert, inputs.deep(scale), inputs.calibration())


def convert_wide(scale):
    return partial(bitmill.convert, inputs.wide(scale), inputs.calibration())


def convert_samples(scale):
    return partial(bitmill.convert, inputs.deep(0), inputs.calibration(inputs.count(500, scale)))


def quantize(scale):
    pairs = ((nn.Conv2d(8, 8, 3), nn.ReLU()) for _ in range(inputs.count(20, scale, 3)))
    return partial(bitmill.nn.quantize, nn.Sequential(*sum(pairs, ())), "tbn")


def build(scale):
    return partial(bitmill.zoo.build, "resnet20", "tbn", inputs.count(1000, scale))


def load_and_save(scale):
    return lambda: bitmill.load("wide.bml").save("copy.bml")


def trace(scale):
    return partial(bitmill.cpu.Engine(bitmill.load("deep.bml")).trace, np.load("one.npy"))


def matmul(scale):
    a, b = np.ones((inputs.count(1024, scale), 1024), np.uint8), np.ones((1024, 256), np.int8)
    return partial(bitmill.cpu.matmul, a, b, unsigned(2), BIPOLAR)


if __name__ == "__main__":
    call = globals()[sys.argv[1]](int(sys.argv[2]))
    cpu, wall = time.process_time(), time.perf_counter()
    call()
    print(time.process_time() - cpu, time.perf_counter() - wall)
