"""One image over all the array's rows: which passes to split, and how tall the strips are.

All rows share one address stream, so a pass with stride 2 needs source strips exactly twice as tall
as its target's. A tap can reach into the next strip, and no further. Once that fails, the strips
are copied into the first row, which does the rest alone.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bitmill_hw.compiler.passes import Pass
from bitmill_hw.compiler.tensors import Tensor
from bitmill_hw.design import ceil_div


@dataclass(frozen=True)
class Split:
    count: int
    """The passes, from the first, that work on strips."""
    strips: dict[Tensor, int]
    """The height of each of their tensors' strips."""


def splits(passes: Sequence[Pass], rows: int) -> Iterator[Split]:
    """For each useful height of the input's strips, as many passes as can work on them."""
    given = passes[0].source.storage
    scales, least, heights = {given: 1}, ceil_div(given.height, rows), []
    for step in passes:
        if len({scales.get(tensor) for tensor in step.reads}) > 1 or step.source not in scales:
            break
        stride = step.window.stride[0] * step.pooling.stride[0]
        scales[step.target] = scales[step.source] * stride
        reach = step.source_rows(range(1))
        halo = max(-reach.start, reach.stop - stride)
        share = ceil_div(step.target.height, rows) * stride
        least = max(least, max(halo, share) * scales[step.source])
        unit = math.lcm(*scales.values())
        heights.append(ceil_div(least, unit) * unit)

    for height in dict.fromkeys(heights):
        strips, count = {given: height}, 0
        for step, needed in zip(passes, heights, strict=False):
            strip, rest = divmod(height, scales[step.target])
            if needed > height or rest or not _gains(step, strips[step.source], strip):
                break
            strips[step.target], count = strip, count + 1
        if count:
            yield Split(count, strips)


def _gains(step: Pass, source_strip: int, target_strip: int) -> bool:
    """Whether a strip, with the rows that it borrows, is less than the whole."""
    reach = max(step.source_rows(range(target_strip)).stop, source_strip)
    return reach < step.source.height and target_strip < step.target.height
