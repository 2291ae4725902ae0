"""Small models and image files whose right answers are plain to see."""

import math

import numpy as np
from PIL import Image

from bitmill.model import Conv, Input, Layer, Model, Output, Preprocessing, Weights, unsigned

COLOURS = ("red", "green", "blue")


def channel_sums(shape=(3, 4, 6), source_shape=None, channels_last=False, **fields):
    """A model whose outputs are the sums of each channel's pixels."""
    channels = shape[0]
    weights = np.eye(channels, dtype=int)[:, :, None, None] * np.ones(shape[1:], int)
    edge = Input(
        source_shape=source_shape or shape,
        channels_last=channels_last,
        shape=shape,
        encoding=unsigned(8),
        multiplier=np.full(channels, 255.0),
    )
    conv = Conv(weights=Weights.pack(weights, unsigned(1)))
    output = Output(
        layer="sums", scale=np.ones(channels), bias=np.zeros(channels), source_shape=(channels,)
    )
    return Model(
        input=edge,
        layers=[Layer(name="sums", source="input", gather=conv)],
        outputs=[output],
        **{"preprocessing": Preprocessing()} | fields,
    )


def flattened(*source_shape, **fields):
    """A model that flattens its input, and so gives back each pixel in the source's order."""
    return channel_sums((math.prod(source_shape), 1, 1), source_shape, **fields)


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def tinted(labels, size=(4, 6), seed=0):
    """Dark noise, in which channel `label` is bright."""
    images = pixels(len(labels), *size, 3, seed=seed) // 4
    images[np.arange(len(labels)), :, :, labels] += 150
    return images


def save_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def colour_folder(folder, names=COLOURS, each=5, size=(4, 6)):
    """A sub-folder of `tinted` images for each name; a name of None is left out."""
    for label, name in enumerate(names):
        for index, image in enumerate(tinted([label] * each, size, seed=label) if name else []):
            save_image(folder / name / f"{index}.png", image)
    return folder
