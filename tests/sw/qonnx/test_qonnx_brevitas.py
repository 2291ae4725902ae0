"""Seeded Brevitas networks, exported by Brevitas, on golden against qonnx's executor."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from bitmill import golden, qonnx
from bitmill.model import BIPOLAR, TERNARY
from support.onnx_graphs import execute

qnn = pytest.importorskip("brevitas.nn")
quant = pytest.importorskip("brevitas.quant")
export_qonnx = pytest.importorskip("brevitas.export").export_qonnx

pytestmark = pytest.mark.filterwarnings("ignore")


class Parts:
    """Makes layers whose scales are all powers of two, or are whatever Brevitas finds."""

    def __init__(self, seed, powers_of_two):
        torch.manual_seed(seed)
        self.random, self.powers_of_two = np.random.default_rng(seed), powers_of_two

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def named(self, name):
        return getattr(quant, name + ("FixedPoint" if self.powers_of_two else "Float"))

    def activation(self, kind, **options):
        if kind == "bipolar":
            return qnn.QuantIdentity(quant.SignedBinaryActPerTensorConst)
        if kind == "ternary":
            return qnn.QuantIdentity(self.named("Int8ActPerTensor"), bit_width=2, narrow_range=True)
        if kind == "shifted" and not self.powers_of_two:
            return qnn.QuantIdentity(quant.ShiftedUint8ActPerTensorFloat, bit_width=self.pick(3, 8))
        if kind == "relu":
            bits = self.pick(2, 4, 8)
            return qnn.QuantReLU(self.named("Uint8ActPerTensor"), bit_width=bits, **options)
        return qnn.QuantIdentity(self.named("Int8ActPerTensor"), bit_width=self.pick(3, 4, 8))

    def any_activation(self):
        return self.activation(self.pick("bipolar", "ternary", "relu", "signed", "shifted"))

    def product(self, kind, *arguments, bits=None, bias=False, **options):
        bits = bits or self.pick(1, 2, 4, 8)
        if bits == 1:
            options["weight_quant"] = quant.SignedBinaryWeightPerTensorConst
            options["weight_scaling_const"] = 1.0 if self.powers_of_two else 0.1
        else:
            options["weight_quant"] = self.named("Int8WeightPerTensor")
            options["weight_scaling_per_output_channel"] = self.pick(True, False)
            options["weight_bit_width"] = bits
        return kind(*arguments, bias=bias, **options)

    def conv(self, *arguments, **options):
        return self.product(qnn.QuantConv2d, *arguments, **options)

    def norm(self, channels, kind=nn.BatchNorm2d):
        """A batch norm whose scales are zero, negative and positive."""
        norm = kind(channels, momentum=None)
        with torch.no_grad():
            norm.weight.uniform_(0.5, 1.5)[::2] *= -1
            norm.weight[-1] = 0
            norm.bias.normal_(0, 0.3)
        return norm

    def finish(self, layers, x):
        """The layers, and a dense layer that reads all that they give."""
        features = nn.Sequential(*layers)(x)[0].numel()
        dense = self.product(qnn.QuantLinear, features, 7, bias=self.pick(True, False))
        return nn.Sequential(*layers, nn.Flatten(), dense)


class Residual(nn.Module):
    def __init__(self, parts, channels):
        super().__init__()
        self.branch = nn.Sequential(
            parts.conv(channels, channels, 3, padding=1), parts.norm(channels)
        )
        shared = parts.named("Int8ActPerTensor")
        self.add = qnn.QuantEltwiseAdd(input_quant=shared, output_quant=None)
        self.activation = parts.activation("relu")

    def forward(self, x):
        return self.activation(self.add(x, self.branch(x)))


@pytest.fixture
def compare(tmp_path):
    """Export a network and import it. Returns the model once it has matched the executor."""

    def run(parts, net, x, dynamo=False):
        path = tmp_path / "net.onnx"
        with torch.no_grad():
            net.train()(x)
        export_qonnx(net.eval(), x[:1], str(path), dynamo=dynamo)
        x = x[:4].numpy()
        # This raises unless each code that differs is one off, and within rounding of a threshold.
        model, report = qonnx.load_with_report(path, samples=x)
        ours, (theirs,) = golden.Engine(model)(x), execute(path, x)
        assert len(np.unique(theirs)) > 1 and report.differing_share < 0.01
        assert report.exact or not parts.powers_of_two
        if parts.powers_of_two:
            assert np.array_equal(ours, theirs)
        elif report.exact:
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())
        return model

    return run


@pytest.fixture(params=[True, False], ids=["powers of two", "any scales"])
def parts(request):
    return Parts(0, request.param)


def random_network(parts):
    pick = parts.pick
    x = torch.randn(16, pick(1, 3, 5), pick(11, 14), pick(9, 13))
    layers, channels = [parts.any_activation()], x.shape[1]
    for _ in range(2):
        groups = pick(1, 1, channels)
        filters = pick(3, 7, 13) if groups == 1 else 2 * groups
        geometry = {"padding": pick(1, (2, 1)), "stride": pick(1, 1, (2, 1)), "groups": groups}
        layers.append(
            parts.conv(channels, filters, pick(1, 3, (2, 3)), bias=pick(0, 1), **geometry)
        )
        channels = filters
        after = [parts.norm(channels), parts.any_activation()]
        after.insert(pick(0, 1, 2), pick(nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.Identity()))
        layers += [*after, *[Residual(parts, channels)] * pick(0, 0, 1)]
    return parts.finish(layers, x), x


@pytest.mark.parametrize("seed", range(16))
def test_random_networks(compare, seed):
    parts = Parts(seed, powers_of_two=seed % 2)
    compare(parts, *random_network(parts))


def test_the_dynamo_exporter(compare):
    parts = Parts(3, powers_of_two=True)
    compare(parts, *random_network(parts), dynamo=True)


def test_zero_padding_of_bipolar_data_with_prime_channels_and_an_oblong_input(compare, parts):
    x = torch.randn(16, 5, 7, 11)
    layers = [parts.activation("bipolar"), parts.conv(5, 13, 3, padding=2, bits=1)]
    layers += [parts.norm(13), parts.activation("bipolar")]
    model = compare(parts, parts.finish(layers, x), x)
    assert model.input.encoding == BIPOLAR and model.layers[0].gather.padding == (2, 2, 2, 2)


@pytest.mark.parametrize("pool_first", [True, False])
def test_a_negative_batch_norm_scale_next_to_a_max_pool(compare, parts, pool_first):
    x = torch.randn(16, 3, 10, 8)
    middle = [nn.MaxPool2d(2), parts.norm(6)][:: 1 if pool_first else -1]
    layers = [parts.activation("signed"), parts.conv(3, 6, 3), *middle, parts.activation("bipolar")]
    minimum = compare(parts, parts.finish(layers, x), x).layers[0].pool.minimum
    assert minimum.tolist() == [True, False] * 3 if pool_first else minimum is None


def test_a_bias_and_ternary_data(compare, parts):
    x = torch.randn(16, 3, 6, 6)
    conv = parts.conv(3, 5, 3, bits=2, bias=True)
    nn.init.normal_(conv.bias)
    layers = [parts.activation("ternary"), conv, parts.activation("ternary")]
    threshold = compare(parts, parts.finish(layers, x), x).layers[0].quantize
    assert threshold.encoding == TERNARY and threshold.levels.shape == (5, 2)


def test_thresholds_outside_the_accumulators_range(compare, parts):
    x, norm = torch.randn(16, 3, 6, 6), parts.norm(5)
    norm.bias.data[:2] = torch.tensor([1e6, -1e6])
    layers = [parts.activation("bipolar"), parts.conv(3, 5, 3, bits=1), norm]
    model = compare(parts, parts.finish([*layers, parts.activation("bipolar")], x), x)
    threshold = model.layers[0].quantize
    assert threshold.base[:2].tolist() == [1, 0] and not threshold.steps[:2].any()


def test_an_accumulator_that_reaches_a_power_of_two(compare):
    parts = Parts(0, powers_of_two=True)
    dense, norm = parts.product(qnn.QuantLinear, 64, 3, bits=1), nn.BatchNorm1d(3, momentum=0)
    norm.running_mean[:] = torch.tensor([63.5, -63.5, 0])
    x = torch.stack([dense.weight[0], -dense.weight[1], *torch.randn(6, 64)]).detach()
    net = nn.Sequential(parts.activation("bipolar"), dense, norm, parts.activation("bipolar"))
    codes = golden.Engine(compare(parts, net, x))(x.numpy())
    assert codes[:, 0].tolist() == [1] + [-1] * 7 and codes[:, 1].tolist() == [1, -1] + [1] * 6


def test_a_pool_whose_stride_exceeds_its_size(compare, parts):
    x = torch.randn(16, 2, 13, 11)
    layers = [parts.activation("signed"), parts.conv(2, 5, 3), parts.activation("relu")]
    model = compare(parts, parts.finish([*layers, nn.MaxPool2d(2, 3)], x), x)
    assert model.types[model.layers[0].name].shape == (5, 4, 3)


def test_truncating_average_pools(compare, parts):
    x = torch.randn(16, 2, 10, 10)
    layers = [parts.activation("signed"), parts.conv(2, 5, 3)]
    layers += [
        parts.activation("relu", return_quant_tensor=True),
        qnn.TruncAvgPool2d(2, bit_width=4),
    ]
    layers += [qnn.TruncAdaptiveAvgPool2d(2, bit_width=4, return_quant_tensor=False)]
    compare(parts, parts.finish(layers, x), x)


def test_one_dimensional_convolutions(compare, parts):
    x = torch.randn(16, 2, 31)
    layers = [parts.activation("signed"), parts.product(qnn.QuantConv1d, 2, 6, 5, padding="same")]
    layers += [parts.norm(6, nn.BatchNorm1d), parts.activation("relu"), nn.MaxPool1d(3)]
    layers += [parts.product(qnn.QuantConv1d, 6, 9, 2, groups=3), parts.activation("ternary")]
    compare(parts, parts.finish(layers, x), x)


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["from_brevitas.py", str(tmp_path)])
    found = runpy.run_path(Path(__file__).parents[3] / "examples/from_brevitas.py")
    assert (found["ours"] == found["theirs"]).mean() > 0.99
    assert (found["ours"] == found["digits"].test.labels).mean() > 0.95
