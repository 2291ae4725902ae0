"""From a graph, its source network and samples to a model that has been proven against both."""

import numpy as np

from bitmill.errors import BitmillError
from bitmill.fold.float_steps import Floats
from bitmill.fold.folding import Folded, fold
from bitmill.fold.graph import Convolution, Graph
from bitmill.fold.observation import Observer, Run
from bitmill.fold.proof import prove
from bitmill.fold.report import Report, compare
from bitmill.fold.samples import check_samples
from bitmill.fold.view import View
from bitmill.model import Preprocessing

_HELD_OUT_SHARE = 8
_MOST_HELD_OUT = 128
_PLENTY = 16
"""With fewer samples than this, the ranges cannot do without those that were held out."""
_OUTLIER = 1.5
"""Nor can they if one of those goes this many times further than all the others."""

_REPORT_WORK, _PROOF_WORK = 1e10, 2e9
"""What each check may spend, in products."""
_PRODUCTS_AN_ELEMENT = 200
_MOST_PROVEN = 32


def fold_calibrated(
    graph: Graph,
    source: View,
    run: Run,
    samples: Floats,
    preprocessing: Preprocessing | None = None,
    held_out: Floats | None = None,
) -> tuple[Folded, Report]:
    """Fold a graph on the ranges of `samples`, and check it on others against its network.

    `source` is the view of the input. Without `held_out`, some of `samples` are set aside.
    """
    if held_out is not None and held_out.shape[1:] != samples.shape[1:]:
        raise BitmillError("held_out and calibration must hold samples of the same shape.")
    graph.pixels = check_samples(source, samples, preprocessing)
    work = _work(graph)
    aside = _set_aside(len(samples), work) if held_out is None else np.zeros(len(samples), bool)
    observer = Observer(graph, run)
    observer.observe(samples[~aside] if aside.any() else samples)
    observer.calibrate()
    folded = fold(graph)
    if held_out is None:
        held_out = samples[aside] if aside.any() else _mirrored(samples)
    report = compare(graph, folded, run, held_out)
    if aside.any():
        before = observer.peaks()
        observer.observe(held_out)
        if len(samples) < _PLENTY or (observer.peaks() > _OUTLIER * before).any():
            observer.calibrate()
            folded, held_out = fold(graph), _mirrored(samples[:_MOST_PROVEN])
    count = int(np.clip(_PROOF_WORK / work, 1, _MOST_PROVEN))
    # Only values within the calibrated ranges are judged, and a few samples leave those narrow.
    familiar = samples[: max(1, count // 2) * (len(samples) < _PLENTY)]
    prove(graph, folded, run, np.concatenate([held_out[:count], familiar]))
    return folded, report


def _work(graph: Graph) -> float:
    """About what checking one sample costs, in products."""
    terms = (n.op.weights[0].size if isinstance(n.op, Convolution) else 0 for n in graph.nodes)
    products = sum(node.size * count for node, count in zip(graph.nodes, terms, strict=True))
    return products + _PRODUCTS_AN_ELEMENT * sum(node.size for node in graph.nodes)


def _set_aside(samples: int, work: float) -> np.ndarray:
    """Return which samples to hold out: some from all along, in case they are sorted by class."""
    count = min(-(-samples // _HELD_OUT_SHARE), max(2, int(_REPORT_WORK / work)), _MOST_HELD_OUT)
    aside = np.zeros(samples, bool)
    aside[(2 * np.arange(count) + 1) * samples // (2 * count)] = samples > 1
    return aside


def _mirrored(samples: Floats) -> Floats:
    """Inputs of the same kind that have not set the ranges."""
    return np.ascontiguousarray(samples[..., ::-1])
