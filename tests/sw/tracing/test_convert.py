import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bitmill
from bitmill import BitmillError, Preprocessing, golden, zoo
from bitmill import nn as bnn
from bitmill.model import ACCUMULATOR, WIDE, Conv, unsigned
from bitmill.tracing import check, convert_with_report
from support.conversions import Net, binary, difference, pixels, settle, stages


def random_chain(random, quantized):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    positive = nn.ReLU | nn.Sigmoid

    def quantizers():
        if not quantized:
            return {}
        inputs = pick(bnn.SignInput(), bnn.TernaryInput(), bnn.DoReFaInput(pick(1, 2, 4)))
        if isinstance(inputs, bnn.SignInput) and any(isinstance(m, positive) for m in layers[-5:]):
            inputs = bnn.TernaryInput()  # Every sign could be +1, which is refused.
        weights = pick(bnn.BinaryWeights(), bnn.TernaryWeights(), bnn.DoReFaWeights(3))
        return {"input_quantizer": inputs, "weight_quantizer": weights}

    x = torch.randn(32, pick(2, 3), pick(13, 16), pick(14, 17))
    layers, channels = [nn.BatchNorm2d(x.shape[1])] * pick(0, 1), x.shape[1]
    for _ in range(2):
        groups = pick(1, 1, channels)
        filters = groups * pick(2, 3) if groups > 1 else pick(5, 7)
        layers.append(
            bnn.QuantConv2d(
                channels, filters, pick(1, 3, (2, 3)), padding=pick(1, (2, 1)),
                dilation=pick(1, 1, 2), groups=groups, bias=pick(True, False), **quantizers(),
            )
        )  # fmt: skip
        channels = filters
        pools = [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, 3, ceil_mode=True)]
        activations = [nn.ReLU(), nn.PReLU(channels), nn.Hardtanh(), nn.Sigmoid()]
        if not quantized:
            pools += [nn.AvgPool2d(2), nn.AvgPool2d(3, 2, 1)]
            activations += [nn.SiLU(), nn.ReLU6(), nn.LeakyReLU(0.1)]
        after = [nn.BatchNorm2d(channels), pick(*pools), pick(*activations)]
        after += [pick(nn.BatchNorm2d(channels), nn.Identity())]
        after += [] if quantized else [pick(nn.PReLU(channels), nn.Identity(), nn.MaxPool2d(2, 1))]
        layers += [after[i] for i in random.permutation(len(after))]
    features = nn.Sequential(*layers)(x)[0].numel()
    last = bnn.QuantLinear(features, 6, **quantizers())
    # A PReLU that turns, then a pool, then a step for each feature: only 16 bits can store that.
    rounds = quantized and any(isinstance(module, nn.PReLU) for module in after)
    head = [
        nn.Flatten(),
        pick(nn.Dropout(), nn.Identity() if rounds else nn.BatchNorm1d(features)),
        last,
    ]
    return settle(nn.Sequential(*layers, *head), x), x


@pytest.mark.parametrize("seed", range(40))
def test_quantized_networks_fold_exactly(seed):
    net, x = random_chain(np.random.default_rng(seed), quantized=True)
    assert difference(net, x)[1] < 1e-6


@pytest.mark.parametrize("seed", range(40))
def test_float_networks_fold_to_eight_bits(seed):
    net, x = random_chain(np.random.default_rng(seed), quantized=False)
    assert difference(net, x)[1] < 0.06


def test_a_plain_network_fuses_into_one_layer_a_convolution():
    net = Net(
        lambda n, x: n.scores(n.dense(n.norm(F.max_pool2d(n.conv(x).relu(), 2)).flatten(1))),
        conv=nn.Conv2d(1, 4, 3, padding=1),
        norm=nn.BatchNorm2d(4),
        dense=binary(bnn.QuantLinear, 64, 9, quantizer=bnn.TernaryInput),
        scores=nn.Linear(9, 3),
    )
    x = pixels(1, 8, 8)
    model = bitmill.convert(settle(net, x), x, classes=["a", "b", "c"])
    assert stages(model) == {
        "conv": ["Conv", "Threshold", "MaxPool"],
        "dense": ["Conv", "Affine"],
        "scores": ["Conv"],
    }
    assert model.layer("conv").quantize.levels.shape == (4, 2)
    assert model.layer("dense").gather.kernel == (4, 4)
    assert model.types["scores"].encoding == ACCUMULATOR
    assert model.classes == ("a", "b", "c")


