"""The papers' ablations, on short schedules. The papers' own figures are for CIFAR-10.

    python bench/ablations.py DATA RUNS [--epochs N] [--side PIXELS] [--seeds N]

Prints the integer models' test accuracy beside the papers' findings. Each run has a folder under
RUNS, so an interrupted study continues where it stopped.
"""

import argparse
import statistics
from functools import cache
from pathlib import Path

import bitmill

TBN = {"name": "tbn", "delta": "sample"}
FIRST, LAST = {"quantize_first": True}, {"quantize_last": True}


def gradients(bits, noise=True):
    return {"name": "dorefa", "bits": (1, 2, bits), "gradient_noise": noise}


# Title, architecture, then for each case: its label, the method, and what the paper found.
STUDIES = (
    ("TBN's δ", "simplenet", (
        ("0", TBN | {"delta_ratio": 0.0}, "XNOR-Net, below TBN"),
        ("0.2", TBN | {"delta_ratio": 0.2}, ""),
        ("0.4", TBN, "its choice"),
        ("0.8", TBN | {"delta_ratio": 0.8}, ""),
        ("1.6", TBN | {"delta_ratio": 1.6}, ""),
    )),
    ("TBN's activation", "simplenet", (
        ("none", TBN | {"activation": "none"}, "75.92"),
        ("ReLU", TBN, "81.21"),
        ("sigmoid", TBN | {"activation": "sigmoid"}, "78.67"),
        ("PReLU", TBN | {"activation": "prelu"}, "81.14"),
    )),
    ("TBN's outer layers quantized", "simplenet", (
        ("neither", TBN, "81.21"),
        ("last", TBN | LAST, "76.88"),
        ("first", TBN | FIRST, "65.57"),
        ("both", TBN | FIRST | LAST, "58.86"),
    )),
    ("DoReFa's gradients", "simplenet", (
        ("real", gradients(32), ""),
        ("4 bits", gradients(4), ""),
        ("4 bits, no noise", gradients(4, noise=False), "the noise matters"),
    )),
    ("Bi-Real's convolutions per shortcut", "resnet20", (
        ("1", {"name": "bireal"}, "better"),
        ("2", {"name": "bireal", "shortcut_spacing": 2}, "worse"),
    )),
)  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="cifar10, or any other DATA")
    parser.add_argument("runs", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--side", type=int, default=16, help="the images' height and width")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    data = bitmill.data.load(options.data, size=(options.side, options.side))

    @cache
    def accuracy(architecture, settings, seed):
        words = [architecture, *(f"{key}={value}" for key, value in settings), f"seed={seed}"]
        return bitmill.train.fit(
            architecture,
            data,
            options.runs / "-".join(words).replace(" ", ""),
            method=dict(settings),
            recipe={"mirror": True},
            epochs=options.epochs,
            seed=seed,
            resume=True,
            progress=False,
        ).accuracy

    print("| study | setting | top-1, % | paper |\n|---|---|---|---|")
    for title, architecture, cases in STUDIES:
        heading = f"{title}, `{architecture}`"
        for label, method, paper in cases:
            runs = (accuracy(architecture, tuple(method.items()), s) for s in range(options.seeds))
            print(
                f"| {heading} | {label} | {100 * statistics.mean(runs):.1f} | {paper} |", flush=True
            )
            heading = ""


if __name__ == "__main__":
    main()
