"""The plot in docs/accuracy.md: each pretrained model's accuracy against its frames a second.

    python bench/accuracy_plot.py

Each model gets the design that `generate --board BOARD --for MODEL` gives. Its rate is the cycle
model's, at the core and at the board's clock. Accuracies are read from the page's table, which
the tests hold to the models.
"""

import re
from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

import bitmill
import bitmill_boards
from bitmill_boards import plan

BOARD = "pynq-z2"
DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| `([\w-]+)` \| `([\w-]+)` .*?\*\*([\d.]+)\*\*", re.MULTILINE)


def frames_per_second(name, board):
    model = bitmill.load(f"pretrained:{name}")
    design = plan.size_for(board, [model])
    rate = plan.rates(board, design, model).frames_per_second
    print(f"{name}: array {design.array}, {rate:,.0f} frames/s", flush=True)
    return rate


def draw(points, clock_mhz, path):
    """`points` are each a data set, a model's name, its rate and its accuracy."""
    figure = Figure((7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for marker, (data, group) in zip("os^D", groupby(sorted(points), lambda x: x[0]), strict=False):
        _, names, rates, accuracies = zip(*group, strict=True)
        axes.scatter(rates, accuracies, marker=marker, label=data)
        for name, x, y in zip(names, rates, accuracies, strict=True):
            crowded = any(x < rate < 1.5 * x and abs(top1 - y) < 0.4 for *_, rate, top1 in points)
            side = {"xytext": (-6, 0), "ha": "right"} if crowded else {"xytext": (6, 0)}
            axes.annotate(name, (x, y), textcoords="offset points", va="center", size=8, **side)
    axes.set(xscale="log", ylabel="top-1 accuracy of the integer model, %")
    axes.set_xlabel(f"frames/s at the core of a {BOARD} at {clock_mhz:g} MHz, modelled")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.18)
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": BOARD}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    board = bitmill_boards.find_board(BOARD)
    points = [
        (data, name, frames_per_second(name, board), float(accuracy))
        for name, data, accuracy in ROW.findall((DOCS / "accuracy.md").read_text("utf-8"))
    ]
    draw(points, board.clock_mhz, DOCS / "images" / "accuracy.svg")
