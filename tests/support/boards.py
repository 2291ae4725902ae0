"""The small models and board designs that the tests of boards share."""

from functools import cache

import bitmill_boards
from bitmill.model import BIPOLAR, TERNARY, unsigned
from support.classifiers import COLOURS, channel_sums
from support.random_models import Builder

ARRAY = "1x2x16"


@cache
def two_layers(seed=0):
    """A model and its inputs. Other seeds give other weights of the same shape."""
    builder = Builder(seed, (12, 4, 6), unsigned(2), samples=7)
    builder.layer(builder.conv(6, (3, 3), BIPOLAR), quantize=TERNARY)
    builder.layer(builder.conv(5, builder.types[builder.last].shape[1:], BIPOLAR))
    return builder.model(), builder.x


def colours():
    return channel_sums(classes=COLOURS)


def generate(folder, board="icebreaker", array=ARRAY, **options):
    """A design for both models, in a folder whose name troubles most FPGA tools."""
    models = [two_layers()[0], colours()]
    return bitmill_boards.generate(folder / "mon désign", board, models, array, **options)