@pytest.mark.parametrize("padding", [0, 1])
def test_pixels_are_kept_as_they_are(padding):
    x = pixels(3, 6, 6)
    model = bitmill.convert(nn.Conv2d(3, 4, 3, padding=padding), x)
    assert model.input.encoding == unsigned(8) and model.input.multiplier is not None
    assert np.array_equal(model.input.quantize(x.numpy()), (x * 255).round())


@pytest.mark.parametrize("padding", [0, 1])
def test_normalized_pixels(padding):
    rule = Preprocessing(mean=(0.49, 0.2, 0.5), std=(0.25, 0.3, 0.5))
    images = np.random.default_rng(0).integers(256, size=(16, 6, 6, 3), dtype=np.uint8)
    x = torch.from_numpy(rule(images)).permute(0, 3, 1, 2)
    model, error = difference(nn.Conv2d(3, 4, 3, padding=padding), x, preprocessing=rule)
    assert error < 0.012 and len(model.layers) == 1
    if not padding:
        assert np.array_equal(model.input.quantize(x.numpy()), images.transpose(0, 3, 1, 2))


def test_pixels_centred_on_128_are_signed_and_can_be_padded():
    rule, x = Preprocessing(pixel_scale=1 / 64, mean=(2,)), (pixels(3, 6, 6) * 255).round() - 128
    model = bitmill.convert(nn.Conv2d(3, 4, 3, padding=1), x / 64, preprocessing=rule)
    assert model.input.multiplier is not None and len(model.layers) == 1
    assert np.array_equal(model.input.quantize(x.numpy() / 64), x)


def test_rounding_errors_of_weights_cancel_on_smooth_images():
    smooth = F.interpolate(torch.rand(48, 3, 4, 4), size=24, mode="bilinear")
    x, conv = (smooth * 255).round() / 255, nn.Conv2d(3, 8, 5, bias=False)
    with torch.no_grad():
        unit = conv.weight.abs().amax((1, 2, 3), keepdim=True) / 127
        nearest = F.conv2d(x, (conv.weight / unit).round() * unit) - conv(x)
        nearest_error = (nearest - nearest.mean((0, 2, 3), keepdim=True)).norm() / conv(x).norm()
    assert difference(conv, x)[1] < nearest_error / 3


def test_a_flatten_on_the_input_is_a_reshape():
    net = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(48), binary(bnn.QuantLinear, 48, 5))
    x = pixels(3, 4, 4)
    model, error = difference(settle(net, x), x)
    assert model.input.shape == (48, 1, 1) and stages(model) == {"2": ["Conv"]} and error < 1e-6


def test_channels_last_input_with_normalization_inside():
    def forward(n, x):
        return n.conv(((x - torch.tensor([0.4, 0.5, 0.6])) / 0.25).permute(0, 3, 1, 2))

    model, error = difference(Net(forward, conv=nn.Conv2d(3, 4, 3)), pixels(7, 5, 3))
    assert model.input.channels_last and model.input.shape == (3, 7, 5) and error < 0.01


def test_one_dimensional_convolutions():
    net = nn.Sequential(
        nn.Conv1d(2, 6, 4, padding="same"), nn.BatchNorm1d(6), nn.ReLU(), nn.MaxPool1d(2),
        nn.ConstantPad1d((2, 0), 0), nn.Conv1d(6, 4, 3, stride=2), nn.AdaptiveAvgPool1d(2),
    )  # fmt: skip
    x = torch.randn(32, 2, 23)
    model, error = difference(settle(net, x), x)
    assert error < 0.02 and model.layer("5").gather.padding == (0, 2, 0, 0)


