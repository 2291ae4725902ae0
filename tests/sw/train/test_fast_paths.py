"""The kernels against the layers that they stand in for, which are run in float32."""

import copy

import pytest
import torch
from torch import nn

from bitmill.nn import BiRealInput, DoReFaInput, LsqInput, SignInput
from bitmill.train import kernels
from bitmill.train.fast import fast_paths

LAYERS = {
    "norm": nn.BatchNorm2d,
    "prelu": nn.PReLU,
    "one slope": lambda channels: nn.PReLU(),
    "sign": lambda channels: SignInput(),
    "bireal": lambda channels: BiRealInput(),
    "1 bit": lambda channels: DoReFaInput(1),
    "2 bits": lambda channels: DoReFaInput(2),
    "8 bits": lambda channels: DoReFaInput(8),
    "relu": lambda channels: nn.ReLU(),
    "learned step": lambda channels: LsqInput(2),
    "unsigned learned step": lambda channels: LsqInput(4, signed=False),
}


@pytest.fixture
def launches(monkeypatch):
    """The formulas that have been run."""
    torch.manual_seed(0)
    run, seen = kernels.run, []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(kernels, "run", lambda *given: seen.append(given[0]) or run(*given))
    return seen


def results(layer, x, incoming):
    x = x.detach().requires_grad_()
    y = layer(x)
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], incoming)
    return [tensor.float() for tensor in (y, *gradients, *layer.buffers())]


def compare(layer, x, tolerance=2**-8):
    x = x.bfloat16().contiguous(memory_format=torch.channels_last)
    incoming = torch.randn(x.shape).bfloat16()
    expected = results(copy.deepcopy(layer), x.float().contiguous(), incoming.float())
    with fast_paths(layer):
        found = results(layer, x, incoming)
    assert "forward" not in vars(layer)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance / 8)


@pytest.mark.parametrize("shape", [(4, 16, 6, 6), (16, 3, 5, 7), (3, 48, 1, 1), (2, 8, 3, 1)])
@pytest.mark.parametrize("name", LAYERS)
def test_values_gradients_and_statistics_match(launches, name, shape):
    layer = LAYERS[name](shape[1])
    for parameter in layer.parameters():
        parameter.data.normal_()
    compare(layer, torch.randn(shape).round(decimals=1))
    assert launches


def test_a_large_mean_does_not_swamp_the_variance(launches):
    compare(nn.BatchNorm2d(16), torch.randn(8, 16, 32, 32) + 200, tolerance=2**-6)
    assert launches


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm2d(3), (3, 3, 5, 7)),
        (nn.BatchNorm2d(16).eval(), (4, 16, 2, 2)),
        (nn.BatchNorm2d(16, affine=False), (4, 16, 2, 2)),
        (nn.BatchNorm2d(16, momentum=None), (4, 16, 2, 2)),
    ],
)
def test_other_cases_are_left_to_torch(launches, layer, shape):
    compare(layer, torch.randn(shape), tolerance=0.05)
    assert not launches
