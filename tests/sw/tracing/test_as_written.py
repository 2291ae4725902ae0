"""`convert` takes PyTorch as people write it."""

import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, TensorDataset

import bitmill
from bitmill import BitmillError
from bitmill import nn as bnn
from bitmill.model import Conv, Lookup
from bitmill.tracing import check
from support.conversions import Net, difference, pixels, settle


def widths(model):
    """The encodings of each convolution's weights and operand."""
    return [
        (str(layer.gather.weights.encoding), str(model.types[layer.source].encoding))
        for layer in model.layers
        if isinstance(layer.gather, Conv)
    ]


class Squared(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight**2, bias)


def patched(conv):
    conv.forward = types.MethodType(lambda c, x: F.conv2d(x, c.weight.tanh() * 3), conv)
    return conv


def hooked(conv):
    conv.register_forward_pre_hook(lambda module, inputs: inputs[0].abs())
    conv.register_forward_hook(lambda module, inputs, y: setattr(module, "mean", y.mean()) or -y)
    return conv


def adds_to_an_alias(n, x):
    same = y = n.a(x)
    y += n.b(y)
    return y + same


def functional(n, x):
    y = F.conv2d(x + n.conv.weight[0, :, :1, :1].expand_as(x), n.conv.weight, padding=1)
    y = F.batch_norm(y, n.norm.running_mean + 1, n.norm.running_var, n.norm.weight)
    return F.linear(y.sum((2, 3)).squeeze(), n.dense.weight) @ n.dense.weight


def keeps_its_features(conv):
    conv.features = [conv(torch.rand(1, 3, 8, 8))]
    return conv


@pytest.mark.parametrize(
    "make",
    [
        lambda conv: Squared(3, 4, 3),
        patched,
        hooked,
        keeps_its_features,
        parametrizations.weight_norm,
        lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
        lambda conv: Net(adds_to_an_alias, a=conv, b=nn.Conv2d(4, 4, 1)),
        lambda conv: Net(functional, conv=conv, norm=nn.BatchNorm2d(4), dense=nn.Linear(4, 5)),
        nn.DataParallel,
    ],
)
def test_the_forward_that_runs_is_the_one_converted(make):
    assert difference(make(nn.Conv2d(3, 4, 3)), torch.randn(32, 3, 8, 8))[1] < 0.02


def through(hard, soft):
    return hard.detach() - soft.detach() + soft


def bi_real_sign(x):
    """The piecewise quadratic of Bi-Real Net, made with masks."""
    below, negative, inside = (x < -1).float(), (x < 0).float(), (x < 1).float()
    soft = -below + (x * x + 2 * x) * (1 - below)
    soft = soft * negative + (2 * x - x * x) * (1 - negative)
    return through(torch.sign(x), soft * inside + (1 - inside))


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        y = x.clone()
        y[x >= 0] = 1
        y[x < 0] = -1
        return y


def sign_of_data(x):
    x = x.clone()
    x.data = x.data.sign()
    return x


def rounded(x):
    return x + (x.round() - x).detach()


def pact(x):
    return rounded((x.abs() - (x - 1.5).abs() + 1.5) / 2 * 15 / 1.5) * 1.5 / 15


def dorefa(w):
    return 2 * rounded((w.tanh() / w.tanh().abs().max() / 2 + 0.5) * 7) / 7 - 1


def filter_sizes(w):
    return w.abs().mean((1, 2, 3), keepdim=True)


@pytest.mark.parametrize(
    ("activations", "weights", "encodings"),
    [
        (bi_real_sign, lambda w: through(filter_sizes(w) * w.sign(), w), ("bipolar", "bipolar")),
        (Sign.apply, Sign.apply, ("bipolar", "bipolar")),
        (sign_of_data, lambda w: w.sign() * (w.abs() > 0.05), ("ternary", "bipolar")),
        (lambda x: 2 * (x > 0).float() - 1, dorefa, ("odd3", "bipolar")),
        (lambda x: x.relu().sign(), torch.sign, ("bipolar", "unsigned1")),
        (lambda x: (x > 0.3).float() - (x < -0.3).float(), torch.sign, ("bipolar", "ternary")),
        (lambda x: rounded(x.clamp(0, 1) * 3) / 3, dorefa, ("odd3", "unsigned2")),
        (lambda x: rounded(x / 0.2).clamp(-8, 7) * 0.2, torch.sign, ("bipolar", "signed4")),
        (lambda x: (x * 2).int().clamp(-2, 1).float(), torch.sign, ("bipolar", "signed2")),
        (lambda x: rounded(x.tanh() * 1.5 + 1.5) - 1.5, torch.sign, ("bipolar", "odd2")),
        (pact, lambda w: (w / filter_sizes(w) * 4).round().clamp(-8, 7), ("signed4", "unsigned4")),
        (
            lambda x: torch.fake_quantize_per_tensor_affine(x, 0.02, 0, -128, 127),
            lambda w: torch.fake_quantize_per_tensor_affine(w, 0.03, 0, -4, 3),
            ("signed3", "signed8"),
        ),
    ],
)
def test_hand_written_quantizers_keep_their_widths(activations, weights, encodings):
    def product(conv, x):
        return F.conv2d(activations(x), weights(conv.weight), padding=1)

    net = Net(
        lambda n, x: product(n.second, n.norm(product(n.first, x))),
        first=nn.Conv2d(8, 8, 3),
        norm=nn.BatchNorm2d(8),
        second=nn.Conv2d(8, 8, 3),
    )
    x = torch.randn(16, 8, 6, 6)
    model, error = difference(settle(net, x), x)
    assert widths(model) == [encodings] * 2 and len(model.layers) == 2
    assert error < (3e-3 if encodings[1] == "signed8" else 1e-5)


