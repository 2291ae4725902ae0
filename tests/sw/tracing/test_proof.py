"""`convert` gives a model of the network's own function, or refuses."""

import numpy as np
import pytest
import torch
from torch import nn

import bitmill
from bitmill import BitmillError, Preprocessing, golden
from bitmill import nn as bnn
from bitmill.errors import MismatchError
from bitmill.fold import plain, rounding, staircase
from bitmill.fold.line import Line
from bitmill.tracing import check, convert_with_report
from support.conversions import Net, binary, difference, pixels, settle


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(),
        nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2),
        binary(bnn.QuantConv2d, 8, 6, 1), nn.Flatten(), nn.Linear(54, 4),
    )  # fmt: skip


def error_on(model, net, x):
    wanted = net.eval()(x).detach().double().numpy()
    return np.linalg.norm(golden.Engine(model)(x.numpy()) - wanted) / np.linalg.norm(wanted)


def swap_two_filters(monkeypatch):
    real = plain.round_weights

    def faulty(op, examples):
        integers, unit = real(op, examples)
        return (integers[[1, 0, *range(2, 8)]] if op.weights.shape[1] == 8 else integers), unit

    monkeypatch.setattr(plain, "round_weights", faulty)


def weaken_one_slope(monkeypatch):
    real = Line._fixed_point

    def faulty(*arguments):
        op = real(*arguments)
        factors = np.where(np.arange(len(op.bias)) == 2, 0.8, 1)
        slopes = {name: np.int16(getattr(op, name) * factors) for name in ("positive", "negative")}
        return op.model_copy(update=slopes)

    monkeypatch.setattr(Line, "_fixed_point", faulty)


def shift_thresholds(monkeypatch):
    real = staircase.thresholds
    monkeypatch.setattr(
        staircase,
        "thresholds",
        lambda *given: (op := real(*given)).model_copy(update={"levels": op.levels + 10000}),
    )


def round_coarsely(monkeypatch):
    real = rounding.eight_bit_scale
    monkeypatch.setattr(rounding, "eight_bit_scale", lambda *given: 100 * real(*given))


@pytest.mark.parametrize("count", [1, 48])
@pytest.mark.parametrize(
    ("fault", "layer"),
    [(swap_two_filters, 3), (weaken_one_slope, 0), (shift_thresholds, 3), (round_coarsely, 0)],
)
def test_a_layer_that_is_off_is_named(monkeypatch, fault, layer, count):
    net, x = small_network(), pixels(3, 8, 8)
    torch.optim.swa_utils.update_bn([x], net)
    bitmill.convert(net, x[:count])
    fault(monkeypatch)
    with pytest.raises(MismatchError, match=f"layer '{layer}' does not match"):
        bitmill.convert(net, x[:count])


@pytest.mark.parametrize("size", [0, 1e-42, 1e-12, 1e3])
def test_one_odd_filter_leaves_the_others_precise(size):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))
    x = pixels(3, 8, 8)
    net[0].weight.data[3] *= size
    torch.optim.swa_utils.update_bn([x], net)
    assert difference(net, x)[1] < 0.02


def test_a_filter_of_dead_inputs_leaves_the_others_precise():
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    x = torch.randn(64, 6) * torch.tensor([0, 1, 1, 1, 1, 1])
    net[0].weight.data[3, 1:] = 0
    torch.optim.swa_utils.update_bn([x], net)
    assert difference(net, x)[1] < 0.02


@pytest.mark.parametrize("size", [1e-15, 9e-4, 1e4, 1e15])
def test_inputs_of_any_size(size):
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    net[0].weight.data /= size
    assert difference(net, torch.rand(64, 8) * size)[1] < 0.01


def test_features_and_channels_of_very_different_sizes():
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    features, hidden = torch.logspace(-4, 4, 8), torch.logspace(-3, 3, 16)
    net[0].weight.data *= hidden[:, None] / features
    net[0].bias.data *= hidden
    net[2].weight.data /= hidden
    assert difference(net, torch.randn(128, 8) * features)[1] < 0.025


@pytest.mark.parametrize("count", [1, 2, 4])
def test_few_samples_leave_room_in_channels_that_they_hardly_excite(count):
    net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    net[0].bias.data -= 0.5
    x = torch.randn(200, 64)
    assert error_on(bitmill.convert(net, x[:count]), net, x) < 0.04


