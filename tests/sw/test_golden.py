"""Golden against torch's own integer ops, against exact Python integers, and by hand."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
import torch
from torch.nn import functional

from bitmill import golden
from bitmill.model import (
    BIPOLAR,
    INPUT,
    TERNARY,
    WIDE,
    Add,
    Affine,
    Conv,
    Flatten,
    Layer,
    MaxPool,
    SumPool,
    Ternarize,
    Threshold,
    Weights,
    odd,
    signed,
    unsigned,
)
from bitmill.model.ops import MAX_ACCUMULATOR, MAX_PRE_SHIFT, MAX_SHIFT
from support import random_models
from support.random_models import ENCODINGS, Builder


def run(x, other=None, **stages):
    return golden.run_layer(Layer(name="layer", source=INPUT, **stages), {INPUT: x, "other": other})


def row(values, **stages):
    """The result for one sample with one channel."""
    return run(np.reshape(values, (1, 1, 1, -1)), **stages).ravel().tolist()


def padded(x, padding, value=0):
    top, left, bottom, right = padding
    return functional.pad(torch.tensor(x), (left, right, top, bottom), value=value)


def start(seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(1, 19)), *map(int, rng.integers(1, 12, 2)))
    builder = Builder(seed, shape, ENCODINGS[seed % len(ENCODINGS)])
    return builder, builder.tensors[INPUT].astype(np.int64)


@pytest.mark.parametrize("seed", range(75))
def test_convolution_matches_torch(seed):
    builder, x = start(seed)
    conv = builder.random_conv(20, grouped=seed % 2)
    # Torch gets the values themselves, so that a fault in packing shows too.
    values = builder.values(conv.weights.encoding, conv.weights.shape)
    conv = conv.model_copy(update={"weights": Weights.pack(values, conv.weights.encoding)})
    expected = functional.conv2d(
        padded(x, conv.padding), torch.tensor(values), None, conv.stride, 0, conv.dilation,
        conv.groups,
    )  # fmt: skip
    assert expected.dtype == torch.int64
    np.testing.assert_array_equal(run(x, gather=conv), expected)
    assert conv.result(builder.input.type).shape == expected.shape[1:]


def test_a_sum_near_the_limit_is_exact():
    terms = MAX_ACCUMULATOR // (255 * 255)
    conv = Conv(weights=Weights.pack(np.full((1, 1, 1, terms), -255), odd(8)))
    assert row([255] * (terms - 1) + [254], gather=conv) == [-255 * (255 * terms - 1)]


@pytest.mark.parametrize("seed", range(25))
def test_pools_and_flatten_match_torch(seed):
    builder, x = start(seed)
    window = builder.window(x.shape[2:], 5)
    kernel, stride, padding = window.values()
    sums = functional.avg_pool2d(padded(x, padding), kernel, stride, divisor_override=1)
    np.testing.assert_array_equal(run(x, gather=SumPool(**window)), sums)

    largest, smallest = (
        sign * functional.max_pool2d(padded(sign * x, padding, -999), kernel, stride)
        for sign in (1, -1)
    )
    minimum = builder.rng.random(x.shape[1]) < 0.5
    np.testing.assert_array_equal(run(x, pool=MaxPool(**window)), largest)
    np.testing.assert_array_equal(
        run(x, pool=MaxPool(**window, minimum=minimum)),
        np.where(minimum[:, None, None], smallest, largest),
    )
    np.testing.assert_array_equal(run(x, gather=Flatten())[:, :, 0, 0], torch.tensor(x).flatten(1))


def affine(
    offset=0, pre_shift=0, positive=1, negative=None, bias=0, shift=0, low=-32768, high=32767
):
    return Affine(
        offset=[offset], pre_shift=[pre_shift], positive=[positive],
        negative=[positive if negative is None else negative], bias=[bias], shift=shift,
        encoding=WIDE, low=low, high=high,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("fields", "x", "y"),
    [
        ({"shift": 1}, [-3, -2, -1, 0, 1, 2, 3], [-1, -1, 0, 0, 1, 1, 2]),
        ({"pre_shift": 2}, [-5, -4, -1, 0, 3, 4], [-2, -1, -1, 0, 0, 1]),
        ({"shift": 2}, [10**6, -(10**6)], [8192, -8192]),
        ({"positive": 3}, [10922, 10923, -10923], [32766, 32767, -32768]),
        ({"offset": -10, "positive": 4, "negative": -1}, [7, 10, 12], [3, 0, 8]),
        ({"positive": 0, "bias": -7, "shift": 1}, [-9, 9], [-3, -3]),
        ({"low": 0, "high": 6}, [-1, 3, 7], [0, 3, 6]),
        (
            {"offset": -20, "pre_shift": 1, "positive": 96, "negative": 24, "bias": 640,
             "shift": 8},
            [101, -45],
            [18, -1],
        ),
    ],
    ids=[
        "halves round up", "the pre-shift rounds down", "the operand saturates",
        "the result saturates", "the slope turns after the offset", "a zero scale", "a clip",
        "the manual's example",
    ],
)  # fmt: skip
def test_affine_by_hand(fields, x, y):
    assert row(x, affine=affine(**fields)) == y


def test_affine_is_exact_and_stays_within_int32():
    rng = np.random.default_rng(0)

    def draw(low, high):
        """An end of the range, or a value of any magnitude within it."""
        inside = int(rng.integers(low, high + 1)) >> int(rng.integers(high.bit_length()))
        return int(rng.choice([low, high, inside], p=[0.15, 0.15, 0.7]))

    unsaturated = 0
    for _ in range(600):
        shift, pre_shift = int(rng.integers(MAX_SHIFT + 1)), int(rng.integers(MAX_PRE_SHIFT + 1))
        half = 2**shift // 2
        offset, *xs = (draw(-MAX_ACCUMULATOR, MAX_ACCUMULATOR) for _ in range(9))
        bias = draw(-MAX_ACCUMULATOR, MAX_ACCUMULATOR - half)
        positive, negative = draw(-32768, 32767), draw(-32768, 32767)
        expected = []
        for x in xs:
            t = min(max(floor(Fraction(x + offset, 2**pre_shift)), -32768), 32767)
            total = t * (negative if t < 0 else positive) + bias
            assert all(-(2**31) <= step < 2**31 for step in (x + offset, total, total + half))
            y = floor(Fraction(total, 2**shift) + Fraction(1, 2))
            expected.append(min(max(y, -32768), 32767))
            unsaturated += y == expected[-1]
        op = affine(offset, pre_shift, positive, negative, bias, shift)
        assert row(xs, affine=op) == expected
    assert unsaturated > 1000


def test_add_saturates():
    x, other = [30000, -30000, 5, -5], np.array([30000, -30000, -2, 2])
    assert row(x, other=other, add=Add(other="other")) == [32767, -32768, 3, -3]
    assert row(x, other=other, add=Add(other="other", low=0)) == [32767, 0, 3, 0]


@pytest.mark.parametrize(
    ("encoding", "base", "levels", "steps", "y"),
    [
        (BIPOLAR, 0, [0], [1], [-1, -1, 1, 1, 1]),
        (BIPOLAR, 1, [1], [-1], [1, 1, 1, -1, -1]),
        (TERNARY, 2, [-1, 0, 1, 2], [-1, -1, 1, 1], [1, 0, -1, 0, 1]),
        (unsigned(2), 0, [0, 0, 2], [1, 1, 1], [0, 0, 2, 2, 3]),
        (signed(2), 0, [-(2**31), 1, 2**31 - 1], [1, 1, 1], [-1, -1, -1, 0, 0]),
        (odd(2), 3, [0], [0], [3, 3, 3, 3, 3]),
    ],
)
def test_threshold_by_hand(encoding, base, levels, steps, y):
    op = Threshold(encoding=encoding, base=[base], levels=[levels], steps=[steps])
    assert row([-2, -1, 0, 1, 2], quantize=op) == y


def test_each_sample_has_its_own_delta():
    x = np.array([[8, -3, 4, -4, 3, 2], [1, -1, 0, 0, 0, 0]]).reshape(2, 2, 1, 3)
    y = run(x, quantize=Ternarize(multiplier=5, shift=5))  # Δ = 24 × 5 // 32 = 3, then 0
    assert y.reshape(2, 6).tolist() == [[1, 0, 1, -1, 0, 0], [1, -1, 0, 0, 0, 0]]


def test_stages_run_in_order():
    stages = {
        "gather": SumPool(kernel=(1, 2), stride=(1, 2)),  # 3, 7, -11, 1
        "affine": affine(positive=-1),  # -3, -7, 11, -1
        "add": Add(other="other"),  # -3, -1, -1, 1
        "quantize": Threshold(encoding=BIPOLAR, base=[0], levels=[[0]], steps=[[1]]),
        "pool": MaxPool(kernel=(1, 2), stride=(1, 2)),
    }
    assert row([1, 2, 3, 4, -5, -6, 0, 1], other=np.array([0, 6, -12, 2]), **stages) == [-1, 1]


def test_a_batch_gives_what_its_samples_give_alone(monkeypatch):
    for seed in range(10):
        model, x = random_models.graph(seed, channels=10, size=6)
        together = golden.Engine(model).trace(x)
        with monkeypatch.context() as patch:
            patch.setattr(golden, "_ELEMENTS_AT_ONCE", 1)
            np.testing.assert_equal(golden.Engine(model).trace(x), together)
