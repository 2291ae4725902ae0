"""Joining, slicing, shuffling, padding, scaling and multiplying tensors."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bitmill
from bitmill import nn as bnn
from bitmill.model import Lookup, Select
from support.conversions import Net, binary, difference, pixels, settle, stages

MOVES = {
    "concatenate": lambda x: torch.cat([x, -x, x.relu()], 1),
    "concatenate rows": lambda x: torch.cat([x, x.flip(2)], 2),
    "interleave": lambda x: torch.stack([x, 2 * x], 2).flatten(1, 2),
    "slice": lambda x: x[:, 1:6, 1:, ::2],
    "chunk": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1)[:, 2:],
    "index": lambda x: x[:, [2, 1, 0, 0]],
    "shuffle": lambda x: x.view(len(x), 2, 4, 6, 6).transpose(1, 2).reshape(x.shape),
    "shuffle through the batch axis": lambda x: torch.cat(
        list(x.reshape(-1, 2, 36).permute(1, 0, 2).reshape(2, len(x), 4, 6, 6)), 1
    ),
    "gather": lambda x: x.gather(1, torch.arange(8).flip(0)[:, None, None].expand_as(x)),
    "rotate": lambda x: x.rot90(1, (2, 3)),
    "channel shuffle": nn.ChannelShuffle(4),
    "transpose": lambda x: x.transpose(2, 3),
    "unflatten": lambda x: x.flatten(1).view(-1, 2, 12, 12),
    "pad channels": lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 3, 2)),
    "join zeros": lambda x: torch.cat([x, torch.zeros_like(x)], 1),
    "pad with ones": nn.ConstantPad2d((1, 2, 0, 1), 1.0),
    "pad and crop": lambda x: F.pad(x, (1, -1, 2, 0), value=-2),
    "pad for a pool": nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)),
    "pad with -inf": lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2),
    "reflect": nn.ReflectionPad2d(2),
    "wrap": nn.CircularPad2d(1),
    "nearest": nn.Upsample(scale_factor=2),
    "uneven nearest": nn.Upsample((7, 11), mode="nearest-exact"),
    "depth to space": nn.PixelShuffle(2),
    "space to depth": nn.PixelUnshuffle(3),
    "focus": lambda x: torch.cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1),
    "uneven max pool": nn.AdaptiveMaxPool2d((4, 5)),
    "dilated max pool": nn.MaxPool2d(2, 1, 1, dilation=2),
    "global max pool": lambda x: x.amax((2, 3), keepdim=True),
}
BLENDS = {
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "aligned corners": nn.UpsamplingBilinear2d((13, 9)),
    "bicubic": nn.Upsample(scale_factor=1.7, mode="bicubic"),
    "uneven average": nn.AdaptiveAvgPool2d((4, 7)),
    "uncounted padding": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "overhang": nn.AvgPool2d(4, 3, 1, ceil_mode=True),
    "excite": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "expanded gate": lambda x: F.hardsigmoid(x.mean((2, 3)))[..., None, None].expand_as(x) * x,
    "gate": lambda x: x[:, :4] * x[:, 4:].tanh(),
    "spatial gate": lambda x: x * x[:, :1].sigmoid(),
    "channel mean": lambda x: x.mean(1, keepdim=True),
    "channel max": lambda x: x.max(1, keepdim=True).values,
    "group sums": lambda x: x.unflatten(1, (4, 2)).sum(2),
    "maxout": lambda x: x.unflatten(1, (4, 2)).amax(2),
    "maximum": lambda x: torch.max(*x.chunk(2, 1)),
    "minimum with a mean": lambda x: x.minimum(x.mean((2, 3), keepdim=True)),
    "lerp": lambda x: x.lerp(x.flip(1), 0.3),
    "addcmul": lambda x: x.addcmul(x, x.flip(1).sigmoid(), value=2),
    "centre": lambda x: x - x.mean((1, 2, 3), keepdim=True),
    "add a mean": lambda x: x - x.mean((2, 3), keepdim=True),
    "swish of a slice": lambda x: (y := x[:, ::2]) * y.sigmoid(),
}


def around(function, conv, *after):
    """A convolution on each side of a function."""
    middle = Net(lambda n, x: function(x))
    channels = middle(torch.zeros(2, 8, 6, 6)).shape[1]
    first, last = conv(3, 8, 3), conv(channels, 4, 3, padding=1)
    return nn.Sequential(first, nn.BatchNorm2d(8), middle, *(f(channels) for f in after), last)


def binary_conv(*arguments, **keywords):
    return binary(bnn.QuantConv2d, *arguments, **keywords)


@pytest.mark.parametrize("after", [(), (nn.BatchNorm2d, nn.PReLU)], ids=["bare", "then steps"])
@pytest.mark.parametrize("name", MOVES | BLENDS)
def test_between_float_layers(name, after):
    x = torch.randn(15, 3, 8, 8)
    net = around((MOVES | BLENDS)[name], nn.Conv2d, *after)
    assert difference(settle(net, x), x)[1] < 0.035


@pytest.mark.parametrize("name", MOVES)
def test_moves_between_binary_layers_are_exact(name):
    x = torch.randn(15, 3, 8, 8)
    assert difference(settle(around(MOVES[name], binary_conv), x), x)[1] < 1e-6


@pytest.mark.parametrize("name", MOVES)
def test_moves_as_outputs(name):
    net = Net(lambda n, x: MOVES[name](n.conv(x)), conv=nn.Conv2d(3, 8, 3))
    assert difference(net, pixels(3, 8, 8, count=16))[1] < 0.01


@pytest.mark.parametrize("seed", range(16))
def test_transposed_convolutions(seed):
    random = np.random.default_rng(seed)
    kernel, stride, dilation = (tuple(random.integers(1, most, 2).tolist()) for most in (6, 4, 3))
    padding, extra = random.integers(kernel).tolist(), random.integers(stride).tolist()
    up = nn.ConvTranspose2d(
        4, 6, kernel, stride, padding, extra, seed % 2 + 1, seed % 3 > 0, dilation
    )
    up.weight.data.sign_()
    net = nn.Sequential(bnn.SignInput(), up, nn.BatchNorm2d(6), binary_conv(6, 3, 1))
    x = torch.randn(15, 4, 6, 7)
    assert difference(settle(net, x), x)[1] < 1e-6
    up.weight.data.normal_()
    assert difference(nn.Sequential(up, nn.ReLU(), nn.Conv2d(6, 3, 1)), x)[1] < 0.03


def test_a_steep_channel_that_turns_within_its_rounding_is_not_refused():
    torch.manual_seed(3)
    x = torch.randn(15, 3, 8, 8)
    net = around(BLENDS["add a mean"], nn.Conv2d, nn.BatchNorm2d, nn.PReLU)
    assert difference(settle(net, x), x)[1] < 0.035


def test_a_gated_linear_unit():
    assert difference(around(nn.GLU(1), nn.Conv2d).eval(), torch.randn(15, 3, 8, 8))[1] < 0.035


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_module():
    x = torch.randn(15, 3, 8, 8)
    net = settle(around(torch.relu, nn.Conv2d), x)
    assert difference(torch.jit.trace(net, x), x)[1] < 0.035


def test_one_dimensional_moves():
    net = nn.Sequential(
        nn.Conv1d(2, 4, 3, padding=1, padding_mode="replicate"), nn.ConvTranspose1d(4, 4, 4, 2, 1),
        nn.Upsample(scale_factor=2), nn.Upsample(25, mode="linear"), nn.AdaptiveAvgPool1d(7),
        Net(lambda n, x: n.dense(x).max(1).values, dense=nn.Linear(7, 5)),
    )  # fmt: skip
    assert difference(net, torch.randn(32, 2, 9))[1] < 0.03


def test_a_decoder_rounds_before_it_moves():
    def forward(n, x):
        skip = n.down(x).relu()
        deep = n.deep(F.max_pool2d(skip, 2)).relu()
        return n.last(torch.cat([skip, F.interpolate(deep, scale_factor=2)], 1))

    layers = {"down": (3, 8), "deep": (8, 8), "last": (16, 2)}
    net = Net(forward, **{name: nn.Conv2d(*size, 3, padding=1) for name, size in layers.items()})
    model, error = difference(net, pixels(3, 8, 8))
    moves = [layer for layer in model.layers if isinstance(layer.gather, Select)]
    assert error < 0.01 and moves and all(len(layer.ops) == 1 for layer in moves)
    assert all(model.types[layer.name].encoding.bits == 8 for layer in model.layers[:-1])


def test_padding_with_ones_costs_no_layer():
    net = nn.Sequential(
        binary_conv(3, 8, 3), nn.BatchNorm2d(8), nn.ConstantPad2d(1, 0.5), binary_conv(8, 4, 3)
    )
    x = torch.randn(16, 3, 8, 8)
    model, error = difference(settle(net, x), x)
    assert stages(model) == {"0": ["Conv", "Threshold"], "3": ["Conv"]} and error < 1e-6
    assert model.layer("3").gather.pad_value == 1


@pytest.mark.parametrize("curve", [nn.Hardswish(), nn.SiLU(), nn.Sigmoid(), nn.Tanh()])
def test_a_curve_is_one_table(curve):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), curve, nn.Conv2d(8, 4, 3, padding=1))
    x = pixels(3, 8, 8)
    torch.optim.swa_utils.update_bn([x], net)
    model, error = difference(net, x)
    assert len(model.layers) == 2 and isinstance(model.layers[0].quantize, Lookup) and error < 0.02


@pytest.mark.parametrize("ending", [nn.Sigmoid(), nn.Softmax(1), nn.LogSoftmax(2), nn.Softmax(-1)])
def test_the_host_does_a_closing_activation(ending):
    model, error = difference(nn.Sequential(binary_conv(3, 4, 3), ending), torch.randn(16, 3, 8, 8))
    assert stages(model) == {"0": ["Conv"]} and error < 1e-6


def test_a_closing_softmax_may_be_transposed():
    net = Net(lambda n, x: n.conv(x).softmax(1).permute(0, 2, 3, 1), conv=binary_conv(3, 4, 3))
    model, error = difference(net, torch.randn(16, 3, 8, 8))
    assert stages(model) == {"conv": ["Conv"]} and error < 1e-6


@pytest.mark.parametrize("shape", [(3, 6, 5, 7), (90, 7)])
def test_a_yolo_head_is_not_flattened(shape, tmp_path):
    def forward(n, x):
        return n.conv(x).unflatten(1, (3, 7)).permute(0, 1, 3, 4, 2).reshape(-1, *shape)

    x = torch.randn(16, 3, 6, 5)
    model, error = difference(Net(forward, conv=nn.Conv2d(3, 21, 1)), x)
    assert error < 0.02 and max(kind.channels for kind in model.types.values()) == 21
    model.save(tmp_path / "head.bml")
    got = bitmill.cpu.Engine(bitmill.load(tmp_path / "head.bml"))(x)
    assert np.array_equal(got, bitmill.golden.Engine(model)(x))


def test_heads_of_several_sizes_joined_into_one_output():
    def forward(n, x):
        maps = n.fine(x), n.coarse(x)
        return torch.cat([y.permute(0, 2, 3, 1).reshape(len(x), -1, 4) for y in maps], 1)

    net = Net(forward, fine=nn.Conv2d(3, 8, 3), coarse=nn.Conv2d(3, 4, 3, 2))
    assert difference(net, pixels(3, 8, 8))[1] < 0.01


def test_a_dense_layer_over_each_row_of_the_input_needs_no_move():
    net, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(16, 5, 6)
    model, error = difference(net, x)
    assert len(model.layers) == 2 and error < 0.02


def test_the_input_can_be_sliced_and_joined():
    net = Net(
        lambda n, x: n.conv(torch.cat([x.flip(1), x[:, :1] * 2 - 1], 1)), conv=nn.Conv2d(4, 4, 3)
    )
    x = pixels(3, 8, 8)
    model = bitmill.convert(net, x)
    assert np.array_equal(model.input.quantize(x.numpy()), (x * 255).round())
    assert difference(net, x)[1] < 0.01


@pytest.mark.parametrize("curve", [nn.Hardswish(), nn.SiLU(), nn.ELU()])
def test_one_large_channel_does_not_coarsen_a_curve_in_the_others(curve):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), curve, nn.Conv2d(8, 4, 3, padding=1))
    net[0].weight.data[0] *= 300
    net[2].weight.data[:, 0] /= 300
    assert difference(net, torch.randn(32, 3, 8, 8))[1] < 0.04


@pytest.mark.parametrize("curve", [nn.Tanh(), nn.SiLU()])
def test_one_small_channel_that_matters_survives_a_curve(curve):
    net = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), curve, nn.Conv2d(8, 4, 1))
    net[0].weight.data[0] /= 100
    net[2].weight.data[:, 0] *= 300
    assert difference(net, torch.randn(32, 3, 8, 8))[1] < 0.04