def test_shortcuts_share_one_scale_and_need_no_layer_of_their_own():
    x = pixels(3, 16, 16)
    net = settle(zoo.build("resnet20", "bireal", shape=(3, 16, 16)), x)
    model = bitmill.convert(net, x)
    adds = [layer for layer in model.layers if layer.add]
    assert len(adds) == 18 and all(isinstance(layer.gather, Conv) for layer in adds)
    assert not [name for name, ops in stages(model).items() if ops == ["Affine"]][:-1]


def test_a_shortcut_is_close_to_torch():
    net = Net(
        lambda n, x: (y := n.stem(x)) + n.norm(n.conv(y)),
        stem=binary(bnn.QuantConv2d, 3, 8, 3),
        conv=binary(bnn.QuantConv2d, 8, 8, 3, padding=1),
        norm=nn.BatchNorm2d(8),
    )
    x = torch.randn(32, 3, 8, 8)
    model, error = difference(settle(net, x), x)
    assert model.types["conv"].encoding == WIDE and error < 3e-4


def test_an_add_on_a_common_scale_is_exact():
    net = Net(
        lambda n, x: n.last((y := n.first(x)) - 2 * n.second(n.conv(y))),
        first=bnn.DoReFaInput(2),
        conv=nn.Sequential(
            nn.BatchNorm2d(3), binary(bnn.QuantConv2d, 3, 3, 3, padding=1), nn.BatchNorm2d(3)
        ),
        second=bnn.DoReFaInput(2),
        last=bnn.QuantConv2d(3, 4, 3, padding=1, weight_quantizer=bnn.BinaryWeights()),
    )
    x = torch.randn(32, 3, 8, 8)
    assert difference(settle(net, x), x)[1] < 1e-6


def test_a_knee_between_two_small_sums_is_not_rounded():
    net = nn.Sequential(binary(bnn.QuantConv2d, 3, 8, 1), nn.PReLU(8), nn.BatchNorm2d(8))
    x = torch.randn(32, 3, 4, 4)
    assert difference(settle(net, x), x)[1] < 2e-3


def test_a_relu_a_norm_and_a_rounding_to_eight_bits_are_one_affine():
    torch.manual_seed(0)
    x = torch.rand(32, 1, 28, 28)
    model, error = difference(settle(zoo.build("lenet5", "tbn"), x), x)
    assert [layer.name for layer in model.layers[-2:]] == ["dense1.layer", "scores"]
    assert error < 0.02


def test_input_dependent_delta():
    def ternary():
        return bnn.TernaryInput(delta="sample")

    conv = binary(bnn.QuantConv2d, 5, 4, 1, quantizer=ternary)
    x = pixels(5, 8, 8) * torch.randint(2, (48, 1, 8, 1))
    net = settle(nn.Sequential(nn.BatchNorm2d(5), conv), x)
    model = bitmill.convert(net, x)
    assert stages(model) == {"1.input_quantizer": ["Affine", "Ternarize"], "1": ["Conv"]}
    got = golden.Engine(model).trace(x.numpy())["1.input_quantizer"]
    assert (got != conv.input_quantizer.integers(net[0](x).detach()).numpy()).mean() < 1e-3


def test_several_outputs_in_their_own_layouts():
    def forward(n, x):
        y = F.relu(n.body(x), inplace=True)
        boxes = n.boxes(y).permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4)
        return {"scores": F.log_softmax(n.scores(y.mean((2, 3))), dim=1), "rest": (boxes, y)}

    net = Net(forward, body=nn.Conv2d(3, 6, 3), boxes=nn.Conv2d(6, 8, 3), scores=nn.Linear(6, 3))
    x = pixels(3, 7, 9)
    wanted = net(x)
    got = golden.Engine(bitmill.convert(net, x))(x.numpy())
    for ours, theirs in zip(got, (wanted["scores"], *wanted["rest"]), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=0.02)


def test_an_in_place_op_changes_what_later_readers_see():
    def forward(n, x):
        y = n.a(x)
        return n.b(n.relu(y)) + y

    net = Net(forward, a=nn.Conv2d(2, 4, 1), b=nn.Conv2d(4, 4, 1), relu=nn.ReLU(inplace=True))
    assert difference(net, torch.randn(32, 2, 4, 4))[1] < 0.02


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_torchvision_networks(name):
    models = pytest.importorskip("torchvision.models")
    net, x = models.get_model(name, num_classes=7), pixels(3, 33, 33, count=8)
    model, error = difference(net, x)
    assert error < 0.05
    assert sum(isinstance(layer.gather, Conv) for layer in model.layers) == sum(
        isinstance(module, nn.Conv2d | nn.Linear) for module in net.modules()
    )


