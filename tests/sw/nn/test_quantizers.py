"""Each quantizer's value and gradient, against its formula."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from bitmill import BitmillError, nn

EDGES = [0.0, -0.0, 1.0, -1.0, 1e-30, -1e-30, 2.5, -2.5]


@pytest.fixture
def x():
    """Samples, or filters, of very different sizes."""
    values = (
        np.random.default_rng(0).normal(size=(4, 3, 5, 5))
        * np.c_[[0.2, 1, 2, 0.5]][..., None, None]
    )
    values.flat[: len(EDGES)] = EDGES
    return values


@pytest.fixture
def g(x):
    return np.random.default_rng(1).normal(size=x.shape)


def through(quantizer, x, g):
    tensor = torch.tensor(x, requires_grad=True)
    y = quantizer(tensor)
    y.backward(torch.tensor(g))
    return y.detach().numpy(), tensor.grad.numpy()


def sign(x):
    return np.where(x >= 0, 1.0, -1.0)


def each(function, x):
    return function(x, axis=(1, 2, 3), keepdims=True)


def q(r, bits):
    return np.round((2**bits - 1) * r) / (2**bits - 1)


def test_sign_input(x, g):
    y, gradient = through(nn.SignInput(), x, g)
    assert_array_equal(y, sign(x))
    assert_array_equal(gradient, g * (abs(x) < 1))


def test_bireal_input(x, g):
    y, gradient = through(nn.BiRealInput(), x, g)
    assert_array_equal(y, sign(x))
    assert_allclose(gradient, g * np.where(abs(x) < 1, 2 - 2 * abs(x), 0))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("ratio", [0, 0.4, 0.9])
def test_ternary_input_with_each_samples_delta(x, g, ratio, training):
    y, gradient = through(nn.TernaryInput(ratio, "sample").train(training), x, g)
    assert_array_equal(y, np.sign(x) * (abs(x) > ratio * each(np.mean, abs(x))))
    assert_array_equal(gradient, g * (abs(x) < 1))


def test_frozen_delta_is_the_running_mean_and_stays_put_in_eval(x, g):
    quantizer = nn.TernaryInput(momentum=0.5)
    for _ in range(30):
        through(quantizer, x, g)
    delta = 0.4 * abs(x).mean()
    assert_allclose(quantizer.running_delta, delta, rtol=1e-6)
    y, _ = through(quantizer.eval(), 3 * x, g)
    assert_array_equal(y, np.sign(x) * (abs(3 * x) > delta))
    assert_allclose(quantizer.running_delta, delta, rtol=1e-6)


@pytest.mark.parametrize("bits", range(1, 9))
def test_dorefa_input(x, g, bits):
    y, gradient = through(nn.DoReFaInput(bits), x, g)
    assert_allclose(y, q(x.clip(0, 1), bits))
    assert_array_equal(gradient, g * ((x > 0) & (x < 1)))


def test_binary_weights_pass_the_gradient_unscaled(x, g):
    for scale, alpha in ("filter", each(np.mean, abs(x))), ("layer", abs(x).mean()), ("none", 1):
        y, gradient = through(nn.BinaryWeights(scale), x, g)
        assert_allclose(y, alpha * sign(x))
        assert_array_equal(gradient, g * (abs(x) < 1))


def test_ternary_weights(x, g):
    kept = abs(x) > 0.7 * each(np.mean, abs(x))
    y, gradient = through(nn.TernaryWeights(), x, g)
    assert_allclose(y, np.sign(x) * kept * each(np.sum, abs(x) * kept) / each(np.sum, kept))
    assert_array_equal(gradient, g)


def test_one_bit_dorefa_weights(x, g):
    y, gradient = through(nn.DoReFaWeights(1), x, g)
    assert_allclose(y, abs(x).mean() * sign(x))
    assert_array_equal(gradient, g)


@pytest.mark.parametrize("bits", range(2, 9))
def test_wider_dorefa_weights(x, g, bits):
    y, gradient = through(nn.DoReFaWeights(bits), x, g)
    t = np.tanh(x)
    largest = abs(t).max()
    assert_allclose(y, 2 * q(t / (2 * largest) + 0.5, bits) - 1)
    through_largest = (abs(t) == largest) * np.sign(t) * (g * t).sum() / largest**2
    assert_allclose(gradient, (g / largest - through_largest) * (1 - t**2))


@pytest.mark.parametrize(
    "quantizer",
    [nn.BinaryWeights(), nn.BinaryWeights("none"), nn.TernaryWeights(), nn.DoReFaWeights(3)],
    ids=repr,
)
@pytest.mark.parametrize("factor", [1, 0])
def test_weight_integers_are_of_the_encoding_and_give_the_value(x, quantizer, factor):
    weight = torch.tensor(x * factor)
    integers, scale = quantizer.integers(weight)
    encoding = quantizer.encoding
    assert set(integers.unique().tolist()) <= set(
        range(encoding.low, encoding.high + 1, encoding.step)
    )
    assert_allclose(integers * scale.view(-1, 1, 1, 1), quantizer(weight), equal_nan=False)


@pytest.mark.parametrize("bits", [1, 2, 6])
def test_gradient_quantizer_without_noise(x, bits):
    g = x + 0.01
    y, gradient = through(nn.DoReFaGradient(bits, noise=False), x, g)
    m = each(np.max, abs(g))
    assert_array_equal(y, x)
    assert_allclose(gradient, 2 * m * (q(g / (2 * m) + 0.5, bits) - 0.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_noise_makes_the_gradient_quantizer_unbiased(bits, dtype):
    torch.manual_seed(0)
    draws, g = 40_000, torch.linspace(-0.7, 1, 23).to(dtype)
    step = 2 / (2**bits - 1)

    def bias(noise):
        quantized = nn.DoReFaGradient(bits, noise).quantize(g.expand(draws, -1))
        assert len(quantized.unique()) <= 2**bits
        return (quantized.double().mean(0) - g.double()).abs().max()

    # One draw deviates by at most half a step. The levels themselves are rounded to the type.
    assert bias(True) < 4.5 * (step / 2) / draws**0.5 + torch.finfo(dtype).eps / 4
    assert bias(False) > 0.4 * step


def test_a_sample_without_gradient_keeps_none():
    g = torch.tensor([[0.0, 0.0], [1.0, -1.0]])
    assert_array_equal(nn.DoReFaGradient(2).quantize(g), g)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.DoReFaInput(0),
        lambda: nn.DoReFaWeights(9),
        lambda: nn.DoReFaGradient(17),
        lambda: nn.TernaryInput(-0.1),
        lambda: nn.TernaryInput(delta="running"),
        lambda: nn.BinaryWeights("channel"),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(BitmillError):
        make()
