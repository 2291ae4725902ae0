"""What is trained is what is deployed."""

import numpy as np
import pytest
import torch
from torch import nn

import bitmill
from bitmill import golden
from bitmill.model import Affine, Conv, signed
from bitmill.nn import Method, QuantConv2d
from bitmill.train import fit, load_network, shortfall

DIGITS = bitmill.data.load("digits")
# Noise makes close calls, which show every difference.
NOISE = np.random.default_rng(0).normal(0, 1.3, (1438, 1, 8, 8))
X = (DIGITS.train.read().transpose(0, 3, 1, 2) / 100 + NOISE).astype("f4")
DATA = (X[:400], DIGITS.train.labels[:400]), (X[400:], DIGITS.train.labels[400:])


def own():
    middle = QuantConv2d(16, 16, 3, **Method.of("bnn").quantizers())
    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), middle, nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))


def quick(network, data=DATA, output=None, **options):
    torch.manual_seed(0)
    return fit(network, data, output, **{"epochs": 2, "progress": False} | options)


@pytest.mark.parametrize(
    ("network", "method"),
    [
        ("simplenet", {"name": "tbn"}),
        ("cnv", {"name": "dorefa", "bits": (2, 2)}),
        ("lenet5", {"name": "twn"}),
        ("dscnn", {}),
    ],
)
def test_the_integer_model_gives_torchs_answers(network, method):
    result = quick(network, method=method | {"width": 0.25})
    assert result.agreement >= 0.995 and result.plain_layers == ()
    first, *_, before_last, last = result.model.layers
    assert first.gather.weights.encoding == signed(8) and result.model.input.levels is None
    if method:
        assert isinstance(before_last.affine, Affine) and isinstance(last.gather, Conv)


def test_ones_own_network_is_rounded_and_its_state_dict_still_fits_a_new_one(tmp_path):
    torch.manual_seed(0)
    network, x = own(), torch.tensor(X[400:])
    result = quick(network, output=tmp_path)
    scores = network(x)
    assert (golden.Engine(result.model)(x).argmax(1) == scores.argmax(1).numpy()).mean() >= 0.998
    assert torch.equal(load_network(tmp_path, own())(x), scores)
    own().load_state_dict(network.state_dict())
    assert quick(network).agreement >= 0.998
    assert quick(own(), recipe={"round_real": False}).agreement < 0.99


def test_pixels_stay_exact():
    model = quick("mlp", "digits", epochs=1).model
    pixels = np.arange(256, dtype="u1").reshape(4, 8, 8)
    np.testing.assert_array_equal(golden.Engine(model).quantize(pixels).ravel(), range(256))


def test_a_faint_channel_is_not_rounded_away():
    y = np.arange(400) % 2
    x = np.random.default_rng(0).normal(size=(400, 2)) * (1000, 1) + y[:, None] * (0, 6)
    middle = bitmill.nn.QuantLinear(8, 8, **Method.of("lsq").quantizers())
    network = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), middle, nn.Linear(8, 2))
    network[0].weight.data[:, 0] = 0
    network[0].weight.requires_grad_(False)
    assert quick(network, (x, y), epochs=5).accuracy > 0.95


def test_a_loss_counts_from_two_standard_errors():
    theirs = np.arange(1000) < 500
    assert shortfall.is_serious(np.arange(1000) < 490, theirs)
    assert not shortfall.is_serious(np.arange(1000) < 498, theirs)
    assert not shortfall.is_serious(np.roll(np.arange(1000) < 490, 100), theirs)


@pytest.mark.parametrize("regression", [False, True])
def test_a_model_that_falls_short_names_the_layer(regression):
    """Its second layer reads a small difference of large values, which 8 bits cannot hold."""
    y = np.arange(600) % 2
    x = np.stack([np.random.default_rng(0).normal(size=600), y - 0.5], 1)
    last = nn.Linear(2, 1 if regression else 2)
    network = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False), last)
    network[0].weight.data = torch.tensor([[1000.0, 1], [1000, -1]])
    network[1].weight.data = torch.tensor([[1.0, -1], [-1, 1]])
    network[:2].requires_grad_(False)
    recipe = {"precision": "float32"} | ({"learning_rate": 0.05} if regression else {})
    result = quick(network, (x, y / 2 if regression else y), epochs=10, recipe=recipe)
    if regression:
        assert result.torch_rmse < 0.05 < result.rmse
    else:
        assert result.torch_accuracy > 0.95 > result.accuracy
    assert "Layer '1' was trained in float" in str(result)
