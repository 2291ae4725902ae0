"""What is gained where bitmill's defaults depart from the papers, on short schedules.

python bench/departures.py DATA [--epochs N] [--side PIXELS] [--samples N] [--seeds N]
"""

import argparse
import statistics

import torch
from torch import nn

import bitmill
from bitmill.nn import TernaryInput
from bitmill.nn.step_functions import ternary


class FrozenAfterwards(TernaryInput):
    """Trains on each sample's Δ, and infers with their mean, as TBN's authors later did."""

    def integers(self, x):
        frozen = super().integers(x)
        return ternary(x, self.sample_delta(x)) if self.training else frozen


def tbn(shape, classes, delta="frozen", quantizer=None):
    network = bitmill.zoo.build("simplenet", "tbn", classes, shape, delta=delta)
    for layer in network.modules():
        if quantizer and isinstance(layer, bitmill.nn.QuantLayer):
            layer.input_quantizer = quantizer()
    return network


def dorefa(shape, classes, without=None):
    network = bitmill.zoo.build("resnet20", "dorefa", classes, shape)
    for unit in list(network.modules()):
        if without and hasattr(unit, "input_norm"):
            setattr(unit, without, nn.Identity())
    return network


CASES = (
    ("TBN `simplenet`", "the batch's Δ, then frozen (ours)", tbn, {}),
    ("", "each sample's Δ, then frozen", tbn, {"quantizer": FrozenAfterwards}),
    ("", "each sample's Δ throughout (the paper)", tbn, {"delta": "sample"}),
    ("DoReFa `resnet20`", "a batch norm on both sides (ours)", dorefa, {}),
    ("", "only before the quantizer", dorefa, {"without": "norm"}),
    ("", "only after the convolution", dorefa, {"without": "input_norm"}),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="cifar10, or any other DATA")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--side", type=int, default=16, help="the images' height and width")
    parser.add_argument("--samples", type=int, default=20_000, help="to train on")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    whole = bitmill.data.load(options.data, size=(options.side, options.side))
    some = slice(options.samples)
    train = whole.train.read(some), whole.train.labels[some]
    data = bitmill.data.load((train, (whole.test.read(), whole.test.labels)))

    print("| network | setting | top-1 of each seed, % | mean |\n|---|---|---|--:|")
    for title, label, build, settings in CASES:
        found = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            network = build(data.train.source_shape, len(data.classes), **settings)
            schedule = {"recipe": {"mirror": True}, "epochs": options.epochs, "seed": seed}
            found.append(
                100 * bitmill.train.fit(network, data, progress=False, **schedule).accuracy
            )
        each = ", ".join(f"{x:.1f}" for x in found)
        print(f"| {title} | {label} | {each} | {statistics.mean(found):.1f} |", flush=True)


if __name__ == "__main__":
    main()
