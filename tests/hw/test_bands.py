"""Steps that go down an image together must each find the rows that they read."""

import pytest

import bitmill
from bitmill_hw.compiler.bands import in_bands
from bitmill_hw.compiler.layout import lower
from bitmill_hw.compiler.lowering import Choices


def rows_read(step, results):
    """For each tensor, the rows that some rows of a step's result are made from."""
    source = {
        run.origin + run.stride * number + position + tap
        for run in step.rows
        for number in range(run.count)
        if run.first + run.step * number in results
        for position in run.pool
        for tap in run.taps
    }
    wanted = [source & set(range(step.source.height)), set(results)]
    return zip(step.reads, wanted, strict=False)


@pytest.mark.parametrize("name", ["resnet20-bireal", "resnet20-dorefa", "lenet5-dorefa"])
@pytest.mark.parametrize("count", [3, 7, 32])
def test_each_row_is_in_its_ring_when_it_is_read(name, count):
    steps = lower(bitmill.load(f"pretrained:{name}"), Choices(2, 2, frozenset())).steps
    for start in range(len(steps)):
        stage = steps[start : start + 4]
        bands = in_bands(stage, count, {})
        rings = {held: {} for step in stage for held in step.writes}
        for band in range(count):
            for step in stage:
                results = range(*bands.progress[step][band : band + 2])
                for held, rows in rows_read(step, results):
                    assert held not in rings or rows <= set(rings[held].values())
                for held in step.writes:
                    rings[held] |= {row % bands.lines[held][0]: row for row in results}
