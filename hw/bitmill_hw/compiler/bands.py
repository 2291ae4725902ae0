"""Running some steps down an image together, a band of rows at a time.

Each step keeps just behind the one that feeds it, so the tensor between them is a ring of rows.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill_hw.compiler.steps import Held, Passage, Step, Tensor

Work = Step | Passage
Progress = NDArray[np.int64]
"""The rows that are done before each band, and at the end."""


class Bands(NamedTuple):
    progress: dict[Work | Held, Progress]
    """Of each step, and of each tensor that the steps read but do not make."""
    lines: dict[Held, tuple[int, int]]
    """The rows that a ring must hold: at least, and for its writer to be a band ahead."""


def _rows_read(work: Work, held: Held, done: Progress) -> list[tuple[Progress, Progress]]:
    """Return, before each band, the first row that is still needed, and one past the last that has
    been.
    """
    if isinstance(work, Passage):
        return [(done, done)]
    ways = []
    if held == Held(work.source, work.memory):
        ways.append((work.reach[0][done], work.reach[1][done]))
    if held in work.reads[1:]:
        ways.append((0 * done, done.clip(0, 1)) if work.broadcasts else (done, done))
    return ways


def in_bands(steps: Sequence[Work], count: int, alignment: Mapping[Work, int]) -> Bands:
    """Divide the work into bands.

    `alignment` gives the rows in which a passage must move its tensor.
    """
    shares = np.arange(count + 1)
    made: dict[Tensor, Progress] = {}
    wanted: dict[Tensor, Progress] = {}
    oldest: dict[Held, Progress] = {}
    progress: dict[Work | Held, Progress] = {}
    for work in reversed(steps):
        tensor, rows = work.result, alignment.get(work, 1)
        done = -(-shares * tensor.height // count)
        if isinstance(work, Passage) and work.outward:
            done = np.where(done == tensor.height, done, done // rows * rows)
        else:
            # A step may also keep its value from before its quantizer, for other readers.
            for each in {tensor, *(held.tensor for held in work.writes)}:
                done = np.maximum(done, wanted.get(each, 0))
            done = made.setdefault(tensor, np.minimum(-(-done // rows) * rows, tensor.height))
        progress[work] = done
        for held in work.reads:
            for first, stop in _rows_read(work, held, done):
                wanted[held.tensor] = np.maximum(wanted.get(held.tensor, 0), stop)
                oldest[held] = np.minimum(oldest.get(held, first), first)

    written = {held: progress[work] for work in steps for held in work.writes}
    for held in (x for x in oldest if x not in written):
        # The rows above a crop are never loaded, so they need no room in the ring.
        progress[held] = np.maximum(wanted[held.tensor], oldest[held][0])
    lines, passages = {}, [work for work in steps if isinstance(work, Passage)]
    for held in written | oldest:
        done = written[held] if held in written else progress[held]
        assert (done >= wanted.get(held.tensor, 0)).all(), "a row would be read before it is made"
        first = np.minimum(oldest.get(held, done), done)[:-1]
        # The band ahead is the next in which the writer has any rows.
        ahead = done.take(done.searchsorted(done[1:], "right"), mode="clip")
        # A transfer is cut where its ring starts again, which must not be within a beat.
        rows = math.lcm(*(alignment[x] for x in passages if x.held == held))
        least, roomy = (max(1, int((stop - first).max())) for stop in (done[1:], ahead))
        lines[held] = least + -least % rows, roomy + -roomy % rows
    return Bands(progress, lines)
