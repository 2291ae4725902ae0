"""A small classifier of pixels, for the tests of stand-alone designs."""

from functools import cache

import numpy as np

from bitmill.model import BIPOLAR, TERNARY, Input, Model, Output, Preprocessing, signed
from support.random_models import Builder

ARRAY = "1x2x16"


@cache
def classifier(seed=0, source_shape=(3, 4, 6), shape=(3, 4, 6)):
    """Other seeds give other weights, another quantizer, and other scales for the five classes."""
    builder = Builder(seed, shape, signed(2), samples=9)
    builder.layer(builder.conv(8, (min(3, shape[1]),) * 2, BIPOLAR), quantize=TERNARY)
    builder.layer(builder.conv(5, builder.types[builder.last].shape[1:], BIPOLAR))
    scale, bias = builder.rng.uniform(0.5, 2, 5), builder.rng.uniform(-1, 1, 5)
    return Model(
        input=Input(
            source_shape=source_shape, shape=shape, encoding=signed(2), multiplier=np.ones(shape[0])
        ),
        layers=builder.layers,
        outputs=[Output(layer=builder.last, scale=scale, bias=bias, source_shape=(5,))],
        preprocessing=Preprocessing(mean=(0.55, 0.6, 0.65), std=0.25 + seed / 50),
    )
