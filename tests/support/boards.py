"""The small models and board designs that the tests of boards share."""

from dataclasses import replace
from functools import cache

import numpy as np

import bitmill_boards
import bitmill_sim
from bitmill import golden
from bitmill.model import BIPOLAR, TERNARY, unsigned
from bitmill_boards import links, plan
from bitmill_boards.folder import write_design
from bitmill_hw import Array, size_design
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


def with_memory(folder, name, **changes):
    """A design whose core keeps its program in the board's external memory."""
    board = bitmill_boards.find_board(name).replace(**changes)
    budget = replace(plan.budget(board), needs_backing=True)
    design = size_design([two_layers()[0], colours()], Array.parse(ARRAY), budget)
    return write_design(folder, board, design)


def quick(target, **options):
    """A virtual board whose host is no way off."""
    return bitmill_sim.VirtualBoard(target.folder, round_trip=0, **options)


def connect(target, port):
    return links.of(target.board).connect(port, target.folder, target.design)


def assert_runs(target, port, seed=0):
    """Compare a board with golden, and return the packets that were sent again."""
    model, x = two_layers(seed)
    with bitmill_boards.Engine(model, target.folder, port) as engine:
        np.testing.assert_array_equal(engine(x), golden.Engine(model)(x))
        return engine.link.retries
