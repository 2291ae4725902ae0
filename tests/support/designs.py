"""The few designs that the tests simulate. Each costs a build, so tests share them."""

from functools import cache

import numpy as np

from bitmill import golden
from bitmill.model import BIPOLAR, INPUT, TERNARY, Conv, Weights, signed, unsigned
from bitmill_hw.design import Array, Backing, Design, Packer
from bitmill_hw.sizing import size_design
from bitmill_hw.verilog import accelerator_verilog
from bitmill_sim.simulator import Simulator
from support.random_models import Builder

_EVERY_UNIT = {
    "accumulator_bits": 30, "code_bits": 16, "affine": True, "delta_bits": 34, "extent_bits": 8,
}  # fmt: skip
_CRAMPED = {"activation_words": 384, "weight_words": 400, "step_words": 128, "program_words": 64}

ROOMY = Design(
    array=Array.parse("2x4x16"), family="xc7", units=2, comparators=2,
    packer=Packer(channels=2, bits=8, taps=8, words=7), activation_words=1 << 15,
    weight_words=1 << 16, parameter_words=1 << 16, step_words=1024, program_words=4096,
    **_EVERY_UNIT,
)  # fmt: skip
EXTERNAL = Design(
    array=Array.parse("3x12x32"), bus_bits=32, units=3, comparators=3,
    packer=Packer(channels=3, bits=8, taps=10, words=3), parameter_words=1024,
    backing=Backing(kind="axi", words=1 << 20), **_EVERY_UNIT, **_CRAMPED,
)  # fmt: skip
INTERNAL = Design(
    array=Array.parse("1x5x22"), family="ice40", bus_bits=32, units=1, comparators=1,
    packer=Packer(channels=1, bits=8, taps=22, words=3), parameter_words=1536,
    backing=Backing(kind="internal", words=1 << 19), **_EVERY_UNIT, **_CRAMPED,
)  # fmt: skip
SPLIT = EXTERNAL.replace(
    array=Array.parse("3x8x16"),
    split=True,
    program_words=1536,
    units=2,
    family="xc7",
    packer=ROOMY.packer,
)
GENERAL = {"roomy": ROOMY, "external": EXTERNAL, "internal": INTERNAL, "split": SPLIT}

LEAN_ARRAY = Array.parse("2x8x16")


def chain(seed=0, shape=(1, 9, 8)):
    """A small threshold network, and its inputs. Another seed is like a retraining."""
    builder = Builder(seed, shape, unsigned(4))
    pool = {"kernel": (2, 2), "stride": (2, 2)}
    builder.layer(builder.conv(11, (3, 3), signed(3)), quantize=TERNARY, pool=pool)
    builder.layer(builder.conv(19, (3, 3), BIPOLAR, padding=(1, 1, 1, 1)), quantize=BIPOLAR)
    builder.layer(builder.conv(9, (2, 2), BIPOLAR), quantize=unsigned(2))
    builder.layer(builder.conv(5, builder.types[builder.last].shape[1:], signed(2)))
    return builder.model(), builder.x


def chain_inputs(samples):
    return np.random.default_rng(0).integers(16, size=(samples, 1, 9, 8)).astype(np.float32)


def extreme_sums(activations, weights, channels):
    """A dense layer in which all-lowest and all-highest filters meet such inputs too."""
    builder = Builder(0, (channels, 1, 1), activations)
    values = builder.values(weights, (4, channels, 1, 1))
    values[0], values[1] = weights.low, weights.high
    builder.layer(Conv(weights=Weights.pack(values, weights)))
    return builder.model(), builder.x


FULLEST = (unsigned(8), signed(8), 2 * LEAN_ARRAY.lanes)
"""Its sums take the lean design's accumulators to within 1% of wrapping."""


@cache
def lean():
    """Only what `chain` and the `FULLEST` sums need."""
    return size_design([chain()[0], extreme_sums(*FULLEST)[0]], LEAN_ARRAY)


def running(design, **options):
    return Simulator(design, accelerator_verilog(design), **options)


def assert_outputs(device, program, model, x):
    """Run all of `x` at once, compare the outputs with golden, and return the run."""
    reference = golden.Engine(model)
    values = reference.quantize(x)
    run = device.run(program, {INPUT: values})
    names = [output.layer for output in model.outputs]
    for name, expected in reference.compute(values, names).items():
        np.testing.assert_array_equal(run.tensors[name], expected, name)
    return run
