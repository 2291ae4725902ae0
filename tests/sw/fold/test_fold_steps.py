"""Thresholds and affines against the float steps that they replace, on every integer."""

import numpy as np
import pytest

from bitmill import golden
from bitmill.fold import staircase
from bitmill.fold.float_steps import Clip, Curve, Linear, Rectifier, column
from bitmill.fold.line import Line
from bitmill.fold.rounding import uniform
from bitmill.model import TERNARY, WIDE, Layer, signed, unsigned

CHANNELS = 7


def run(x, **stage):
    layer = Layer(name="layer", source="x", **stage)
    return golden.run_layer(layer, {"x": x[None, :, None]})[0, :, 0]


def batch_norm(random, size=1.0):
    scale = random.normal(0, size, CHANNELS)
    scale[random.integers(CHANNELS)] = 0
    return Linear.of(scale, random.normal(0, 1, CHANNELS))


def every_integer(low, high):
    return np.tile(np.arange(low, high + 1), (CHANNELS, 1))


@pytest.mark.parametrize("seed", range(60))
def test_thresholds_equal_the_float_steps(seed):
    random = np.random.default_rng(seed)
    choices = [
        lambda: batch_norm(random),
        lambda: Clip.of(0),
        lambda: Clip.of(-1, 1),
        lambda: Rectifier.of(random.normal(0, 1, CHANNELS)),
        lambda: Curve(np.tanh),
        lambda: Curve(lambda x: np.abs(x + 1), minimum_at=-1),
    ]
    encoding = [TERNARY, unsigned(1), unsigned(2), signed(4), signed(8)][seed % 5]
    steps = [batch_norm(random, 0.02), *(choices[i]() for i in random.integers(6, size=seed % 4))]
    steps.append(uniform(column(2 / encoding.count), encoding))
    low, high = -int(random.integers(300)), int(random.integers(300))
    op = staircase.thresholds(steps, encoding, CHANNELS, low, high)
    x = every_integer(low, high)
    assert np.array_equal(run(x, quantize=op), staircase.evaluate(steps, x))
    turns = (op.steps > 0).any(axis=1) & (op.steps < 0).any(axis=1)
    assert turns.any() or op.levels.shape[1] == encoding.count - 1


def test_a_threshold_follows_float32_where_algebra_would_not():
    # 3 * 0.1 - 0.3 is just above 0 in float64, and 7 * 0.1 - 0.7 too; float32 gives what it gives.
    tenth, sums = np.float32(0.1), np.arange(1, 200)
    offsets = (sums * 0.1).astype(np.float32)[:, None]
    step = Linear(lambda x: x * tenth - offsets, column(tenth), column(-offsets))
    sign = staircase.Step(lambda x: (x >= 0).astype(np.float32))
    op = staircase.thresholds([step, sign], unsigned(1), len(sums), 0, 300)
    by_float32 = np.where(sums.astype(np.float32) * tenth >= offsets[:, 0], sums, sums + 1)
    assert np.array_equal(op.levels[:, 0], by_float32)
    assert not np.array_equal(by_float32, np.ceil(offsets[:, 0] / np.float64(tenth)))


def test_input_levels_are_exact_to_the_last_bit():
    def function(x):
        return np.rint((x * np.float32(2) - np.float32(1)) / np.float32(0.013)).clip(-8, 5)

    levels = staircase.float_levels(function, signed(4), 1)[0]
    reached = levels[:13]
    assert np.array_equal(function(reached), np.arange(-7, 6))
    assert np.array_equal(function(np.nextafter(reached, -np.inf)), np.arange(-8, 5))
    assert (levels[13:] == np.inf).all()


@pytest.mark.parametrize("seed", range(60))
def test_an_affine_follows_the_float_steps(seed):
    random = np.random.default_rng(seed)
    extent = int(10 ** random.uniform(1.5, 8))
    activation = [[], [Clip.of(0)], [Rectifier.of(random.normal(0, 0.5, CHANNELS))]][seed % 3]
    after = [batch_norm(random)] * (seed % 2)
    steps = [batch_norm(random, 3 / extent), *activation, *after]
    encoding = [WIDE, signed(8), unsigned(8), WIDE][seed // 6 % 4]
    x = np.rint(every_integer(-500, 500) * extent / 500).astype(np.int64)
    wanted = staircase.evaluate(steps, x)
    scale = column(np.abs(wanted).max() * 0.8 / encoding.high)
    line = Line.through(steps, CHANNELS, -extent, extent)
    op = line.affine(scale, encoding, -extent, extent)
    error = np.abs(run(x, affine=op) - (wanted / scale).clip(encoding.low, encoding.high))
    # A knee lies on a whole sum, and a 16-bit result has 16-bit factors.
    slopes = np.abs(op.positive.astype(int) - op.negative)[:, None] / 2**op.shift
    assert (error <= slopes / 2 + (3 if encoding == WIDE else 0.52)).all()


def test_two_bends_are_not_one_line():
    steps = [Rectifier.of(0.5), Linear.of(1, -3), Rectifier.of(0.5)]
    assert Line.through(steps, 1, -10, 10) is None
    assert Line.through(steps, 1, 0, 10) is not None
