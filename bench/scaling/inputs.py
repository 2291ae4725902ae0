"""The sweep's networks and files, at a scale of 0 (tiny), 1 (usual) or 10.

python bench/scaling/inputs.py FOLDER SCALE
"""

import math
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from torch import nn

import bitmill
from bitmill.detection import shapes
from bitmill.nn import Method, QuantConv2d, QuantLinear

SIDE = 12
PIXELS = bitmill.Preprocessing()


def count(usual, scale, least=2):
    return max(least, usual * scale)


def binary(kind, *sizes, **options):
    return kind(*sizes, bias=False, **options, **Method.of("bnn").quantizers())


def deep(scale):
    """20 convolutions, usually."""
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16)]
    for _ in range(count(20, scale)):
        layers += [binary(QuantConv2d, 16, 16, 3, padding=1), nn.BatchNorm2d(16)]
    return nn.Sequential(*layers, nn.Flatten(), binary(QuantLinear, 16 * SIDE**2, 10)).eval()


def wide(scale):
    """4 million weights, usually."""
    width = math.isqrt(count(4_000_000, scale, 4096))
    return nn.Sequential(
        nn.Flatten(),
        *(binary(QuantLinear, SIDE**2, width), nn.BatchNorm1d(width)),
        *(binary(QuantLinear, width, width), nn.BatchNorm1d(width)),
        binary(QuantLinear, width, 10),
    ).eval()


def calibration(samples=8):
    return torch.randint(256, (samples, 1, SIDE, SIDE)) / 255


def write(folder, scale):
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)

    def pixels(*shape):
        return rng.integers(256, size=shape, dtype=np.uint8)

    for network in deep, wide:
        model = bitmill.convert(network(scale), calibration(), preprocessing=PIXELS)
        model.save(folder / f"{network.__name__}.bml")
        # Without its metadata, an export is imported node by node, as anyone else's file is.
        bitmill.qonnx.export(model, path := folder / f"bare_{network.__name__}.onnx")
        (proto := onnx.load(path)).ClearField("metadata_props")
        onnx.save(proto, path)
    blocks = [x for _ in range(count(20, scale)) for x in (nn.Conv2d(16, 16, 3, 1, 1), nn.ReLU())]
    plain = nn.Sequential(nn.Conv2d(1, 16, 1), *blocks)
    torch.onnx.export(plain, (calibration(1),), folder / "float.onnx", dynamo=False)
    np.save(folder / "calibration.npy", calibration(256))
    x = pixels(count(10_000, scale, 20), 28, 28)
    y = np.arange(len(x)) % 10
    np.save(folder / "digits.npy", x)
    np.savez(folder / "test.npz", x_test=x, y_test=y)
    np.savez(folder / "train.npz", x_train=x[::5, :8, :8], y_train=y[: len(x[::5])] % 2)
    np.save(folder / "one.npy", pixels(SIDE, SIDE))
    np.save(folder / "some.npy", pixels(count(4, scale, 1), SIDE, SIDE))
    for index in range(count(1000, scale, 20)):
        (home := folder / "images" / str(index % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index]).save(home / f"{index}.png")
    side = math.isqrt(count(4_000_000, scale, 10_000))
    Image.fromarray(pixels(64, 64, 3)).resize((side, side)).save(folder / "photo.jpg")

    shapes.write(folder / "voc", count(50, scale, 10))
    network = bitmill.zoo.build("ssd300", "tbn", 3, (3, 32, 32), "resnet20").eval()
    detector = bitmill.detection.convert(network, torch.rand(4, 3, 32, 32), shapes.CLASSES, PIXELS)
    detector.save(folder / "ssd.bml")


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]))
