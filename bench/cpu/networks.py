"""The models that are timed. Speed does not depend on training, so their weights are random."""

import hashlib
from pathlib import Path

import numpy as np

import bitmill
from bitmill.model import (
    BIPOLAR,
    TERNARY,
    Conv,
    Input,
    Layer,
    Output,
    Threshold,
    Weights,
    signed,
    unsigned,
)
from bitmill.support import files

METHODS = {
    "bireal": {"method": "bireal"},
    "tbn": {"method": "tbn"},
    "tbn-sample": {"method": "tbn", "delta": "sample"},
    "dorefa": {"method": "dorefa", "bits": (1, 2)},
}
ACTIVATIONS = {"bireal": BIPOLAR, "tbn": TERNARY, "dorefa": unsigned(2)}


def convert(network, shape):
    """Give batch norms real statistics and scales of both signs, as training would, and convert."""
    import torch

    x = torch.randn(4 if shape[1] < 256 else 2, *shape)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            module.momentum = 1.0
            if module.affine:
                torch.nn.init.normal_(module.weight, 1.0, 0.5)
                torch.nn.init.normal_(module.bias, 0.0, 0.3)
    with torch.no_grad():
        network.train()(x)
    return bitmill.tracing.convert_with_report(network.eval(), x)[0]


def zoo_file(architecture, method):
    """A network's file, made again whenever the code that makes it has changed.

    The method "int8" takes the architecture from torchvision, and rounds it to 8 bits.
    """
    package = Path(bitmill.__file__).parent
    sources = sorted(
        file for part in ("fold", "nn", "tracing", "zoo") for file in (package / part).glob("*.py")
    )
    version = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    path = files.cache_folder("bench") / f"{architecture}-{method}-{version}.bml"
    if not path.exists():
        import torch

        torch.manual_seed(0)
        if method == "int8":
            import torchvision

            convert(torchvision.models.get_model(architecture), (3, 224, 224)).save(path)
            return path
        shape = bitmill.zoo.find(architecture).shape
        classes = 20 if architecture in bitmill.zoo.DETECTORS else 1000 if shape[1] > 32 else 10
        network = bitmill.zoo.build(architecture, classes=classes, **METHODS[method])
        convert(network, shape).save(path)
    return path


def zoo(architecture, method):
    return bitmill.load(zoo_file(architecture, method))


def _layer(name, source, method, shape, kernel, stride, weights=BIPOLAR, groups=1):
    rng, encoding = np.random.default_rng(0), ACTIVATIONS[method]
    values = rng.choice([weights.low, weights.high], (shape[0], shape[1] // groups, kernel, kernel))
    conv = Conv(
        weights=Weights.pack(values, weights),
        stride=(stride,) * 2,
        padding=(kernel // 2,) * 4,
        groups=groups,
    )
    levels = np.sort(rng.integers(-3, 4, (shape[0], encoding.count - 1)))
    base, steps = np.zeros(shape[0]), np.ones(levels.shape)
    threshold = Threshold(encoding=encoding, base=base, levels=levels, steps=steps)
    return Layer(name=name, source=source, gather=conv, quantize=threshold)


def _model(edge, layers):
    types = {"input": edge.type}
    for layer in layers:
        types[layer.name] = last = layer.stage_types(types)[-1]
    ones = np.ones(last.channels)
    output = Output(layer=layers[-1].name, scale=ones, bias=ones, source_shape=last.shape)
    return bitmill.Model(input=edge, layers=layers, outputs=[output])


def one_layer(method, shape=(256, 14, 14)):
    """A padded 3×3 convolution between two of the method's quantizers, with as many filters."""
    encoding = ACTIVATIONS[method]
    levels = np.tile(np.linspace(-0.5, 0.5, encoding.count - 1), (shape[0], 1))
    edge = Input(source_shape=shape, shape=shape, encoding=encoding, levels=levels)
    return _model(edge, [_layer("layer", "input", method, (shape[0], shape[0]), 3, 1)])


def chain(method, channels, kernel, stride, groups=1, shape=(3, 45, 51)):
    """An 8-bit first layer, then three low-bit ones of one odd shape."""
    edge = Input(source_shape=shape, shape=shape, encoding=signed(8), multiplier=np.full(3, 40))
    layers = [_layer("0", "input", method, (channels, 3), 3, 1, signed(8))]
    for k in range(3):
        layers.append(
            _layer(f"{k + 1}", f"{k}", method, (channels, channels), kernel, stride, groups=groups)
        )
    return _model(edge, layers)


def samples(model, count):
    return np.random.default_rng(0).standard_normal((count, *model.input.source_shape), np.float32)
