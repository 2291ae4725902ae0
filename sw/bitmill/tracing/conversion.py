"""From a PyTorch network to an integer model."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from torch import nn

from bitmill.batches import pixel_values
from bitmill.errors import BitmillError
from bitmill.fold import Observer, Report, fold, fold_calibrated
from bitmill.model import Model, Preprocessing
from bitmill.model.encoding import MAX_ELEMENTS
from bitmill.support.arguments import checked
from bitmill.tracing.samples import Samples, as_floats
from bitmill.tracing.trace import Traced

_log = logging.getLogger("bitmill")


@checked
def convert(
    net: nn.Module,
    calibration: Samples,
    *,
    preprocessing: Preprocessing | None = None,
    classes: Sequence[str | int] | None = None,
) -> Model:
    """Return the integer model of a network, which is left as it was.

    `calibration` is a batch of real float inputs as the network takes them, or a `DataLoader` of
    such batches; a few hundred are enough. `preprocessing` says how pixels become such inputs, so
    that the model can take images. Each layer is checked against the network's own forward.
    If anything had to be rounded, the `Report` goes to the "bitmill" logger.
    """
    model, report = convert_with_report(
        net, calibration, preprocessing=preprocessing, classes=classes
    )
    if report.plain_layers or report.saturation or report.agreement < 1 or report.constant:
        _log.warning("%s", report)
    return model


@checked
def convert_with_report(
    net: nn.Module,
    calibration: Samples,
    *,
    preprocessing: Preprocessing | None = None,
    classes: Sequence[str | int] | None = None,
    held_out: Samples | None = None,
) -> tuple[Model, Report]:
    """Return what `convert` does, and a comparison with torch on `held_out`, or on samples that it
    sets aside.
    """
    samples = as_floats(calibration, "calibration")
    tests = None if held_out is None else as_floats(held_out, "held_out")
    traced = Traced(net, samples)
    folded, report = fold_calibrated(
        traced.graph, traced.input, traced.run, samples, preprocessing, tests
    )
    names = None if classes is None else tuple(map(str, classes))
    model = folded.model.replace(preprocessing=preprocessing, classes=names, split="held-out")
    _check_edges(model)
    return model, report


@checked
def check(net: nn.Module, shape: Sequence[int]) -> Model:
    """Raise `BitmillError` if a network, for samples of `shape`, could not be converted.

    The error lists every unsupported layer. It needs no data and no training. The model that it
    returns is calibrated on noise: it is good for sizing an accelerator, not for predictions.
    """
    if not 1 <= len(shape) <= 3 or min(shape) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise BitmillError(f"a sample has 1 to 3 axes and 1 to 2^28 values, not the shape {shape}.")
    noise = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    traced = Traced(net, noise)
    observer = Observer(traced.graph, traced.run)
    observer.observe(noise)
    observer.calibrate()
    return fold(traced.graph).model


def _check_edges(model: Model) -> None:
    if model.preprocessing is not None:
        pixel_values(model)  # It refuses a mean or std of the wrong length.
    scores = model.outputs[0].source_shape
    if model.classes and len(model.outputs) == len(scores) == 1 and scores[0] != len(model.classes):
        raise BitmillError(
            f"the network gives {scores[0]} scores, but classes holds {len(model.classes)} names."
        )
