"""Float networks as torch.onnx.export writes them, against torch."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from bitmill import BitmillError, cpu, golden, qonnx

pytestmark = pytest.mark.filterwarnings("ignore")


class UNet(nn.Module):
    """With squeeze-and-excite, a channel split, both kinds of upsampling and a closing softmax."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.GELU())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.up, self.head = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        skip = self.down(x)
        y = self.middle(skip)
        a, b = (y * self.gate(y)).chunk(2, 1)
        b = functional.interpolate(b, size=skip.shape[2:], mode="bilinear", align_corners=True)
        return (10 * self.head(torch.cat([skip, self.up(a), b], 1))).softmax(1)


def assert_close(model, net, x):
    ours, theirs = golden.Engine(model)(x.numpy()), net(x).detach().numpy()
    assert np.linalg.norm(ours - theirs) < 0.04 * np.linalg.norm(theirs - theirs.mean())
    assert np.array_equal(cpu.Engine(model)(x.numpy()), ours)


@pytest.mark.parametrize(
    "options", [{"dynamo": True}, {"dynamo": False}, {"dynamo": False, "opset_version": 11}]
)
def test_a_u_net_from_each_exporter(path, options):
    torch.manual_seed(0)
    net, x = UNet().eval(), torch.rand(40, 3, 10, 12) * 4 - 2
    torch.onnx.export(net, (x[:1],), path, verbose=False, **options)
    model = qonnx.load(path, calibration=x[:32])
    assert_close(model, net, x[32:])
    assert any("middle" in layer.name for layer in model.layers)


def test_free_axes_take_a_size_and_the_if_of_a_squeeze_is_resolved(path):
    class Squeezing(nn.Conv2d):
        def forward(self, x):
            return functional.avg_pool2d(super().forward(x), (4, 1)).squeeze(2)

    torch.manual_seed(0)
    net, x = Squeezing(3, 4, 3), torch.rand(24, 3, 6, 9)
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    torch.onnx.export(net, (x[:1, :, :, :5],), path, dynamo=False, opset_version=13, **free)
    assert "If" in {node.op_type for node in onnx.load(path).graph.node}
    with pytest.raises(BitmillError, match=r"takes 3×\?×\?.* --size 224x224"):
        qonnx.load(path, calibration=x)
    assert_close(qonnx.load(path, calibration=x[:16], size=(6, 9)), net, x[16:])
