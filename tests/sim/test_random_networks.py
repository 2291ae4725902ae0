"""Seeded random networks, in turn on one running device, against golden and the cycle model."""

from itertools import product

import numpy as np
import pytest

from bitmill import golden
from bitmill.model import BIPOLAR, INPUT, TERNARY, WIDE, Flatten, SumPool, odd, signed, unsigned
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.driver import Device
from bitmill_hw.isa import Memory
from support import designs, random_models
from support.random_models import Builder

SEEDS = {
    "roomy": range(25),
    "external": range(25, 50),
    "internal": range(50, 75),
    "split": range(75, 100),
}
"""Each range takes the input through every encoding."""


def assert_every_layer(device, model, x):
    """Returns the program, and each segment's cycles."""
    program, rows = compile_model(model, device.design), device.design.batch
    reference = golden.Engine(model)
    # The last samples are the extreme ones.
    expected, cycles = reference.trace(x[-rows:]), []
    for run in device.step(program, {INPUT: reference.quantize(x[-rows:])}):
        cycles.append(run.cycles)
        for name, tensor in run.tensors.items():
            np.testing.assert_array_equal(tensor, expected.pop(name), name)
    assert not expected
    designs.assert_outputs(device, program, model, x[: 2 * rows + 1])
    return program, cycles


def run_those_that_fit(device, make, seeds):
    """In memories this small, a few networks have no room for one row or one filter."""
    refused = 0
    for seed in seeds:
        print("seed", seed)
        try:
            yield assert_every_layer(device, *make(seed, channels=28, size=9))
        except DoesNotFit as refusal:
            assert " memory" in refusal.needs
            refused += 1
    assert refused <= len(seeds) // 3


@pytest.mark.parametrize("make", [random_models.threshold_network, random_models.graph])
@pytest.mark.parametrize("name", designs.GENERAL)
def test_random_networks_are_exact_while_the_buses_stall(name, make):
    design = designs.GENERAL[name]
    with designs.running(design, stalls=0.3, seed=len(name)) as simulator:
        device = Device(design, simulator)
        programs = [program for program, _ in run_those_that_fit(device, make, SEEDS[name])]
    if design.backing and make is random_models.graph:
        assert any(program.placement.off_chip for program in programs)
        assert any(Memory.WEIGHTS in program.residency.streamed for program in programs)


@pytest.mark.parametrize("name", designs.GENERAL)
def test_the_cycle_model_is_within_five_percent_for_each_layer(name):
    design = designs.GENERAL[name]
    with designs.running(design) as simulator:
        device = Device(design, simulator)
        for program, cycles in run_those_that_fit(device, random_models.graph, range(100, 112)):
            modelled = [program.cycles(segment=segment) for segment in program.segments[1:-1]]
            assert modelled == pytest.approx(cycles, rel=0.05)


def huge():
    """Off chip even in strips. Its last stride leaves one row, so the strips are joined."""
    builder, same = Builder(7, (2, 100, 12), unsigned(8)), {"padding": (1, 1, 1, 1)}
    for _ in range(2):
        builder.layer(builder.conv(2, (3, 3), signed(4), **same), affine=signed(8))
    builder.layer(builder.conv(2, (3, 3), BIPOLAR, stride=(100, 1)))
    return builder.model(), builder.x


def test_tall_images_are_exact_in_strips():
    def tall(seed, **_):
        return random_models.graph(seed, channels=10, size=4, taller=8 + seed % 23)

    with designs.running(designs.SPLIT) as simulator:
        device = Device(designs.SPLIT, simulator)
        runs = [*run_those_that_fit(device, tall, range(60)), assert_every_layer(device, *huge())]
    seen = set()
    for program, cycles in runs:
        modelled = [program.cycles(segment=segment) for segment in program.segments[1:-1]]
        assert modelled == pytest.approx(cycles, rel=0.05)
        for step in (step for step in program.job.passes if step.source.strip):
            kinds = {
                "join": step.joins_strips, "delta": step.ternarize, "add": step.addend,
                "packed": step.source.packed, "padded pool": step.pooling.padding[0],
                "padded": step.window.padding[0], "bundled": step.source.bundle > 1,
            }  # fmt: skip
            off_chip = step.source in program.placement.off_chip
            seen |= {(kind, off_chip) for kind, present in kinds.items() if present}
    assert seen == set(product(kinds, (False, True)))


def one_pixel():
    builder = Builder(0, (1, 1, 1), BIPOLAR)
    builder.layer(builder.conv(1, (1, 1), BIPOLAR))
    return builder.model(), builder.x


def mostly_padding():
    builder = Builder(1, (1, 1, 1), signed(8))
    builder.layer(builder.conv(5, (7, 7), signed(8), padding=(3, 3, 3, 3)), quantize=odd(2))
    builder.layer(builder.conv(4, (1, 1), odd(3), padding=(2, 0, 1, 3)))
    return builder.model(), builder.x


def flattened_input():
    builder = Builder(2, (3, 3, 2), unsigned(3))
    flat = builder.layer(Flatten())
    builder.layer(builder.conv(6, (1, 1), TERNARY, groups=3), affine=signed(8))
    builder.layer(Flatten())
    return builder.model(builder.last, flat), builder.x


def every_layer_an_output():
    builder = Builder(3, (2, 5, 1), TERNARY)
    codes = builder.layer(builder.conv(7, (2, 1), BIPOLAR), quantize=unsigned(2))
    view = builder.layer(Flatten())
    dense = builder.layer(builder.conv(3, (1, 1), signed(4)))
    side = builder.layer(SumPool(kernel=(4, 1), stride=(1, 1)), source=codes, affine=WIDE)
    return builder.model(side, view, dense, codes, side), builder.x


def unused_branch():
    builder = Builder(4, (2, 4, 4), unsigned(8))
    first = builder.layer(builder.conv(4, (3, 3), BIPOLAR), affine=WIDE)
    builder.layer(add=first, quantize=TERNARY)
    builder.layer(builder.conv(2, (2, 2), TERNARY, INPUT), source=INPUT)
    return builder.model(first), builder.x


def strides_past_the_image():
    builder = Builder(5, (3, 2, 9), unsigned(8))
    conv = builder.conv(4, (1, 2), signed(2), stride=(300, 4), dilation=(300, 3))
    builder.layer(conv, quantize=BIPOLAR, pool={"kernel": (1, 1), "stride": (7, 5)})
    return builder.model(), builder.x


def larger_than_the_memories():
    builder = Builder(6, (3, 30, 6), unsigned(8))
    pool = {"kernel": (3, 3), "stride": (2, 2), "padding": (1, 1, 1, 1)}
    conv = builder.conv(7, (3, 3), BIPOLAR, padding=(1, 1, 1, 1))
    shortcut = builder.layer(conv, affine=WIDE, pool=pool)
    builder.layer(affine=WIDE, quantize="sample")
    builder.layer(builder.conv(7, (3, 3), BIPOLAR, padding=(1, 1, 1, 1)), affine=WIDE, add=shortcut)
    return builder.model(), builder.x


CORNERS = [
    one_pixel, mostly_padding, flattened_input, every_layer_an_output, unused_branch,
    strides_past_the_image, larger_than_the_memories,
]  # fmt: skip


@pytest.mark.parametrize("make", CORNERS)
@pytest.mark.parametrize("name", designs.GENERAL)
def test_corner_cases_are_exact(name, make):
    design = designs.GENERAL[name]
    with designs.running(design, stalls=0.5) as simulator:
        assert_every_layer(Device(design, simulator), *make())
