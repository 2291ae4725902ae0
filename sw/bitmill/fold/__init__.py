"""From a graph of quantizers and float steps to the integer model, in NumPy.

A front end describes its network to a `Builder`, and `fold` makes the resulting `Graph` integer,
exactly. `fold_calibrated` may round, and proves each layer against the source network.
"""

from bitmill.fold.builder import Builder, build
from bitmill.fold.calibrated import fold_calibrated
from bitmill.fold.folding import Folded, fold
from bitmill.fold.graph import Graph
from bitmill.fold.observation import Observer, Run, Watch
from bitmill.fold.refusals import NeedsCalibration, blame
from bitmill.fold.report import Report
from bitmill.fold.view import View

__all__ = [
    "Builder", "Folded", "Graph", "NeedsCalibration", "Observer", "Report", "Run", "View", "Watch",
    "blame", "build", "fold", "fold_calibrated",
]  # fmt: skip
