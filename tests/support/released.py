"""What the released runs were made from. It must work with the release's code and with today's."""

import hashlib

import numpy as np
from PIL import Image
from torch import nn

from bitmill.nn import BinaryWeights, QuantLinear, SignInput

KILLED = {"network": "simplenet", "method": "bireal", "epochs": 3, "progress": False}


def photo_folder(folder):
    """Forty pictures of stripes in two classes, with no test split of their own."""
    y, x = np.indices((8, 8))
    for number in range(40):
        across = number % 2
        stripes = ((x if across else y) * (29 + number) + 7 * x * y + 11 * number) % 256
        path = folder / ("across" if across else "down") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(stripes.astype(np.uint8)).save(path)
    return folder


def own_network():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.Flatten(),
        QuantLinear(144, 10, input_quantizer=SignInput(), weight_quantizer=BinaryWeights()),
    )


def layout_digest(network):
    """Of the tensors that a stored run must have. A real layer's rounding loads without any."""
    shapes = sorted(
        (name, tuple(x.shape))
        for name, x in network.state_dict().items()
        if ".rounding." not in name
    )
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]
