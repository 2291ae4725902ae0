import pytest
import torch
from torch.nn import functional

from bitmill import BitmillError, nn

METHODS = ["bireal", "tbn", "dorefa", "bnn", "xnor", "bwn", "twn"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("training", [True, False])
def test_a_convolution_pads_with_zero_after_its_quantizer(method, training):
    quantizers = nn.Method.of(method).quantizers()
    layer = nn.QuantConv2d(4, 6, 3, 2, 2, groups=2, **quantizers).train(training)
    x = torch.randn(2, 4, 7, 7, requires_grad=True)
    quantized = layer.input_quantizer(x) if layer.input_quantizer else x
    weight = layer.weight_quantizer(layer.weight)
    expected = functional.conv2d(quantized, weight, layer.bias, 2, 2, groups=2)
    y = layer(x)
    torch.testing.assert_close(y, expected)
    operands = (x, layer.weight, layer.bias)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), operands) for z in (y, expected)))


def test_in_eval_mode_a_sum_that_cancels_is_exactly_zero():
    layer = nn.QuantLinear(1000, 1, False, **nn.Method.of("dorefa").quantizers()).eval()
    layer.weight.data[:] = torch.tensor([0.1, -0.1]).repeat_interleave(500)
    half = torch.rand(50, 500)
    assert not layer(torch.cat([half, half.flip(1)], 1)).any()


def test_a_relaxed_layer_clips_its_input_and_keeps_real_weights():
    layer = nn.QuantLinear(5, 3, **nn.Method.of("bireal").quantizers())
    layer.relaxed = True
    x = 2 * torch.randn(4, 5)
    assert torch.equal(layer(x), functional.linear(x.clamp(-1, 1), layer.weight, layer.bias))


def test_the_gradient_is_quantized_before_both_backward_products():
    layer = nn.QuantLinear(5, 40, gradient_quantizer=nn.DoReFaGradient(2))
    layer(torch.randn(1, 5)).relu_().backward(torch.randn(1, 40))
    assert len(layer.bias.grad.unique()) == 4


def test_32_bits_mean_real():
    assert not any(nn.Method.of("dorefa", bits=(32, 32, 32)).quantizers().values())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bi-real", {}, "'bireal'"),
        ("tbn", {"bits": (2, 2)}, "setting of dorefa"),
        ("dorefa", {"bits": (1, 9)}, "1 to 8 bits"),
        ("dorefa", {"delta": "sample"}, "setting of tbn"),
        ("tbn", {"activaton": "relu"}, "Did you mean 'activation'"),
    ],
)
def test_wrong_settings_of_a_method_are_named(name, settings, message):
    with pytest.raises(BitmillError, match=message):
        nn.Method.of(name, **settings)
