"""Matrix products on bit planes, and DoReFa's training on top of them."""

import numpy as np
import pytest
import torch
from torch import nn

import bitmill
from bitmill import BitmillError, cpu
from bitmill.cpu import training
from bitmill.model import BIPOLAR, TERNARY, WIDE, odd
from bitmill.nn import Method, QuantConv2d, QuantLinear
from support.random_models import ENCODINGS


@pytest.mark.parametrize("seed", range(len(ENCODINGS)))
def test_matmul(seed):
    rng = np.random.default_rng(seed)
    encodings = ENCODINGS[seed], ENCODINGS[seed * 7 % len(ENCODINGS)]
    rows, depth, columns = rng.choice([1, 3, 33, 64, 150], 3)
    instruction_set = cpu.supported()[seed % len(cpu.supported())]
    for _ in range(2):
        a, b = (
            encoding.low + encoding.step * rng.integers(encoding.count, size=shape)
            for encoding, shape in zip(encodings, [(rows, depth), (depth, columns)], strict=True)
        )
        np.testing.assert_array_equal(cpu.matmul(a, b, *encodings, instruction_set), a @ b)


def test_a_sum_may_pass_32_bits():
    a, b = np.full((2, 40_000), -255.0), np.full((40_000, 3), 255)
    np.testing.assert_array_equal(cpu.matmul(a, b, odd(8), odd(8)), a @ b)


@pytest.mark.parametrize(
    "a, encoding, message",
    [
        ([[0, 1]], BIPOLAR, "not in the bipolar"),
        ([[0.5, 1]], TERNARY, "not in the ternary"),
        ([[65537, 1]], TERNARY, "not in the ternary"),
        ([[np.nan, 1]], TERNARY, "not in the ternary"),
        ([[1, 1, 1]], TERNARY, "cannot be multiplied"),
        ([1, 1], TERNARY, "matrix"),
        ([[1, 1]], WIDE, "8 bits"),
    ],
)
def test_mistakes_are_named(a, encoding, message):
    with pytest.raises(BitmillError, match=message):
        cpu.matmul(a, [[1], [1]], encoding, BIPOLAR)


def step(layer, x):
    """The output and every gradient, with the same noise each time."""
    torch.manual_seed(1)
    y = layer(x)
    incoming = torch.randn(y.shape) * torch.logspace(-2, 0, len(y)).view(-1, *[1] * (y.dim() - 1))
    incoming[1] = 0
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], incoming)


@pytest.mark.parametrize(
    "kind, arguments, keywords, shape, bits",
    [
        (QuantConv2d, (20, 33, 3), {"padding": 1}, (20, 7, 9), (1, 2, 6)),
        (QuantConv2d, (6, 8, (3, 2)), {"stride": 2, "dilation": (1, 2), "groups": 2},
         (6, 12, 13), (2, 3, 4)),
        (QuantConv2d, (5, 9, 3), {"padding": "same", "padding_mode": "reflect"},
         (5, 3, 3), (1, 1, 2)),
        (QuantLinear, (70, 12), {"bias": False}, (70,), (1, 2, 6)),
        (QuantLinear, (9, 5), {}, (4, 5, 9), (8, 8, 8)),
    ],
)  # fmt: skip
def test_gradients_equal_the_float_paths(kind, arguments, keywords, shape, bits, monkeypatch):
    torch.manual_seed(0)
    layer = kind(*arguments, **keywords, **Method.of("dorefa", bits=bits).quantizers())
    x = torch.randn(4, *shape, requires_grad=True)
    expected = step(layer, x)
    with training.bit_kernels(layer), monkeypatch.context() as patch:
        patch.setattr(kind, "multiply", None)
        found = step(layer, x)
    for own, reference in zip(found, expected, strict=True):
        assert reference.abs().max() > 0
        torch.testing.assert_close(own, reference, rtol=0, atol=1e-5 * reference.abs().max().item())
    torch.testing.assert_close(step(layer, x), expected, rtol=0, atol=0)


def test_a_network_learns_on_bit_kernels():
    torch.manual_seed(0)
    network = bitmill.zoo.build("mlp", "dorefa", shape=(1, 4, 4), bits=(1, 2, 6))
    x, labels = torch.randn(32, 1, 4, 4), torch.randint(10, (32,))
    with training.bit_kernels(network) as names:
        trained = [p for name in names for p in network.get_submodule(name).parameters()]
        optimizer, losses = torch.optim.Adam(trained, 3e-3), []
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(network(x), labels))
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_a_network_with_real_gradients_is_refused():
    network = bitmill.zoo.build("mlp", "dorefa", bits=(1, 2))
    with pytest.raises(BitmillError, match=r"bits=\(1, 2, 6\)"), training.bit_kernels(network):
        pass
