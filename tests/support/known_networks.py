"""Networks that people bring, at full size for the benchmarks and narrow for the tests."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import nn
from torchvision import models
from torchvision.models import efficientnet, regnet

import bitmill
from support import papers


class Known(NamedTuple):
    full: Callable
    narrow: Callable
    shape: tuple = (3, 224, 224)
    narrow_shape: tuple = (3, 32, 32)


def thinned(build, factor):
    """A network whose widths are fixed in its code, with a fraction of the channels."""
    with torch.device("meta"):
        net = build(num_classes=10 * factor)
    for name, old in list(net.named_modules()):
        if isinstance(old, nn.Conv2d):
            sizes = (n if n == 3 else n // factor for n in (old.in_channels, old.out_channels))
            new = nn.Conv2d(*sizes, old.kernel_size, old.stride, old.padding)
            nn.init.kaiming_normal_(new.weight)
        elif isinstance(old, nn.Linear):
            new = nn.Linear(old.in_features // factor, old.out_features // factor)
        elif isinstance(old, nn.BatchNorm2d):
            new = nn.BatchNorm2d(old.num_features // factor)
        else:
            continue
        net.set_submodule(name, new)
    return net


def narrow_efficientnet():
    rows = (1, 3, 1, 8, 8, 1), (6, 3, 2, 8, 8, 2), (6, 5, 2, 8, 16, 1)
    blocks = [efficientnet.MBConvConfig(*row) for row in rows]
    return models.EfficientNet(blocks, 0.2, num_classes=10)


def narrow_regnet():
    blocks = regnet.BlockParams([1, 2], [16, 24], [8, 8], [1, 1], [2, 2], se_ratio=0.25)
    return models.RegNet(blocks, 10, stem_width=8)


googlenet = partial(models.googlenet, aux_logits=False, init_weights=False)

NETWORKS = {
    "squeezenet1_1": Known(models.squeezenet1_1, partial(thinned, models.squeezenet1_1, 8)),
    "densenet121": Known(models.densenet121, partial(models.DenseNet, 8, (2, 3), 16, 2, 0, 10)),
    "googlenet": Known(googlenet, partial(thinned, googlenet, 8)),
    "shufflenet_v2_x1_0": Known(
        models.shufflenet_v2_x1_0, partial(models.ShuffleNetV2, [2, 3, 1], [8, 12, 20, 32, 32], 10)
    ),
    "mobilenet_v3_large": Known(
        models.mobilenet_v3_large,
        partial(models.mobilenet_v3_small, width_mult=0.25, num_classes=10)
    ),
    "efficientnet_b0": Known(models.efficientnet_b0, narrow_efficientnet),
    "regnet_y_400mf": Known(models.regnet_y_400mf, narrow_regnet),
    "vgg16": Known(models.vgg16, partial(thinned, models.vgg11, 32), narrow_shape=(3, 64, 64)),
    "reactnet_a": Known(papers.reactnet_a, partial(papers.reactnet_a, 4, 10, 0)),
    "quicknet": Known(papers.quicknet, partial(papers.quicknet, 8, 10, 1)),
    "meliusnet22": Known(papers.meliusnet22, partial(papers.meliusnet22, 8, 10, (2, 1, 1, 1))),
    "real_to_binary": Known(papers.real_to_binary, partial(papers.real_to_binary, 8, 10, 1)),
    "unet": Known(papers.UNet, partial(papers.UNet, 4, 2, 2), (1, 252, 252), (1, 44, 44)),
    "unet_nearest": Known(
        partial(papers.UNet, 16, nearest=True), partial(papers.UNet, 8, 2, 2, nearest=True),
        (1, 128, 128), (1, 16, 16),
    ),
    "yolov3_tiny": Known(
        papers.YoloV3Tiny, partial(papers.YoloV3Tiny, 2, 2), (3, 416, 416), (3, 64, 64)
    ),
}  # fmt: skip


def network(name, narrow=True, samples=8):
    """Random weights, with batch norms settled on the inputs that are returned beside them."""
    torch.manual_seed(0)
    known = NETWORKS[name]
    channels, *size = known.narrow_shape if narrow else known.shape
    coarse = torch.rand(samples, channels, 8, 8) * torch.rand(samples, channels, 1, 1).sqrt()
    x = (nn.functional.interpolate(coarse, size, mode="bilinear") * 255).round() / 255
    net = known.narrow() if narrow else known.full()
    torch.optim.swa_utils.update_bn([x], net)
    return net.eval(), x


@cache
def narrow_model(name):
    """The integer model of a narrow network, and inputs for it."""
    net, x = network(name)
    return bitmill.tracing.convert_with_report(net, x, held_out=x[:2].flip(2))[0], x.numpy()
