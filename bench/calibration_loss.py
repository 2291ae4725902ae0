"""What conversion costs: trained networks' integer accuracy with five calibration sets.

    python bench/calibration_loss.py DATA RUN [RUN ...]

Exits 1 if a mean is more than 0.3 points below the torch network's accuracy.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch

import bitmill
from bitmill.evaluation import evaluate
from bitmill.train.feed import Feed
from bitmill.train.result import calibration

SETS = 5
LIMIT = 0.003


def accuracies(run, data):
    network = bitmill.train.load_network(run)
    preprocessing = bitmill.load(run / "model.bml").preprocessing
    feed = Feed(data.train, preprocessing, torch.device("cpu"))
    for seed in range(SETS):
        images = calibration(feed, seed)
        model, _ = bitmill.tracing.convert_with_report(
            network, images, preprocessing=preprocessing, held_out=images[:1]
        )
        with bitmill.cpu.Engine(model) as engine:
            yield evaluate(engine, data).accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    options = parser.parse_args()
    data = bitmill.data.load(options.data)
    print("| run | torch | integer: mean | lowest | highest |\n|---|---|---|---|---|")
    worst = 0
    for run in options.runs:
        source = json.loads((run / "report.json").read_text())["torch_accuracy"]
        found = list(accuracies(run, data))
        figures = source, statistics.mean(found), min(found), max(found)
        print(f"| `{run.name}` | " + " | ".join(f"{100 * x:.2f}" for x in figures) + " |")
        worst = max(worst, source - statistics.mean(found))
    raise SystemExit(worst > LIMIT)


if __name__ == "__main__":
    main()
