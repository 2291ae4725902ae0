import pytest
import torch
from torch import nn
from torch.nn import functional

from bitmill import BitmillError, tracing, zoo
from bitmill.nn import QuantLayer, quantize


def resnet(bottleneck=False):
    from torchvision.models import resnet

    torch.manual_seed(0)
    block = resnet.Bottleneck if bottleneck else resnet.BasicBlock
    return resnet.ResNet(
        block, [1, 1, 1, 1], num_classes=3, width_per_group=8 if bottleneck else 64
    )


def real_layers(network):
    layers = ((n, m) for n, m in network.named_modules() if isinstance(m, nn.Conv2d | nn.Linear))
    return {name for name, layer in layers if not isinstance(layer, QuantLayer)}


class Handwritten(nn.Module):
    """Its layers are declared out of order, and it calls functions in place of modules."""

    def __init__(self):
        super().__init__()
        self.last, self.hidden = nn.Linear(16, 3), nn.Linear(8 * 4 * 4, 16)
        self.middle, self.first = nn.Conv2d(8, 8, 3), nn.Conv2d(1, 8, 3)

    def forward(self, image):
        x = self.middle(functional.relu(self.first(image)))
        x.relu_()
        x = functional.dropout(x.reshape(image.size(0), -1), 0.5, self.training)
        return self.last(self.hidden(x).relu())


@pytest.mark.parametrize("method", ["bireal", "tbn", "dorefa"])
def test_torchvisions_resnet_keeps_its_weights_trains_and_converts(method):
    source = resnet()
    network = quantize(source, method)
    projections = {f"layer{stage}.0.downsample.0" for stage in (2, 3, 4) if method != "dorefa"}
    assert real_layers(network) == {"conv1", "fc"} | projections
    assert len(real_layers(source)) == 13
    state = network.state_dict()
    for name, value in source.state_dict().items():
        assert torch.equal(state[name], value) and state[name].data_ptr() != value.data_ptr()

    seen = []
    for layer in network.modules():
        if isinstance(layer, QuantLayer):
            layer.input_quantizer.register_forward_hook(lambda _, x, y: seen.append(y))
    network(torch.randn(4, 3, 48, 48)).sum().backward()
    assert seen and all((y < 0).any() == (method != "dorefa") for y in seen)
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert tracing.check(quantize(source, method), (3, 32, 32)).outputs[0].source_shape == (3,)


def test_a_bottlenecks_own_1x1_convolutions_are_not_projections():
    projections = {f"layer{stage}.0.downsample.0" for stage in (1, 2, 3, 4)}
    assert real_layers(quantize(resnet(bottleneck=True), "xnor")) == {"conv1", "fc"} | projections


def test_first_and_last_follow_the_data_flow():
    source = Handwritten()
    assert real_layers(quantize(source, "tbn")) == {"first", "last"}
    assert real_layers(quantize(source, "tbn", quantize_first=True)) == {"last"}
    narrow = quantize(source, "tbn", first_weight_bits=3).first
    assert (narrow.weight_quantizer.encoding.bits, narrow.input_quantizer) == (3, None)
    assert real_layers(quantize(source, "tbn", ["hidden"], quantize_last=True)) == {
        "first",
        "hidden",
    }


def test_only_the_relus_before_quantized_layers_go_and_dropout_still_obeys_eval():
    torch.manual_seed(0)
    network, x = quantize(Handwritten(), "xnor"), torch.randn(4, 1, 8, 8)
    assert not torch.equal(network(x), network(x))
    network.eval()
    hidden = network.hidden(network.middle(network.first(x)).flatten(1))
    assert torch.equal(network(x), network.last(hidden.relu()))


class Subclass(nn.Conv1d):
    pass


def test_signals_subclasses_and_layers_with_two_names_are_quantized():
    twice = nn.Conv1d(8, 8, 3, padding=1)
    layers = nn.Conv1d(2, 8, 3), nn.ReLU(), Subclass(8, 8, 3), nn.ReLU(), twice, nn.ReLU(), twice
    source = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, 3))
    model = tracing.check(quantize(source, "dorefa", bits=(2, 2)), (2, 16))
    products = [op for layer in model.layers for op in layer.ops if hasattr(op, "weights")]
    assert [op.weights.encoding.bits for op in products] == [8, 2, 2, 2, 8]


def test_no_layer_is_skipped_in_silence():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.eye(4))

        def forward(self, x):
            return x @ self.matrix.T

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    middle = Doubling(4, 4), Bare(), normed, nn.ConvTranspose1d(4, 4, 1), nn.Linear(4, 4)
    source = nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 2))
    with pytest.raises(BitmillError, match=r"keep=\['1', '2.matrix', '3', '4'\]"):
        quantize(source, "dorefa")


def test_what_could_not_be_converted_is_refused_at_once():
    layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 3), nn.InstanceNorm2d(4)
    source = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * 24 * 24, 2))
    for calibration in None, torch.randn(2, 1, 28, 28):
        with pytest.raises(BitmillError, match=r"(?s)cannot be deployed.*'1'.*'3'"):
            quantize(source, "lsq", calibration=calibration)


def test_a_network_for_an_unusual_size_is_judged_too():
    def network(norm):
        layers = nn.Conv2d(1, 4, 3), norm, nn.Conv2d(4, 4, 3), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(4 * 45 * 6, 2))

    with pytest.raises(BitmillError, match="'1' cannot be deployed"):
        quantize(network(nn.GroupNorm(2, 4)), "lsq")
    assert quantize(network(nn.BatchNorm2d(4)), "lsq")(torch.randn(2, 1, 49, 10)).shape == (2, 2)


def test_a_float_architecture_for_vectors_can_be_quantized():
    network = quantize(zoo.build("mlp", "float", 3, (5,), width=0.1), "lsq")
    assert real_layers(network) == {"dense1.layer", "scores"}


def test_refusals():
    class Moody(Handwritten):
        def forward(self, image):
            return super().forward(image * 2 if self.training else image)

    class Branching(Handwritten):
        def forward(self, image):
            return super().forward(image if image.sum() > 0 else -image)

    for network, keep, message in (
        (Moody(), [], r"depends on self\.training"),
        (Branching(), [], "cannot trace 'Branching'"),
        (Handwritten(), ["midle"], "Did you mean 'middle'"),
        (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), [], "quantize_first"),
    ):
        with pytest.raises(BitmillError, match=message):
            quantize(network, "tbn", keep)
