"""Evening out an affine whose steepest channel would leave the others too few bits.

All channels share one shift. A batch norm is that steep in a channel that training left constant.
"""

from dataclasses import replace

import numpy as np

from bitmill.fold.float_steps import Column, Linear, column
from bitmill.fold.store import Store, whole_affine
from bitmill.fold.value import Value
from bitmill.model import WIDE, Affine

_WORST_ERROR = 1 / 256
"""Of the result's range: what rounding the gentlest slope may cost."""
_STEEPEST = 1 / 512
"""Of the result's range: the slope that stretching brings a channel down to."""
_FINE_SHIFT, _SMALL_SUMS = 7, 4096
"""Such sums err by a code only where they are unusually large. A further layer for that would
give a retrained network other layers, which its design may have no unit for."""


def stretch(store: Store, value: Value, op: Affine) -> Value | None:
    """Return, if `op` needs it, the value with its steep channels' integers multiplied by whole
    factors.
    """
    if op.encoding.narrow and op.shift >= _FINE_SHIFT and np.ptp(value.bounds) <= _SMALL_SUMS:
        return None
    slopes = np.abs([op.positive, op.negative], dtype=float).max(axis=0) / 2**op.shift
    span = op.high - op.low + 1
    reach = min(max(map(abs, value.bounds)), WIDE.high, span / max(slopes.min(), 1e-9))
    factors = column(np.ceil(slopes / (_STEEPEST * span)).clip(1, WIDE.high))
    if reach / 2 ** (op.shift + 1) <= _WORST_ERROR * span or factors.max() <= 2:
        return None
    step, offset, usual = 2.0 ** column(op.pre_shift), column(op.offset), _usual_integers(value)
    if usual is not None:  # A stretched channel spans little, and its knee may be far away.
        offset = np.where(factors > 1, step // 2 - np.rint(usual.clip(*value.bounds)), offset)
    fields = whole_affine(value, factors, column(0), WIDE, WIDE.low, WIDE.high)
    affine = Affine(**dict(fields) | {"offset": offset.ravel(), "pre_shift": op.pre_shift})
    back = Linear.of(step / factors, step // 2 - offset)
    first = replace(value.pending[0], op=back, observed=None, key=object())
    stretched = store.append(value, value.node.name, affine=affine)
    return replace(stretched, pending=(first, *value.pending))


def _usual_integers(value: Value) -> Column | None:
    """Return each channel's mean integer, if calibration saw a tensor that is a line of them."""
    for count, node in enumerate(value.pending, 1):
        if node.observed is not None and (form := value.until(count).straight):
            return (node.observed.mean - form[1]) / np.where(form[0], form[0], np.inf)
    return None
