"""Random branching networks of every op convert from few samples, and are never refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bitmill import golden
from bitmill import nn as bnn
from bitmill.tracing import convert_with_report
from support.conversions import Net, binary, settle


def random_graph(random, smooth):
    """A network and its inputs. Unless `smooth`, it has quantizers, which amplify rounding."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def like(y, x):
        return F.adaptive_avg_pool2d(y, x.shape[2:]) if y.shape[2:] != x.shape[2:] else y

    def unary(channels):
        kinds = [
            lambda: nn.Conv2d(channels, pick(4, 8), pick(1, 3), padding=1),
            lambda: nn.Conv2d(channels, channels, 3, pick(1, 2), 1, groups=channels),
            lambda: nn.ConvTranspose2d(channels, 4, pick(2, 3), 2),
            lambda: nn.BatchNorm2d(channels),
            lambda: pick(nn.ReLU(), nn.PReLU(channels), nn.ReLU6(), nn.LeakyReLU()),
            lambda: pick(nn.SiLU(), nn.Hardswish(), nn.Tanh(), nn.GELU()),
            lambda: pick(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1), nn.AdaptiveMaxPool2d(4)),
            lambda: nn.Upsample(pick(6, 9), mode=pick("nearest", "bilinear")),
            lambda: pick(nn.ConstantPad2d(1, pick(0.0, 0.7)), nn.ReplicationPad2d(1)),
            lambda: nn.PixelShuffle(2) if channels % 4 == 0 else nn.ChannelShuffle(channels),
            lambda: Net(lambda n, x: F.pad(x[:, -3:], (0, 0, 0, 0, 1, 0))),
        ]
        quantized = nn.Sequential(
            nn.BatchNorm2d(channels), binary(bnn.QuantConv2d, channels, 4, 3, padding=1)
        )
        return pick(*kinds, *[lambda: quantized] * (0 if smooth else 3))()

    joins = [
        lambda x, y: torch.cat([x, like(y, x)], 1),
        lambda x, y: x + like(y, x)[:, torch.arange(x.shape[1]) % y.shape[1]],
        lambda x, y: x * y.mean((2, 3), True).sigmoid()[:, torch.arange(x.shape[1]) % y.shape[1]],
    ]
    x = torch.randn(24, 3, 6, 6) * torch.rand(24, 1, 1, 1).add(0.5)
    tensors, steps, modules = [x], [], nn.ModuleList()
    for _ in range(9):
        other = (
            random.integers(len(tensors)) if len(tensors) > 1 and random.random() < 0.3 else None
        )
        step = unary(tensors[-1].shape[1]) if other is None else pick(*joins)
        tensors.append(step(tensors[-1]) if other is None else step(tensors[-1], tensors[other]))
        steps.append((len(modules) if other is None else step, other))
        modules += [step] * (other is None)

    def forward(n, x):
        made = [x]
        for step, other in steps:
            made.append(n.parts[step](made[-1]) if other is None else step(made[-1], made[other]))
        return made[-1]

    return settle(Net(forward, parts=modules), x), x


@pytest.mark.parametrize("seed", [*range(30), 55, 74, 180])
@torch.no_grad()
def test_random_graphs(seed):
    torch.manual_seed(seed)
    net, x = random_graph(np.random.default_rng(seed), smooth=seed % 2)
    count = (1, 3, 12)[seed % 3]
    model, _ = convert_with_report(net, x[:count], held_out=x[12:])
    if seed % 2:
        wanted = net(x[:count]).numpy()
        error = np.linalg.norm(golden.Engine(model)(x[:count]) - wanted)
        assert error < 0.05 * np.linalg.norm(wanted)