def test_the_report_is_of_samples_that_did_not_set_the_ranges():
    net, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(4, 8)
    x[2] *= 10
    model, report = convert_with_report(net, x)
    assert report.samples == 1 and report.error > 0.3
    assert error_on(model, net, x) < 0.03


@pytest.mark.parametrize(
    "forward",
    [
        lambda n, x: n.dense(x) / x.size(0),
        lambda n, x: n.dense(x) if len(x) == 2 else n.dense(x).relu(),
        lambda n, x: n.dense(x) + torch.rand(3),
        lambda n, x: n.dense(x) * n.calls.add_(1),
    ],
)
def test_a_forward_that_is_not_one_function_is_refused(forward):
    net = Net(forward, dense=nn.Linear(4, 3))
    net.register_buffer("calls", torch.zeros(()))
    with pytest.raises(BitmillError, match="changes with the batch's size"):
        check(net, (4,))


@pytest.mark.parametrize(
    "before",
    [
        [nn.ReLU()],
        [nn.ReLU6(), nn.MaxPool2d(2), nn.Dropout()],
        [nn.Sigmoid(), nn.AvgPool2d(2)],
        [Net(lambda n, x: 2 * x.relu() + n.conv(x).relu(), conv=nn.Conv2d(4, 4, 1))],
    ],
)
@pytest.mark.parametrize("sign", [bnn.SignInput(), Net(lambda n, x: torch.where(x >= 0, 1.0, -1))])
def test_a_sign_that_cannot_be_negative_is_refused(before, sign):
    with pytest.raises(BitmillError, match="never changes"):
        check(nn.Sequential(nn.Conv2d(3, 4, 3), *before, sign), (3, 8, 8))
    # An untrained batch norm leaves it constant too, but training will not.
    check(nn.Sequential(nn.Conv2d(3, 4, 3), *before, nn.BatchNorm2d(4), sign), (3, 8, 8))


def test_a_network_that_is_constant_on_its_data_is_reported(caplog):
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.BatchNorm1d(8), bnn.SignInput())
    bitmill.convert(net, torch.randn(32, 4))
    assert "the same output" in caplog.text


IMAGENET = Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def normalized(x):
    return (x - torch.tensor(IMAGENET.mean)[:, None, None]) / torch.tensor(IMAGENET.std)[
        :, None, None
    ]


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda x: x * 255, Preprocessing()),
        (lambda x: x / 255, Preprocessing()),
        (normalized, Preprocessing()),
        (lambda x: x, Preprocessing(pixel_scale=1)),
        (torch.rand_like, IMAGENET),
        (lambda x: x, Preprocessing(mean=0.5, std=0.5)),
        (lambda x: 2 * x - 1, IMAGENET),
    ],
)
def test_calibration_that_contradicts_the_preprocessing_is_refused(change, rule):
    with pytest.raises(BitmillError, match="but the preprocessing turns pixels into"):
        bitmill.convert(nn.Conv2d(3, 4, 3), change(pixels(3, 8, 8)), preprocessing=rule)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x * torch.rand(48, 1, 1, 1) / 3,
        lambda x: x + torch.randn_like(x) / 10,
        nn.Upsample(11, mode="bicubic"),
    ],
)
def test_dark_noisy_or_resized_calibration_is_taken(change):
    x = normalized(change(pixels(3, 8, 8)))
    assert difference(settle(nn.Conv2d(3, 4, 3), x), x, preprocessing=IMAGENET)[1] < 0.02


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_calibration_of_one_value_is_refused(value):
    with pytest.raises(BitmillError, match=f"every value of the calibration is {value:g}"):
        bitmill.convert(nn.Linear(4, 3), torch.full((8, 4), value))


def test_a_stored_constant_channel_leaves_the_others_precise():
    net = Net(
        lambda n, x: n.last(n.norm(torch.cat([y := n.first(x), z := n.second(y)], 1)).relu()) + z,
        first=nn.Conv2d(3, 8, 3),
        second=nn.Conv2d(8, 4, 1),
        norm=nn.BatchNorm2d(12, eps=1e-8),
        last=nn.Conv2d(12, 4, 1),
    )
    x = pixels(3, 8, 8)
    net.first.weight.data[3] = net.first.bias.data[3] = 0
    torch.optim.swa_utils.update_bn([x], net)
    assert difference(net, x)[1] < 0.02
