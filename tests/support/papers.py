"""Networks from papers, written as research code is: with nothing from bitmill.

`width` is the first layer's channels, and scales all the others.
"""

import torch
from torch import nn
from torch.nn import functional as F


def sign(x):
    """±1, with the gradient of a clip."""
    soft = x.clamp(-1, 1)
    return torch.where(x >= 0, 1.0, -1.0) - soft.detach() + soft


class BinaryConv(nn.Conv2d):
    """Signs times signs, scaled by each filter's mean magnitude. It pads the signs with `fill`."""

    def __init__(self, inputs, outputs, size, stride=1, fill=0.0):
        super().__init__(inputs, outputs, size, stride, bias=False)
        self.fill = fill

    def forward(self, x):
        x = F.pad(sign(x), [self.kernel_size[0] // 2] * 4, value=self.fill)
        scale = self.weight.abs().mean((1, 2, 3), keepdim=True)
        return F.conv2d(x, scale * sign(self.weight), stride=self.stride)


class Shift(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(1, channels, 1, 1) / 8)

    def forward(self, x):
        return x + self.bias.expand_as(x)


class Residual(nn.Module):
    def __init__(self, *branch, shortcut=None):
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut or nn.Identity()

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


class Joined(nn.ModuleList):
    """Concatenates what each of its modules makes of one tensor."""

    def forward(self, x):
        return torch.cat([module(x) for module in self], 1)


def real(inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return conv, nn.BatchNorm2d(outputs)


def classifier(channels, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def reactnet_a(width=32, classes=1000, repeats=5):
    """Liu et al., ReActNet, 2020: MobileNet's shape, which widens by duplicating 1×1 layers."""

    def unit(channels, size, stride=1):
        branch = Shift(channels), BinaryConv(channels, channels, size, stride)
        pool = nn.AvgPool2d(2) if stride > 1 else None
        return Residual(*branch, nn.BatchNorm2d(channels), shortcut=pool)

    def activation(channels):
        return Shift(channels), nn.PReLU(channels), Shift(channels)

    layers, channels = [*real(3, width, 3, 2)], width
    for times in 2, 4, 4, 8, 8, 16, *[16] * repeats, 32, 32:
        copies = times * width // channels
        spatial = unit(channels, 3, stride=copies if times > 2 else 1), *activation(channels)
        pointwise = Joined(unit(channels, 1) for _ in range(copies))
        channels *= copies
        layers.append(nn.Sequential(*spatial, pointwise, *activation(channels)))
    return nn.Sequential(*layers, *classifier(channels, classes))


def quicknet(width=64, classes=1000, repeats=4):
    """Bannink et al., Larq Compute Engine, 2021: it pads with ones, and blurs before a stride."""

    def transition(channels):
        blur = nn.Conv2d(channels, channels, 3, 2, 1, groups=channels, bias=False)
        taps = torch.tensor([1, 2, 1]) / 4
        blur.weight.data[:] = taps.outer(taps)
        conv, norm = real(channels, 2 * channels, 1)
        return nn.ReLU(), nn.MaxPool2d(2, 1), blur, conv, nn.ReLU(), norm

    thin = width // 4
    layers = [*real(3, thin, 3, 2), nn.ReLU(), *real(thin, thin, 3, 2, thin), *real(thin, width, 1)]
    for channels in width, 2 * width, 4 * width, 8 * width:
        layers += transition(channels // 2) if channels > width else ()
        layers += (
            Residual(BinaryConv(channels, channels, 3, fill=1), nn.ReLU(), nn.BatchNorm2d(channels))
            for _ in range(repeats)
        )
    return nn.Sequential(*layers, nn.ReLU(), *classifier(8 * width, classes), nn.Softmax(1))


class MeliusBlock(nn.Module):
    """A dense block adds channels, and an improvement block then adds to just those."""

    def __init__(self, channels, growth):
        super().__init__()
        self.dense, self.improvement = (
            nn.Sequential(nn.BatchNorm2d(inputs), BinaryConv(inputs, growth, 3))
            for inputs in (channels, channels + growth)
        )

    def forward(self, x):
        y = torch.cat([x, self.dense(x)], 1)
        return torch.cat([y[:, : x.shape[1]], y[:, x.shape[1] :] + self.improvement(y)], 1)


def meliusnet22(width=32, classes=1000, repeats=(4, 5, 4, 4)):
    """Bethge et al., MeliusNet, 2020."""
    growth = channels = 2 * width
    stem = real(3, width, 3, 2), real(width, width, 3, groups=4), real(width, growth, 3, groups=8)
    layers = [*(module for pair in stem for module in (*pair, nn.ReLU())), nn.MaxPool2d(2)]
    for count, reduced in zip(repeats, (5 * width, 7 * width, 8 * width, None), strict=True):
        layers += (MeliusBlock(channels + k * growth, growth) for k in range(count))
        channels += count * growth
        layers.append(nn.BatchNorm2d(channels))
        if reduced:
            layers += nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(channels, reduced, 1, bias=False)
            channels = reduced
    return nn.Sequential(*layers, nn.ReLU(), *classifier(channels, classes))


class Rescaled(nn.Module):
    """A binary convolution times a gate, which real layers compute from the same input."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv = BinaryConv(inputs, outputs, 3, stride)
        self.scale = nn.Parameter(torch.ones(outputs, 1, 1))
        hidden = max(inputs // 8, 2)
        squeeze = classifier(inputs, hidden)
        self.gate = nn.Sequential(*squeeze, nn.ReLU(), nn.Linear(hidden, outputs), nn.Sigmoid())

    def forward(self, x):
        return self.conv(x) * self.scale * self.gate(x)[:, :, None, None]


def real_to_binary(width=64, classes=1000, repeats=4):
    """Martinez et al., Training Binary Neural Networks with Real-to-Binary Convolutions, 2020."""
    layers, channels = [*real(3, width, 7, 2), nn.PReLU(width), nn.MaxPool2d(3, 2, 1)], width
    for outputs in (times * width for times in (1, 2, 4, 8) for _ in range(repeats)):
        stride = outputs // channels
        reduce = nn.Sequential(nn.AvgPool2d(2), *real(channels, outputs, 1)) if stride > 1 else None
        branch = nn.BatchNorm2d(channels), Rescaled(channels, outputs, stride), nn.PReLU(outputs)
        layers.append(Residual(*branch, shortcut=reduce))
        channels = outputs
    return nn.Sequential(*layers, *classifier(channels, classes))


class UNet(nn.Module):
    """Ronneberger et al., 2015: unpadded convolutions, up-convolutions and cropped shortcuts.

    With `nearest` it is the form that FPGAs usually get: padded, and upsampled to the nearest.
    """

    def __init__(self, width=64, classes=2, depth=4, nearest=False):
        super().__init__()

        def pair(inputs, outputs):
            first, second = (
                nn.Conv2d(n, outputs, 3, padding=int(nearest)) for n in (inputs, outputs)
            )
            return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(pair, [1, *widths], widths))
        self.grow = nn.ModuleList(
            nn.Upsample(scale_factor=2) if nearest else nn.ConvTranspose2d(2 * n, n, 2, 2)
            for n in widths[-2::-1]
        )
        self.up = nn.ModuleList(pair((3 if nearest else 2) * n, n) for n in widths[-2::-1])
        self.last = nn.Conv2d(width, classes, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x):
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, stage in zip(self.grow, self.up, strict=True):
            x, skip = grow(x), skips.pop()
            cut = (skip.shape[-1] - x.shape[-1]) // 2
            x = stage(torch.cat([F.pad(skip, [-cut] * 4), x], 1))
        return self.last(x).softmax(1)


class YoloV3Tiny(nn.Module):
    """Redmon and Farhadi, YOLOv3, 2018. It gives both scales' maps, which the host decodes."""

    def __init__(self, width=16, classes=80):
        super().__init__()

        def conv(inputs, outputs, size):
            return nn.Sequential(*real(inputs, outputs, size), nn.LeakyReLU(0.1))

        w, outputs = width, 3 * (5 + classes)
        early = (m for k in (1, 2, 4, 8) for m in (nn.MaxPool2d(2), conv(k * w, 2 * k * w, 3)))
        self.fine = nn.Sequential(conv(3, w, 3), *early)
        self.coarse = nn.Sequential(
            nn.MaxPool2d(2), conv(16 * w, 32 * w, 3), nn.ZeroPad2d((0, 1, 0, 1)),
            nn.MaxPool2d(2, 1), conv(32 * w, 64 * w, 3), conv(64 * w, 16 * w, 1),
        )  # fmt: skip
        self.large = nn.Sequential(conv(16 * w, 32 * w, 3), nn.Conv2d(32 * w, outputs, 1))
        self.grow = nn.Sequential(conv(16 * w, 8 * w, 1), nn.Upsample(scale_factor=2))
        self.small = nn.Sequential(conv(24 * w, 16 * w, 3), nn.Conv2d(16 * w, outputs, 1))

    def forward(self, x):
        coarse = self.coarse(fine := self.fine(x))
        return self.large(coarse), self.small(torch.cat([self.grow(coarse), fine], 1))
