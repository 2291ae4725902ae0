"""How the array's rows cover a run of a result's pixels, and what their windows reach."""

from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from bitmill_hw.compiler.steps import Run, Step
from bitmill_hw.compiler.tensors import place, positions


class Sweep(NamedTuple):
    """One instruction's way along a line. Coordinates are the source's, less `origin`."""

    run: Run
    count: int  # type: ignore[assignment]
    """The steps along the line, in each of which every row may take a pixel."""
    origin: int
    shift: int
    """From a tap's coordinate to the pixel that the first row would read for it."""
    starts: tuple[int, ...]
    """Each row's first coordinate."""
    wanted: range
    """The coordinates of the run's results. A row that is at any other writes nothing."""
    phases: int
    source_position: int
    result_position: int


def sweeps(step: Step, rows: int) -> list[Sweep]:
    return _sweeps(tuple(step.columns), step.source.span, step.result.span, rows)


@lru_cache(maxsize=1024)
def _sweeps(runs: tuple[Run, ...], source_span: int, span: int, rows: int) -> list[Sweep]:
    found = []
    for run in runs:
        phases, rest = divmod(span, run.step)
        if rows == 1:
            found.append(
                Sweep(
                    run,
                    run.count,
                    run.origin,
                    0,
                    (0,),
                    range(run.stride * run.count),
                    1,
                    0,
                    run.first,
                )
            )
        elif run.count > 1 and not rest and source_span == run.stride * phases:
            first, phase = divmod(run.first, run.step)
            block = first // (rows * phases)
            count = positions(first + run.count, phases, rows) - block * phases
            starts = tuple(source_span * (block * rows + row) for row in range(rows))
            wanted = range(run.stride * first, run.stride * (first + run.count))
            found.append(
                Sweep(
                    run,
                    count,
                    run.origin - wanted.start,
                    0,
                    starts,
                    wanted,
                    phases,
                    block * source_span,
                    block * span + phase,
                )
            )
        else:
            # The banks do not line up, so one row takes one column at a time.
            for number in range(run.count):
                bank, position = place(run.first + run.step * number, span, rows)
                origin = run.origin + run.stride * number
                column = run._replace(count=1, origin=origin, stride=1, step=1)
                starts = tuple(int(row != bank) for row in range(rows))
                found.append(
                    Sweep(column, 1, origin, -bank * source_span, starts, range(1), 1, 0, position)
                )
    return found


Outside = tuple[tuple[bool, ...], ...]
"""For each window of a fused pool, whether each of its taps lies outside the source."""


@lru_cache(maxsize=1024)
def border_classes(run: Run, extent: int) -> tuple[list[int], list[Outside]]:
    """Return the coordinates at which a run's results change class, and what lies
    outside in each.
    """

    def outside(number: int) -> Outside:
        start = run.origin + run.stride * number
        return tuple(tuple(not 0 <= start + p + tap < extent for tap in run.taps) for p in run.pool)

    classes = [(next(numbers), kind) for kind, numbers in groupby(range(run.count), outside)]
    return [run.stride * number for number, _ in classes[1:]], [kind for _, kind in classes]


def overhangs(run: Run, extent: int) -> bool:
    last = run.origin + run.stride * (run.count - 1) + run.pool[-1] + run.taps[-1]
    return run.origin < 0 or last >= extent


def extent(step: Step, rows: int) -> int:
    """Return a bound on the coordinates and counts of a step, such that none wraps into
    the image.
    """
    reach = (0, 0) if step.picks is None else step.picks[:, 1:].max(axis=0).tolist()
    bounds = [*step.result.type.shape[1:]]
    for runs, size, more in zip(
        (step.rows, step.columns), step.source.type.shape[1:], reach, strict=True
    ):
        for run in runs:
            last = run.stride * (run.count - 1)
            bounds += [
                size - min(0, run.origin),
                last + max(0, run.origin) + run.pool[-1] + run.taps[-1] + more + 1,
            ]
    for sweep in sweeps(step, rows):
        blocks = (sweep.count - 1) // sweep.phases + 1
        bounds.append(sweep.starts[0] + rows * blocks * sweep.phases * sweep.run.stride)
    return max(bounds)