def test_a_sign_that_often_meets_zero_stays_ternary():
    net = Net(
        lambda n, x: F.conv2d(
            F.conv2d(x.sign(), n.conv.weight.sign()).sign(), n.conv.weight.sign()
        ),
        conv=nn.Conv2d(4, 4, 1),
    )
    model, error = difference(net, torch.randn(16, 4, 6, 6))
    assert widths(model) == [("bipolar", "bipolar"), ("bipolar", "ternary")] and error < 1e-6


@pytest.mark.parametrize(
    "activation",
    [
        nn.Mish(), nn.Softplus(), nn.SELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Softsign(),
        lambda x: x * x.sigmoid(), lambda x: x * F.relu6(x + 3) / 6, lambda x: (-x * x).exp(),
        lambda x: torch.where(x > 0, x, x / 5), lambda x: x.maximum(torch.tensor(0.2)),
        lambda x: rounded(x * 4096) / 4096, lambda x: 1 - x, torch.exp,
    ],
)  # fmt: skip
def test_any_activation_that_turns_at_most_once(activation):
    net = Net(lambda n, x: n.b(activation(n.a(x))), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 4, 1))
    model, error = difference(net, pixels(3, 8, 8))
    assert error < 0.02 and len(model.layers) == 2


def test_brevitas_keeps_its_widths():
    qnn = pytest.importorskip("brevitas.nn")
    from brevitas.quant import SignedBinaryActPerTensorConst, SignedBinaryWeightPerTensorConst

    net = nn.Sequential(
        qnn.QuantIdentity(bit_width=8, return_quant_tensor=True),
        qnn.QuantConv2d(3, 8, 3, weight_bit_width=4, return_quant_tensor=True),
        nn.BatchNorm2d(8),
        qnn.QuantReLU(bit_width=3, return_quant_tensor=True),
        nn.MaxPool2d(2),
        qnn.QuantConv2d(8, 8, 3, padding=1, weight_bit_width=2),
        nn.BatchNorm2d(8),
        qnn.QuantIdentity(act_quant=SignedBinaryActPerTensorConst),
        nn.Flatten(),
        qnn.QuantLinear(72, 4, weight_quant=SignedBinaryWeightPerTensorConst),
    )
    x = torch.randn(16, 3, 8, 8)
    model, error = difference(settle(net, x), x)
    assert widths(model) == [("signed4", "signed8"), ("ternary", "unsigned3"), ("bipolar",) * 2]
    assert [layer.name for layer in model.layers] == ["1", "5", "9"] and error < 1e-5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["FakeQuantize", "FusedMovingAvgObsFakeQuantize"])
def test_torchs_own_fake_quantizers_once_their_observers_are_off(kind):
    quantization = pytest.importorskip("torch.ao.quantization")
    first, second = (getattr(quantization, kind)(quant_min=0, quant_max=top) for top in (15, 3))
    net = nn.Sequential(first, nn.Conv2d(3, 8, 1), nn.ReLU(), second, nn.Conv2d(8, 4, 1))
    for conv in net[1::3]:
        conv.weight.data.sign_()
    net(x := torch.rand(16, 3, 8, 8))
    with pytest.raises(BitmillError, match=r"layer '0' .*disable_observer"):
        bitmill.convert(net, x)
    model, error = difference(net.apply(quantization.disable_observer), x)
    assert widths(model) == [("bipolar", "unsigned4"), ("bipolar", "unsigned2")] and error < 1e-5


