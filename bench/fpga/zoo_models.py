"""Integer models of the zoo's networks, with real images to run them on. Cached."""

import numpy as np

import bitmill
from bitmill.support import files

_CALIBRATION = 8
_SETTINGS = {"tbn": {"delta": "sample"}}


def images(data, shape, count):
    """Test images of the size: MNIST, CIFAR-10, or else photographs."""
    sets = {(1, 28, 28): "mnist.npz", (3, 32, 32): "cifar10.npz"}
    if shape in sets:
        return np.load(data / sets[shape])["x_test"][:count].reshape(count, *shape[1:], shape[0])
    from PIL import Image

    photos = sorted((data / "photos").iterdir())[:count]
    mode, size = "RGB" if shape[0] == 3 else "L", (*shape[:0:-1], 1)[:2]
    pixels = [np.asarray(Image.open(path).convert(mode).resize(size)) for path in photos]
    return np.stack(pixels).reshape(-1, *shape[1:], shape[0])


def calibration(data, shape):
    """A few images as a network takes them."""
    import torch

    return torch.from_numpy(images(data, shape, _CALIBRATION)).movedim(-1, 1) / 255


def model(data, architecture, method, shape=None, classes=None, width=None):
    """Untrained weights, with batch norm calibrated on real images.

    TBN has the paper's Δ. "lsq+dorefa" is LSQ's network with DoReFa's odd 4-bit weights.
    """
    path = files.cache_folder("bench") / f"{architecture}-{method}-{shape}-{classes}-{width}.bml"
    if not path.exists():
        import torch

        torch.manual_seed(0)
        shape = shape or bitmill.zoo.ARCHITECTURES[architecture].shape
        settings = dict(_SETTINGS.get(method, {}))
        settings |= {"width": width} if width else {}
        classes = classes or (1000 if shape[1] > 64 else 10)
        method, _, weights = method.partition("+")
        net = bitmill.zoo.build(architecture, method, classes=classes, shape=shape, **settings)
        for layer in net.modules():
            quantizer = getattr(layer, "weight_quantizer", None)
            if weights and quantizer and quantizer.encoding.bits == 4:
                layer.weight_quantizer = bitmill.nn.DoReFaWeights(4)
        x = calibration(data, shape)
        torch.optim.swa_utils.update_bn([x], net)
        pixels = bitmill.Preprocessing() if len(shape) == 3 else None
        bitmill.convert(net, x, preprocessing=pixels).save(path)
    return bitmill.load(path)
