"""Seeded random networks, in turn on one running device, against golden and the cycle model."""

import pytest

from bitmill.model import BIPOLAR, TERNARY, WIDE, signed
from bitmill_hw.compiler.instructions import Compute
from bitmill_hw.compiler.limits import DoesNotFit
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.driver import Device
from bitmill_hw.frame import Memory
from bitmill_hw.performance import latency, predict
from support import designs, random_models
from support.random_models import ENCODINGS, Builder


def thresholds(seed):
    return random_models.threshold_network(seed, channels=20, size=9)


def graph(seed):
    return random_models.graph(seed, channels=20, size=9)


def mixed(seed):
    return random_models.mixed_graph(seed, channels=12, size=6)


def tall(seed):
    return random_models.graph(seed, channels=10, size=4, taller=8 + seed % 23)


def wide(seed):
    builder = Builder(seed, (1 + seed % 4, 1 + seed % 3, 20 + seed % 31), ENCODINGS[seed % 25])
    builder.threshold_layer(6)
    builder.residual_block(5)
    return builder.model(), builder.x


def perceptron(seed):
    builder = Builder(seed, (1 + seed % 3, 1 + seed % 4, 5), ENCODINGS[seed % 25], samples=7)
    for stage in {"quantize": builder.encoding()}, {"affine": signed(8)}, {}:
        size = builder.types[builder.last].shape[1:]
        builder.layer(builder.conv(builder.between(1, 20), size, builder.encoding()), **stage)
    return builder.model(), builder.x


def binary_stem(seed):
    """Its first layer suits the byte array, even one that has only adders."""
    builder = Builder(seed, (1 + seed % 4, 7, 8), ENCODINGS[-1 - 6 * (seed % 3)])
    conv = builder.conv(builder.between(1, 30), encoding=BIPOLAR, **builder.window((7, 8), 3))
    builder.layer(conv, quantize=BIPOLAR, pool=builder.maybe_pool(conv))
    conv, pool = builder.conv(5, (2, 2), BIPOLAR, padding=(1, 1, 1, 1)), (2, 2)
    builder.layer(conv, quantize=TERNARY, pool={"kernel": pool, "stride": pool})
    return builder.model(), builder.x


def measured(seed):
    """A Δ needs all of a tensor twice, and this one is too large for the cramped designs."""
    builder = Builder(seed, (2, 30 + seed % 7, 7), ENCODINGS[seed % 25])
    builder.layer(builder.conv(6, (1, 1), builder.encoding()), affine=WIDE)
    builder.layer(quantize="sample")
    builder.threshold_layer(4)
    return builder.model(), builder.x


COUNTS = {
    thresholds: 7, graph: 12, mixed: 12, tall: 6, wide: 3, perceptron: 3, binary_stem: 4,
    measured: 1,
}  # fmt: skip
"""For each design, which goes on from the last one's seeds."""


def those_that_fit(name, check, counts=COUNTS):
    """In memories this small, a few networks have no room for one row or one filter."""
    results, turn = [], list(designs.GENERAL).index(name)
    for make, count in counts.items():
        for seed in range(turn * count, (turn + 1) * count):
            print(make.__name__, seed)
            try:
                results.append(check(*make(seed)))
            except DoesNotFit as refusal:
                assert refusal.memory or "two tensors" in refusal.needs
    assert len(results) > 0.8 * sum(counts.values())
    return results


def techniques(program):
    """What the compiler has made use of."""
    plan, steps = program.plan, program.job.steps
    stages = [stage for stage in (plan.head, *plan.body) if stage]
    computes = [x for x, _ in program.issued if isinstance(x, Compute)]
    banded = [program.job.work[x.steps.start : x.steps.stop] for x in stages if x.count > 1]
    used = {
        "rings": any(n < held.tensor.height for x in stages for held, n in x.rings.items()),
        "shared bands": any(len(set(work) & set(steps)) > 1 for work in banded),
        "tensors off chip": any(x.stores for x in stages),
        "streamed tables": plan.allocation.streamed,
        "chunks of tiles": any(x.tiles.start for x in computes),
        "shortcuts in place": any(x.reuses for x in stages),
        "the input ahead": plan.head,
        "a layer ahead": plan.head and len(plan.head.steps) > 1,
        "batches": program.batch > 1,
        "a column at a time": any(x.piece.sweep.run not in x.task.step.columns for x in computes),
        "border constants": any(Memory.BORDERS in x.tables for x in computes),
        "fused pools": any(x.task.finish.pool > 1 for x in computes),
        "fused thresholds": any(step.kept for step in steps),
        "bytes": any(step.memory == Memory.BYTES for step in steps),
        "codes": any(step.memory == Memory.CODES for step in steps),
    }
    return {name for name, found in used.items() if found}


EVERYWHERE = {
    "shortcuts in place", "the input ahead", "border constants", "fused pools", "fused thresholds",
    "bytes", "codes",
}  # fmt: skip
CRAMPED = {"rings", "shared bands", "tensors off chip", "streamed tables", "chunks of tiles"}
ROWS = {"batches", "a column at a time"}
REACHED = {
    "roomy": ROWS | {"a layer ahead"},
    "external": CRAMPED | ROWS | {"a layer ahead"},
    "internal": CRAMPED,
    "adders": CRAMPED | ROWS,
}


@pytest.mark.parametrize("name", designs.GENERAL)
def test_random_networks_are_exact_while_the_buses_stall(name):
    design = designs.GENERAL[name]
    with designs.running(design, stalls=0.3, seed=len(name)) as simulator:
        device = Device(design, simulator)
        programs = those_that_fit(name, lambda *case: designs.assert_every_layer(device, *case))
    assert set().union(*map(techniques, programs)) >= EVERYWHERE | REACHED[name]


@pytest.mark.parametrize("name", designs.GENERAL)
def test_each_layer_is_exact_on_its_own(name):
    def check(model, x):
        for layer in model.layers:
            designs.assert_every_layer(device, model, x, layer.name)

    design = designs.GENERAL[name]
    with designs.running(design, stalls=0.3) as simulator:
        device = Device(design, simulator)
        those_that_fit(name, check, {graph: 3, mixed: 2, perceptron: 1})


@pytest.mark.parametrize("name", designs.GENERAL)
def test_the_cycle_model_is_within_five_percent_for_each_layer(name):
    def check(model, x):
        program = compile_model(model, design)
        modelled = {cost.name: cost.cycles for cost in predict(model, program) if cost.cycles}
        assert modelled == pytest.approx(dict(device.time_layers(program)), rel=0.05)
        run = designs.assert_outputs(device, program, model, x[:1])
        assert latency(program) == pytest.approx(run.cycles, rel=0.05)

    design = designs.GENERAL[name]
    with designs.running(design) as simulator:
        device = Device(design, simulator)
        those_that_fit(name, check, {make: count // 2 for make, count in COUNTS.items()})
