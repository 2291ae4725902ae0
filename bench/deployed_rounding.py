"""How often the integer model gives torch's class, with real layers rounded in training and not.

    python bench/deployed_rounding.py DATA

The runs are short, on a few images at 16×16: a weak network's close calls show every difference.
"""

import argparse

import bitmill

CASES = (
    ("cnv", {"name": "bnn"}),
    ("cnv", {"name": "dorefa", "bits": (2, 2)}),
    ("simplenet", {"name": "tbn"}),
    ("simplenet", {"name": "tbn", "delta": "sample"}),
    ("dscnn", {"name": "lsq"}),
    ("resnet20", {"name": "dorefa", "bits": (2, 2)}),
    ("simplenet", {"name": "float"}),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="cifar10, or any other DATA")
    whole = bitmill.data.load(parser.parse_args().data, size=(16, 16))
    sizes = (whole.train, 800), (whole.test, 2000)
    data = bitmill.data.load(tuple((x.read(slice(n)), x.labels[:n]) for x, n in sizes))
    print("| network, at half width | integer, % | torch, % | agree, % | without `round_real` |")
    print("|---|--:|--:|--:|--:|")
    for architecture, method in CASES:
        options = {"method": method | {"width": 0.5}, "epochs": 4, "progress": False}
        ours, plain = (
            bitmill.train.fit(architecture, data, recipe={"round_real": rounded}, **options)
            for rounded in (True, False)
        )
        figures = ours.accuracy, ours.torch_accuracy, ours.agreement, plain.agreement
        label = ", ".join(map(str, method.values()))
        cells = " | ".join(f"{100 * x:.2f}" for x in figures)
        print(f"| `{architecture}`, {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
