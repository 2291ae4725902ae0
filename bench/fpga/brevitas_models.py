"""The depthwise networks as Brevitas builds and exports them, imported. Cached."""

import torch
import zoo_models
from brevitas import nn as qnn
from brevitas.export import export_qonnx
from brevitas.quant import Uint8ActPerTensorFloat
from torch import nn

import bitmill
from bitmill.support import files

_WEIGHTS = {"weight_scaling_per_output_channel": True, "bias": False}


def _unit(channels, filters, *window, bits=4, groups=1):
    layer = qnn.QuantConv2d(
        channels, filters, *window, groups=groups, weight_bit_width=bits, **_WEIGHTS
    )
    return [layer, nn.BatchNorm2d(filters, momentum=None), qnn.QuantReLU(bit_width=4)]


def _network(plan, shape, classes, width):
    channels = round(plan.filters * width)
    layers = [qnn.QuantIdentity(Uint8ActPerTensorFloat)]
    layers += _unit(shape[0], channels, plan.kernel, 2, plan.padding, bits=8)
    for published, stride in plan.blocks:
        layers += _unit(channels, channels, 3, stride, 1, groups=channels)
        layers += _unit(channels, channels := round(published * width), 1)
    layers += [nn.AdaptiveAvgPool2d(1), qnn.QuantReLU(bit_width=4), nn.Flatten()]
    return nn.Sequential(
        *layers, qnn.QuantLinear(channels, classes, weight_bit_width=4, **_WEIGHTS)
    )


def model(data, plan, shape, classes, width=1):
    """Untrained weights, with batch norm and the activations' scales set by real images."""
    path = files.cache_folder("bench") / f"brevitas-{shape}-{classes}-{width}.onnx"
    if not path.exists():
        torch.manual_seed(0)
        net, x = _network(plan, shape, classes, width), zoo_models.calibration(data, shape)
        with torch.no_grad():
            net.train()(x)
        export_qonnx(net.eval(), x[:1], str(path), dynamo=False)
    return bitmill.qonnx.load(path, preprocessing=bitmill.Preprocessing())
