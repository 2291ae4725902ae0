"""Small PyTorch networks, and how closely their integer models follow them."""

import numpy as np
import torch
from torch import nn

import bitmill
from bitmill import golden
from bitmill import nn as bnn


class Net(nn.Module):
    """A network whose forward is a function of itself and its input."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.function = forward
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def pixels(*shape, count=48):
    return torch.randint(256, (count, *shape)) / 255


def settle(net, x):
    """Give batch norms real statistics and scales of every sign, and PReLUs slopes of both."""
    with torch.no_grad():
        for module in net.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = None
                if module.affine:
                    module.weight.normal_(0.3, 0.8)[0] = 0
                    module.bias.normal_(0.1, 0.3)
            elif isinstance(module, nn.PReLU):
                module.weight.normal_(0, 0.5)
        net.train()(x)
    return net.eval()


def difference(net, x, **options):
    """The model, and its outputs' RMS difference from torch's, relative to their size."""
    model = bitmill.convert(net, x, **options)
    with torch.no_grad():
        wanted = net.eval()(x.clone()).numpy()
    got = golden.Engine(model)(x.numpy())
    assert got.shape == wanted.shape
    return model, np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def stages(model):
    return {layer.name: [type(op).__name__ for op in layer.ops] for layer in model.layers}


def binary(kind, *arguments, quantizer=bnn.SignInput, **keywords):
    weights = bnn.BinaryWeights()
    return kind(*arguments, input_quantizer=quantizer(), weight_quantizer=weights, **keywords)
