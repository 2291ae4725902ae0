import copy

import pytest
import torch
from PIL import Image
from torch import nn

import bitmill
from bitmill import BitmillError, golden
from bitmill.model import signed, unsigned
from bitmill.nn import LsqInput, LsqWeights, QuantLinear, quantize


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def by_the_paper(x, step, low, high):
    """Its formula, with autograd's own gradients and a straight-through rounding."""
    clipped = (x / step).clamp(low, high)
    return (clipped + (clipped.round() - clipped).detach()) * step


def assert_same_with_gradients(y, expected, operands):
    torch.testing.assert_close(y, expected)
    incoming = torch.randn_like(y)
    gradients = (torch.autograd.grad(z, operands, incoming) for z in (y, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("negative", [False, True])
def test_inputs_follow_the_paper_and_start_from_their_first_batch(bits, negative):
    x = 50 * (torch.randn(40, 30) if negative else torch.rand(40, 30) + 0.01)
    quantizer, encoding = LsqInput(bits), (signed if negative else unsigned)(bits)
    assert (quantizer(x) - x).norm() < 1.5 * 2**-bits * x.norm() * (1 + negative)
    assert quantizer.encoding == encoding
    x = (1.5 * x).requires_grad_()
    expected = by_the_paper(x, quantizer.log_step.exp(), encoding.low, encoding.high)
    assert_same_with_gradients(quantizer(x), expected, (x, quantizer.log_step))


def test_each_filter_has_its_own_step():
    layer = QuantLinear(200, 3, weight_quantizer=LsqWeights(4))
    layer.weight.data = torch.randn(3, 200) * torch.tensor([[1e-4], [1], [30]])
    quantizer, weight = layer.weight_quantizer, layer.weight
    y = quantizer(weight)
    assert ((y - weight).norm(dim=1) < 0.13 * weight.norm(dim=1)).all()
    step = quantizer.log_step.exp() * weight.detach().square().mean(1).sqrt()
    expected = by_the_paper(weight, step[:, None], -8, 7)
    assert_same_with_gradients(y, expected, (weight, quantizer.log_step))


def test_a_state_dict_keeps_the_step_and_the_sign_for_the_same_width():
    first, same, narrower = LsqInput(4), LsqInput(4), LsqInput(2)
    x = torch.rand(100)
    first(x)
    for other in same, narrower:
        other.load_state_dict(first.state_dict())
    assert torch.equal(same(9 * x), first(9 * x)) and same.encoding == unsigned(4)
    assert narrower(9 * x).max() > 6


@pytest.fixture(scope="module")
def trained():
    """A float network whose activations are far from 1, with signed and unsigned ones."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 24, 3)]
    layers += [nn.BatchNorm2d(24), nn.Conv2d(24, 24, 1), nn.ReLU(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(384, 48), nn.ReLU(), nn.Linear(48, 10))
    bitmill.train.fit(network, "digits", epochs=3, progress=False)
    for tensor in network[1].weight, network[1].bias:
        tensor.data *= 20
    network[3].weight.data /= 20
    digits = bitmill.data.load("digits")
    x, held_out = (torch.tensor(s.read() / 64).float().movedim(3, 1) for s in digits.splits(None))
    return network, x[:200], held_out


@pytest.mark.parametrize(
    ("method", "bits", "calibrated", "least"),
    [
        ("lsq", (8, 8), True, 0.99),
        ("lsq", (3, 3), True, 0.93),
        ("dorefa", (8, 8), True, 0.97),  # It clips the signed tensor at 0.
        ("dorefa", (8, 8), False, 0.9),
        ("dorefa", (1, 2), True, 0.6),
        ("tbn", None, True, 0.5),
        ("bnn", None, True, 0.4),
    ],
)
def test_a_quantized_network_starts_near_its_float_one(trained, method, bits, calibrated, least):
    source, x, held_out = trained
    settings = {"bits": bits} if bits else {}
    network = quantize(source, method, calibration=x if calibrated else None, **settings)
    scores = network(held_out)
    assert (scores.argmax(1) == source(held_out).argmax(1)).float().mean() >= least
    answers = golden.Engine(bitmill.convert(network, x))(held_out).argmax(1)
    assert (answers == scores.argmax(1).numpy()).mean() >= 0.99


@torch.no_grad()
def test_a_pretrained_resnet_keeps_its_answers_at_8_bits(photos):
    import timm

    source = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(source))
    x = torch.stack([transform(Image.open(p).convert("RGB")) for p in sorted(photos.iterdir())])
    network, held_out = quantize(source, "lsq", bits=(8, 8), calibration=x[:4]), x[4:]
    assert (network(held_out).argmax(1) == source(held_out).argmax(1)).float().mean() >= 0.85


@pytest.mark.parametrize("bits", [6, 8])
def test_fine_steps_are_deployed_as_affines(bits):
    network = bitmill.zoo.build(
        "dscnn", None, 3, (1, 9, 4), bits=(8, bits), width=0.1, quantize_first=True
    )
    x = torch.randn(64, 1, 9, 4)
    torch.optim.swa_utils.update_bn([x], network)
    model, report = bitmill.tracing.convert_with_report(network, 1.5 * x)
    assert any(layer.quantize for layer in model.layers) == (bits == 6) and report.error < 0.03


def test_each_tensor_gets_the_sign_that_it_needs(trained):
    network = quantize(trained[0], "lsq", calibration=trained[1])
    encodings = [network[index].input_quantizer.encoding for index in (3, 5, 8)]
    assert encodings == [unsigned(4), signed(4), unsigned(4)]


def test_weights_that_were_trained_without_scales_load_as_they_were(trained):
    source, x, _ = trained
    expected = copy.deepcopy(source)
    network = quantize(source, "dorefa", ["3", "5"], calibration=x)
    expected[8] = QuantLinear(384, 48, **bitmill.nn.Method.of("dorefa").quantizers()).eval()
    network.load_state_dict(expected.state_dict())
    torch.testing.assert_close(network(x), expected(x))


@pytest.mark.parametrize("bits", [(1, 4), (4, 32), (4, 4, 8)])
def test_other_widths_are_refused(bits):
    with pytest.raises(BitmillError, match="2 to 8 bits"):
        bitmill.nn.Method.of("lsq", bits=bits)
