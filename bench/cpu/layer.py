"""One 3×3 layer of 256 channels at 14×14 (q = 2304) against float32, on one thread.

python bench/cpu/layer.py
"""

from functools import partial

import networks
import openvino_peer as peer
from kernels import profile
from timing import in_turns

import bitmill

PREDICTED = {"bireal": "58", "tbn": "40", "dorefa": ""}
DEPTH = 8


def float_layers(x, count):
    for _ in range(count):
        x = peer.ops.relu(peer.convolution(x, 256, 3))
    return x


def main():
    models = {method: networks.one_layer(method) for method in PREDICTED}
    x = networks.samples(models["bireal"], 1)
    calls = {method: partial(bitmill.cpu.Engine(model, 1), x) for method, model in models.items()}
    for count in 1, DEPTH:
        calls[count] = peer.compiled(partial(float_layers, count=count), x)
    times = in_turns(calls, 4)
    # The difference leaves out the call and the reordering at both ends.
    float_layer = (times[DEPTH] - times[1]) / (DEPTH - 1)
    print(f"{'':16}{'layer µs':>9}{'× float':>9}{'call µs':>9}{'× float':>9}{'predicted':>11}")
    print(f"{'OpenVINO float32':16}{1e3 * float_layer:9.1f}{'':9}{1e3 * times[1]:9.1f}")
    for method, model in models.items():
        layer, call = dict(profile(model))["layer"], 1e3 * times[method]
        print(
            f"{method:16}{layer:9.1f}{1e3 * float_layer / layer:9.1f}"
            f"{call:9.1f}{1e3 * times[1] / call:9.1f}{PREDICTED[method]:>11}"
        )


if __name__ == "__main__":
    main()