def test_the_report_sees_saturation_and_names_plain_layers(caplog):
    net = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))
    bright = pixels(16, count=200)
    _, good = convert_with_report(net, bright)
    assert good.plain_layers == ("0", "2") and good.samples == 25
    assert good.agreement > 0.9 and good.error < 0.01 and good.saturation["0"] < 0.005
    _, bad = convert_with_report(net, (bright * 25).round() / 255, held_out=bright)
    assert bad.saturation["0"] > 0.05 and bad.error > 0.05
    with caplog.at_level(logging.WARNING, "bitmill"):
        bitmill.convert(net, bright)
    assert "8 bits: 0, 2" in caplog.text


def test_the_network_and_the_random_state_are_left_alone():
    net = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4)).double()
    x = torch.randn(8, 4)
    given, state = x.clone(), torch.get_rng_state()
    with torch.inference_mode():
        bitmill.convert(net, x)
    check(net, (4,))
    assert net.training and net[1].weight.dtype == torch.float64 and not net[2].num_batches_tracked
    assert torch.equal(x, given) and torch.equal(torch.get_rng_state(), state)


def broken(module):
    module.weight.data.view(-1)[0] = torch.nan
    return module


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (nn.GroupNorm(2, 4), "'part' .* no integer form of GroupNorm"),
        (nn.Conv2d(5, 4, 1), "'part' .* torch cannot run it"),
        (broken(nn.Conv2d(4, 4, 1)), "'part' .* NaN"),
        (nn.BatchNorm2d(4, track_running_stats=False), "'part' .* track_running_stats=True"),
        (Net(lambda n, x: torch.cat([x, x])), "'part.cat' .* batch axis"),
        (Net(lambda n, x: x.mean(0)), "'part.mean' .* samples of a batch"),
        (nn.InstanceNorm2d(4), "'part' .* batch norm in its place"),
        (Net(lambda n, x: x / x.flip(1)), "'part.div' .* two tensors"),
        (Net(lambda n, x: x @ x), "'part.matmul' .* must be constants"),
        (Net(lambda n, x: x.sin()), "'part.sin' .* more than once"),
        (Net(lambda n, x: x.view(-1, 36)), "'part.view' .* batch axis"),
        (Net(lambda n, x: x.flip(0).flip(1).relu()), "'part.flip' .* batch axis"),
        (Net(lambda n, x: x + x[:1].expand_as(x)), "'part.slice' .* batch axis"),
        (Net(lambda n, x: F.dropout(x)), "'part.dropout' .* training=self.training"),
        (Net(lambda n, x: x.softmax(-1) + 1), "'part.add' .* last step"),
        (Net(lambda n, x: x if x.sum() > 0 else -x), "'part.is_nonzero' .* branches"),
    ],
)
def test_check_names_the_layer_and_the_way_out(part, message):
    net = Net(lambda n, x: n.part(n.conv(x)), conv=nn.Conv2d(3, 4, 3), part=part)
    with pytest.raises(BitmillError, match=message):
        check(net, (3, 8, 8))


@pytest.mark.parametrize(
    ("calibration", "options", "message"),
    [
        (torch.zeros(2, 4, dtype=torch.uint8), {}, "float tensor"),
        (torch.zeros(0, 4), {}, "N ≥ 1"),
        (torch.full((2, 4), torch.nan), {}, "NaN"),
        (torch.eye(4), {"classes": ["a"]}, "3 scores"),
        (torch.eye(4), {"preprocessing": Preprocessing(mean=(1, 2, 3))}, "3 mean"),
    ],
)
def test_bad_arguments(calibration, options, message):
    with pytest.raises(BitmillError, match=message):
        bitmill.convert(nn.Linear(4, 3), calibration, **options)
