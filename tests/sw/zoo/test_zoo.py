import pytest
import torch
from torch import nn

from bitmill import BitmillError, tracing, zoo
from bitmill.model import BIPOLAR, TERNARY, Conv, Ternarize, signed, unsigned
from bitmill.nn import QuantLayer
from bitmill.zoo.resnet import Residual

METHODS = ["bireal", "tbn", "dorefa", "lsq", "float", "bnn", "xnor", "bwn", "twn"]


def step_and_convert(name, method, shape=None, classes=10, **settings):
    torch.manual_seed(0)
    network = zoo.build(name, method, classes, shape, **settings)
    x = torch.randn(3, *(shape or zoo.ARCHITECTURES[name].shape))
    nn.functional.cross_entropy(network(x), torch.arange(3) % classes).backward()
    for key, parameter in network.named_parameters():
        assert parameter.grad.isfinite().all(), key
        assert parameter.dim() == 1 or parameter.grad.any(), key
    torch.optim.SGD(network.parameters(), 0.01).step()
    model = tracing.check(network, x.shape[1:])
    assert model.outputs[0].source_shape == (classes,)
    return model


def convolutions(model):
    return [layer for layer in model.layers if isinstance(layer.gather, Conv)]


@pytest.mark.parametrize(
    ("name", "method", "classes", "weights"),
    [
        ("mlp", "bnn", 10, 784 * 256 + 2 * 256 * 256 + 2560),
        ("lenet5", "tbn", 10, 25 * (32 + 32 * 64) + 1024 * 512 + 5120),
        ("simplenet", "tbn", 10, 25 * 32 * (3 + 32 + 64) + 10240),
        ("cnv", "bnn", 10, 1_542_848),
        ("vgg7", "tbn", 10, 12_973_440),
        ("alexnet", "dorefa", 1000, 62_367_776),
        ("resnet18", "bireal", 1000, 11_678_912),
        ("resnet20", "dorefa", 10, 270_896),
        ("resnet34", "tbn", 1000, 21_779_648),
    ],
)
def test_each_classifier_steps_and_converts_at_its_real_size(name, method, classes, weights):
    model = step_and_convert(name, method, classes=classes)
    shapes = (layer.gather.weights.shape for layer in convolutions(model))
    assert sum(torch.Size(shape).numel() for shape in shapes) == weights


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["mlp", "simplenet", "resnet20"])
def test_each_method_at_an_odd_size(name, method):
    layers = convolutions(step_and_convert(name, method, (2, 13, 10), 3))
    assert layers[0].gather.weights.encoding.bits == layers[-1].gather.weights.encoding.bits == 8
    expected = {"float": 8, "lsq": 4, "twn": 2}.get(method, 1)
    assert layers[1].gather.weights.encoding.bits == expected


@pytest.mark.parametrize("name", ["lenet5", "simplenet", "cnv", "resnet20"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 8, 8), (1, 3, 40), (1, 29, 17)])
def test_any_input_size(name, shape):
    assert zoo.build(name, "bireal", 5, shape)(torch.randn(2, *shape)).shape == (2, 5)


@pytest.mark.parametrize("delta", ["frozen", "sample"])
@pytest.mark.parametrize("activation", ["none", "relu", "sigmoid", "prelu"])
def test_tbns_activations_and_deltas(activation, delta):
    model = step_and_convert("simplenet", "tbn", (3, 8, 8), activation=activation, delta=delta)
    per_sample = [layer for layer in model.layers if isinstance(layer.quantize, Ternarize)]
    assert len(per_sample) == (2 if delta == "sample" else 0)


@pytest.mark.parametrize("name", ["mlp", "lenet5", "resnet20"])
def test_a_first_layer_can_have_narrow_weights_and_keep_its_input(name):
    model = step_and_convert(name, "tbn", (3, 8, 8), first_weight_bits=3)
    first = convolutions(model)[0]
    assert (first.gather.weights.encoding.bits, model.types[first.source].encoding.bits) == (3, 8)


@pytest.mark.parametrize("name", ["mlp", "simplenet", "resnet20"])
@pytest.mark.parametrize(("method", "operand"), [("tbn", TERNARY), ("bireal", BIPOLAR)])
def test_first_and_last_layers_can_be_quantized(name, method, operand):
    model = step_and_convert(name, method, (3, 8, 8), quantize_first=True, quantize_last=True)
    layers = convolutions(model)
    for layer in layers[0], layers[-1]:
        assert (layer.gather.weights.encoding, model.types[layer.source].encoding) == (
            BIPOLAR,
            operand,
        )


@pytest.mark.parametrize("method", ["bireal", "tbn", "dorefa"])
def test_shortcut_spacing_keeps_the_convolutions(method):
    for spacing in 1, 2:
        network = zoo.build("resnet20", method, shortcut_spacing=spacing)
        blocks = [module for module in network.modules() if isinstance(module, Residual)]
        counts = [
            sum(isinstance(m, QuantLayer) for m in block.branch.modules()) for block in blocks
        ]
        assert counts == [spacing] * (18 // spacing)
    step_and_convert("resnet20", method, (3, 8, 8), shortcut_spacing=2)


@pytest.mark.parametrize(
    ("name", "width", "classes", "weights", "last_size"),
    [("mobilenet", 0.25, 1000, 463_600, (256, 7, 7)), ("dscnn", 1, 12, 22_016, (64, 25, 5))],
)
def test_the_depthwise_networks_are_w4a4_after_their_first_layer(
    name, width, classes, weights, last_size
):
    model = step_and_convert(name, None, classes=classes, width=width)
    layers = convolutions(model)
    assert sum(torch.Size(layer.gather.weights.shape).numel() for layer in layers) == weights
    operands = [(x.gather.weights.encoding, model.types[x.source].encoding) for x in layers]
    assert operands == [(signed(8), signed(8))] + [(signed(4), unsigned(4))] * (len(layers) - 1)
    assert model.types[layers[-2].name].shape == last_size


@pytest.mark.parametrize("method", ["tbn", "dorefa", "float"])
@pytest.mark.parametrize("shape", [(3, 2, 1), (2, 20)])
def test_the_depthwise_networks_take_any_method_and_shape(method, shape):
    step_and_convert("dscnn", method, shape, width=0.1, quantize_last=method == "dorefa")


def test_refusals():
    with pytest.raises(BitmillError, match="Did you mean 'resnet18'"):
        zoo.build("resnet-18")
    with pytest.raises(BitmillError, match="channels, height, width"):
        zoo.build("mlp", shape=(1, 1, 28, 28))
