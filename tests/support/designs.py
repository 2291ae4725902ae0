"""The few designs that the tests simulate. Each costs a build, so tests share them."""

from functools import cache

import numpy as np

from bitmill import golden
from bitmill.model import BIPOLAR, INPUT, TERNARY, Conv, Weights, signed, unsigned
from bitmill_hw.budget import Budget
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Array, Backing
from bitmill_hw.frame import TENSOR_MEMORIES, Memory
from bitmill_hw.sizing import size_design
from bitmill_hw.sizing.general import every_unit
from bitmill_hw.units.byte_array import ByteCore
from bitmill_hw.units.transfer import Format, Transfers
from bitmill_hw.verilog import accelerator_verilog
from bitmill_sim.simulator import Simulator
from support.random_models import Builder


def altered(design, **fields):
    """A copy of a design. A dictionary changes only those depths, or those of a unit's fields."""

    def merged(old, new):
        if not isinstance(new, dict):
            return new
        return old | new if isinstance(old, dict) else type(old)(**dict(old) | new)

    return design.replace(**{x: merged(getattr(design, x), y) for x, y in fields.items()})


def depths(tensors, tables, **others):
    words = {x.key: tensors if x in TENSOR_MEMORIES else tables for x in Memory}
    del words[Memory.BACKING.key]
    return words | others


def _general(array, channels, budget, *, groups, comparators, byte, words, multiplies=True):
    """Every unit, with a bit array that takes any encoding."""
    design = every_unit(Array.parse(array), channels, budget)

    def codes(*sizes):
        return {Format("codes", bits, count) for bits in sizes for count in (1, channels)}

    pixels = [Format("bytes", 8, 3)] * (channels > 3)
    loads = {*design.transfers.loads, *codes(4, 8), *pixels}
    stores = {*design.transfers.stores, *codes(8), Format("values", 4, channels)}
    return altered(
        design, extent_bits=9, span_bits=6 * (design.rows > 1), depths=words,
        bit_core={"groups": groups, "activation_bits": 8, "accumulator_bits": 30},
        byte_core=ByteCore(accumulator_bits=30, **byte), borders={"bits": 30},
        affine={"multiplies": multiplies}, thresholds={"comparators": comparators},
        transfers=Transfers(loads=tuple(sorted(loads)), stores=tuple(sorted(stores))),
    )  # fmt: skip


_AXI, _INTERNAL = Backing(kind="axi", words=1 << 20), Backing(kind="internal", words=1 << 19)

ROOMY = _general(
    "2x4x16", 2, Budget("xc7"), groups=2, comparators=2,
    byte={"columns": 4, "weight_bits": 8, "paired": True, "concurrent": True},
    words=depths(1 << 16, 1 << 17),
)  # fmt: skip
EXTERNAL = _general(
    "3x8x24", 4, Budget("ecp5", bus_bits=32, backing=_AXI), groups=3, comparators=3,
    byte={"columns": 8, "lanes": 3, "weight_bits": 9, "concurrent": True},
    words=depths(96, 512, affines=32, program=128),
)  # fmt: skip
INTERNAL = _general(
    "1x5x8", 1, Budget("ice40", bus_bits=32, backing=_INTERNAL), groups=1, comparators=1,
    byte={"columns": 2, "weight_bits": 9},
    words=depths(900, 1024, program=128),
)  # fmt: skip
ADDERS = _general(
    "2x4x8", 4, Budget("xc7", backing=_AXI), groups=1, comparators=1, multiplies=False,
    byte={"columns": 12, "lanes": 3, "weight_bits": 1},
    words=depths(100, 768, program=96),
)  # fmt: skip
GENERAL = {"roomy": ROOMY, "external": EXTERNAL, "internal": INTERNAL, "adders": ADDERS}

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
"""Its sums fill the lean design's accumulators."""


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


def assert_every_layer(device, model, x, layer=None):
    """Compare each layer, or just one, and then an unbroken run. Returns the program."""
    program = compile_model(model, device.design, layer)
    reference, job = golden.Engine(model), program.job
    # Of a `Builder`'s inputs, the first is random and the last is an extreme.
    for batch in [x[: program.batch], x[-program.batch :]][: len(x)]:
        expected = reference.compute(reference.quantize(batch), [*job.inputs, *job.layers])
        for run in device.step(program, {name: expected.pop(name) for name in job.inputs}):
            for name, tensor in run.tensors.items():
                np.testing.assert_array_equal(tensor, expected.pop(name), name)
        assert not expected
    if layer is None:
        assert_outputs(device, program, model, x)
    return program
