"""From a PyTorch network to an integer model."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitmill.arguments import checked
from bitmill.batches import pixel_values
from bitmill.errors import BitmillError
from bitmill.fold import Folded, fold
from bitmill.model import Model, Preprocessing
from bitmill.model.encoding import MAX_ELEMENTS
from bitmill.tracing.calibration import calibrate
from bitmill.tracing.report import Report, affordable, compare
from bitmill.tracing.trace import Traced, trace

Samples = Tensor | np.ndarray

_log = logging.getLogger("bitmill")


@checked
def convert(
    net: nn.Module,
    calibration: Samples,
    *,
    preprocessing: Preprocessing | None = None,
    classes: Sequence[str | int] | None = None,
) -> Model:
    """The integer model of a network, which is left as it was.

    `calibration` is a batch of real float inputs, as the network takes them; a few hundred are
    enough. `preprocessing` says how pixels become such inputs, so that the model can take images.
    If anything had to be rounded, the `Report` goes to the "bitmill" logger.
    """
    model, report = convert_with_report(
        net, calibration, preprocessing=preprocessing, classes=classes
    )
    if report.plain_layers or report.saturation or report.agreement < 1:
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
    """`convert`, and a comparison with torch on all of `held_out` or on part of `calibration`."""
    samples = _floats(calibration, "calibration")
    tests = None if held_out is None else _floats(held_out, "held_out")
    if tests is not None and tests.shape[1:] != samples.shape[1:]:
        raise BitmillError("held_out and calibration must hold samples of the same shape.")
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        traced, folded = _fold(net, samples, preprocessing)
        names = None if classes is None else tuple(map(str, classes))
        model = folded.model.replace(preprocessing=preprocessing, classes=names)
        _check_edges(model)
        return model, compare(
            traced, folded, affordable(folded, samples) if tests is None else tests
        )


@checked
def check(net: nn.Module, shape: Sequence[int]) -> Model:
    """Raise `BitmillError` if a network, for samples of `shape`, could not be converted.

    It needs no data and no training. The model that it returns is calibrated on noise: it is good
    for sizing an accelerator, not for predictions.
    """
    if not 1 <= len(shape) <= 3 or min(shape) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise BitmillError(f"a sample has 1 to 3 axes and 1 to 2^28 values, not the shape {shape}.")
    noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _fold(net, noise, None)[1].model


def _fold(
    net: nn.Module, samples: Tensor, preprocessing: Preprocessing | None
) -> tuple[Traced, Folded]:
    traced = trace(net, tuple(samples.shape[1:]))
    calibrate(traced, samples, preprocessing)
    traced.confirm(samples[:2])
    return traced, fold(traced.graph)


def _check_edges(model: Model) -> None:
    if model.preprocessing is not None:
        pixel_values(model)  # It refuses a mean or std of the wrong length.
    scores = model.outputs[0].source_shape
    if model.classes and len(model.outputs) == len(scores) == 1 and scores[0] != len(model.classes):
        raise BitmillError(
            f"the network gives {scores[0]} scores, but classes holds {len(model.classes)} names."
        )


def _floats(samples: Any, name: str) -> Tensor:
    if isinstance(samples, np.ndarray) and samples.dtype.kind == "f":
        samples = torch.from_numpy(samples.astype(np.float32, order="C"))
    if not (isinstance(samples, Tensor) and samples.is_floating_point()):
        raise BitmillError(
            f"{name} must be one float tensor, a batch as the network takes it, not "
            f"{getattr(samples, 'dtype', type(samples).__name__)}."
        )
    if not 2 <= samples.dim() <= 4 or not samples.numel():
        raise BitmillError(
            f"{name} must be a batch such as (N, C, H, W), with N ≥ 1, not {tuple(samples.shape)}."
        )
    if not samples.isfinite().all():
        raise BitmillError(f"{name} holds NaN or infinity.")
    return samples.detach().to("cpu", torch.float32)
