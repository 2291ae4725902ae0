"""Small VOC folders and detectors."""

import numpy as np
import torch
from PIL import Image

import bitmill
from bitmill import detection, zoo

PREPROCESSING = bitmill.Preprocessing(pixel_scale=1 / 64, mean=(2.0,))
CLASSES = ("cat", "dog")


def annotation(*objects, size=(40, 60)):
    """Each object is a name, xmin, ymin, xmax, ymax and perhaps its difficult flag."""
    items = "".join(
        f"<object><name>{name}</name>{''.join(f'<difficult>{x}</difficult>' for x in flag)}"
        f"<bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
        "</bndbox></object>"
        for name, left, top, right, bottom, *flag in objects
    )
    extents = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>{extents}{items}</annotation>"


def voc_folder(folder, annotations, size=(40, 60), **lists):
    """`annotations` is XML by image name, and `lists` the names in each of ImageSets/Main."""
    for name in "Annotations", "JPEGImages", "ImageSets/Main":
        (folder / name).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for name, text in annotations.items():
        (folder / f"Annotations/{name}.xml").write_text(text, "utf-8")
        pixels = rng.integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"JPEGImages/{name}.jpg")
    for name, members in lists.items():
        (folder / f"ImageSets/Main/{name}.txt").write_text("\n".join(members))
    return folder


def untrained(name, method="tbn", shape=(3, 24, 32), backbone="resnet20", **settings):
    """A detector with the statistics of noise, its integer model, and that noise."""
    torch.manual_seed(0)
    network = zoo.build(name, method, len(CLASSES), shape, backbone, **settings)
    pixels = np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8)
    x = torch.tensor(PREPROCESSING(pixels))
    for module in network.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    with torch.no_grad():
        network(x)
    return network.eval(), detection.convert(network, x, CLASSES, PREPROCESSING), x