def test_a_fake_quantizer_with_a_scale_for_each_channel():
    grid = torch.linspace(0.1, 0.4, 3), torch.tensor([0, 1, -2]).int(), 1, -4, 3
    net = Net(lambda n, x: torch.fake_quantize_per_channel_affine(x, *grid))
    model, error = difference(net, torch.randn(16, 3, 8, 8))
    assert model.input.encoding.bits <= 4 and error < 1e-6


def test_a_declared_width_holds_for_weights_that_use_less_of_it():
    layer = bnn.QuantLinear(4, 3, weight_quantizer=bnn.DoReFaWeights(4))
    layer.weight.data.sign_()
    assert widths(check(layer, (4,)))[0][0] == "odd4"


def test_a_data_loader_is_sampled_from_end_to_end():
    net, x = nn.Linear(4, 3), torch.randn(3000, 4)
    x[2000:] *= 10
    state = torch.get_rng_state()
    model = bitmill.convert(net, DataLoader(TensorDataset(x, torch.zeros(3000)), batch_size=50))
    assert torch.equal(torch.get_rng_state(), state)
    got = torch.from_numpy(bitmill.golden.Engine(model)(x))
    assert (got - net(x)).norm() < 0.05 * net(x).norm()
    with pytest.raises(BitmillError, match="must yield batches"):
        bitmill.convert(net, DataLoader(range(10), batch_size=5))


def test_one_refusal_lists_everything():
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4),
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)), Net(lambda n, x: x.cumsum(1)),
    )  # fmt: skip
    with pytest.raises(BitmillError) as refusal:
        check(net, (3, 12, 12))
    head, *lines = str(refusal.value).splitlines()
    assert head == "4 layers of 'Sequential' cannot be deployed:"
    assert [line.split(":")[0] for line in lines] == ["- '1', '3.1'", "- '2'", "- '4.cumsum'"]
    assert "batch norm in its place" in lines[0]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.1), nn.MaxPool2d(2)])
def test_an_eight_bit_quantizer_is_an_affine_that_seldom_differs(activation):
    quantizer = Net(lambda n, x: ((x / 0.03).round() + 9).clamp(-128, 127))
    conv = bnn.QuantConv2d(
        3, 8, 3, input_quantizer=bnn.DoReFaInput(8), weight_quantizer=bnn.DoReFaWeights(8)
    )
    net, x = nn.Sequential(conv, nn.BatchNorm2d(8), activation, quantizer), pixels(3, 8, 8)
    model = bitmill.convert(settle(net, x), x)
    (layer,) = model.layers
    codes = (torch.from_numpy(bitmill.golden.Engine(model)(x)) - net(x)).abs().round()
    assert layer.affine and not layer.quantize and codes.max() <= 1 and codes.mean() < 0.03


def test_an_eight_bit_quantizer_of_another_is_an_exact_table():
    net, x = nn.Sequential(bnn.DoReFaInput(6), nn.Tanh(), bnn.DoReFaInput(8)), pixels(3, 8, 8)
    model, error = difference(net, x)
    assert [type(op) for op in model.layers[0].ops] == [Lookup] and error < 1e-6


def adds_to_a_slice(y):
    y[:, -2:] += y[:, :2].relu()
    return y


def fills_zeros(y):
    wider = y.new_zeros(len(y), 7, 6, 6)
    wider[:, 1:5] = y
    wider[:, 5:] = -y[:, :2]
    return wider


def blanks_a_corner(y):
    y[:, :1, :2] = 0
    y[..., 4:].sigmoid_()
    return y


@pytest.mark.parametrize("assign", [adds_to_a_slice, fills_zeros, blanks_a_corner])
def test_assignments_to_slices(assign):
    net = Net(lambda n, x: assign(n.conv(x)), conv=nn.Conv2d(3, 4, 3))
    assert difference(net, torch.randn(16, 3, 8, 8))[1] < 0.02


def test_a_view_that_went_stale_is_refused():
    def forward(n, x):
        flat = x.flatten(1)
        x.relu_()
        return flat

    with pytest.raises(BitmillError, match="changed in place through another view"):
        check(Net(forward), (3, 4, 4))


class BinaryNetConv(nn.Conv2d):
    """As in Hubara's BinaryNet code, which assigns to `data`."""

    def forward(self, x):
        x.data = x.data.sign()
        if not hasattr(self.weight, "org"):
            self.weight.org = self.weight.data.clone()
        self.weight.data = self.weight.org.sign()
        return F.conv2d(x, self.weight)


def test_weights_that_the_forward_replaces():
    net = nn.Sequential(BinaryNetConv(3, 8, 3), nn.BatchNorm2d(8), BinaryNetConv(8, 4, 1))
    x = torch.randn(16, 3, 8, 8)
    model, error = difference(settle(net, x.clone()), x)
    assert widths(model) == [("bipolar", "bipolar")] * 2 and error < 1e-6
