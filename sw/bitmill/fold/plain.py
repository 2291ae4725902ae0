"""Rounding a plain layer's float weights to 8 bits, so that its sums change as little as can be."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bitmill.fold.float_steps import Column, Floats, column
from bitmill.fold.graph import Convolution
from bitmill.model import signed

ENCODING = signed(8)

_MOST_TERMS = 1024
_MOST_PATCHES = 1 << 13
_DAMPING = 1e-3


def wants_examples(op: object) -> bool:
    """Return whether `round_weights` can use real inputs.

    The work grows with the square of a filter.
    """
    if not isinstance(op, Convolution) or op.encoding is not None:
        return False
    return op.groups == 1 and op.weights[0].size <= _MOST_TERMS


def round_weights(op: Convolution, examples: Floats | None) -> tuple[Floats, Column]:
    """Return integers, and each filter's unit. `examples` are NCHW inputs of the convolution."""
    peaks = column(np.abs(op.weights).max(axis=(1, 2, 3)))
    # A pruned filter's unit is 0: any other would set the precision of the affine that follows.
    unit = np.where(peaks < np.finfo(np.float32).tiny * ENCODING.high, 0, peaks / ENCODING.high)
    exact = op.weights.reshape(len(unit), -1) / np.where(unit, unit, np.inf).astype(np.float32)
    patches = None if examples is None else _patches(op, examples)
    if patches is None or len(patches) < 4 * exact.shape[1]:
        return np.rint(exact).reshape(op.weights.shape), unit
    return _round_with_feedback(exact, patches).reshape(op.weights.shape), unit


def _patches(op: Convolution, examples: Floats) -> NDArray[np.float64]:
    """Return ``[patch, term]``: some of the windows that the convolution reads."""
    top, left, bottom, right = op.padding
    padded = np.pad(examples, ((0, 0), (0, 0), (top, bottom), (left, right)))
    span = (np.array(op.weights.shape[2:]) - 1) * op.dilation + 1
    windows = sliding_window_view(padded, tuple(span), axis=(2, 3))
    windows = windows[:, :, :: op.stride[0], :: op.stride[1], :: op.dilation[0], :: op.dilation[1]]
    places = len(windows), *windows.shape[2:4]
    chosen = np.random.default_rng(0).permutation(np.prod(places))[:_MOST_PATCHES]
    sample, y, x = np.unravel_index(chosen, places)
    return windows[sample, :, y, x].reshape(len(chosen), -1).astype(np.float64)


def _round_with_feedback(exact: Floats, patches: NDArray[np.float64]) -> Floats:
    """Round one term at a time, and let the terms still to come make up for its error.

    Neighbouring inputs are correlated, so most of an error can be cancelled. This is the rule of
    Frantar et al., GPTQ, 2022.
    """
    covariance = np.atleast_2d(np.cov(patches, rowvar=False))
    damping = _DAMPING * covariance.diagonal().mean() + 1e-9
    factor = np.linalg.cholesky(np.linalg.inv(covariance + damping * np.eye(len(covariance))))
    shares = (factor / factor.diagonal()).T.astype(np.float32)
    terms, errors = exact.T.copy(), np.zeros_like(exact.T)
    for term in range(len(terms)):
        wanted = terms[term] - shares[:term, term] @ errors[:term]
        terms[term] = np.rint(wanted).clip(-ENCODING.high, ENCODING.high)
        errors[term] = wanted - terms[term]
    return terms.T
