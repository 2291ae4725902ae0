"""The designs that `size_design` makes."""

from dataclasses import replace

import pytest
import torch

from bitmill import convert, load, zoo
from bitmill.model import BIPOLAR, TERNARY, WIDE, SumPool, unsigned
from bitmill_hw.area import estimate
from bitmill_hw.budget import Budget, OverBudget, external_memory
from bitmill_hw.compiler.program import compile_model
from bitmill_hw.design import Array
from bitmill_hw.frame import Memory
from bitmill_hw.sizing import size_design
from support import designs, random_models
from support.designs import chain
from support.random_models import Builder

_LENET = Array.parse("3x32x32")


def test_a_design_holds_any_retraining_of_its_model():
    design = size_design([chain()[0]], designs.LEAN_ARRAY)
    assert len({compile_model(chain(seed)[0], design).tag for seed in range(20)}) == 20


@pytest.mark.parametrize("method", ["bireal", "dorefa"])
def test_a_design_holds_a_residual_network_with_other_scales(method):
    def trained(seed):
        torch.manual_seed(seed)
        x, network = torch.randn(8, 3, 8, 8), zoo.build("resnet20", shape=(3, 8, 8), method=method)
        for parameter in network.parameters():
            parameter.data += seed * torch.randn_like(parameter)
        torch.optim.swa_utils.update_bn([x], network)
        return convert(network.eval(), x)

    design = size_design([trained(0)], designs.LEAN_ARRAY)
    assert len({compile_model(trained(seed), design).tag for seed in (1, 5)}) == 2


@pytest.mark.parametrize(
    ("bits", "budget"),
    [(2, Budget()), (2, Budget("ice40", memory_kib=15, bus_bits=32)), (4, Budget())],
)
def test_a_design_holds_thresholds_that_turn_after_a_retraining(bits, budget):
    def trained(turning):
        builder = Builder(0, (4, 5, 5), TERNARY)
        builder.layer(builder.conv(200, (1, 1), BIPOLAR), quantize=unsigned(bits), turning=turning)
        builder.layer(builder.conv(2, (5, 1), BIPOLAR))
        return builder.model()

    design = size_design([trained(False)], Array.parse("1x2x8"), budget)
    assert compile_model(trained(True), design).streams["thresholds"]


@pytest.mark.parametrize("seed", range(8))
def test_a_design_sized_for_models_takes_them_and_each_of_their_layers(seed):
    makers = random_models.graph, random_models.threshold_network, random_models.mixed_graph
    models = [make(seed, 12, 6)[0] for make in makers]
    array = Array.parse(["1x1x2", "2x3x10", "1x7x30", "5x4x16"][seed % 4])
    design = size_design(models, array, Budget(["ecp5", "ice40", "xc7"][seed % 3]))
    for model in models:
        for layer in None, *(layer.name for layer in model.layers):
            assert all(compile_model(model, design, layer).streams.values())


def test_a_design_stays_within_its_budget_and_gains_from_a_larger_one():
    model, cycles = chain(shape=(1, 20, 20))[0], []
    for luts in 4000, 12000:
        design = size_design([model], budget=Budget(luts=luts, multipliers=8, memory_kib=100))
        used = estimate(design)
        assert (used.luts <= luts, used.multipliers <= 8, used.memory_kib <= 100) == (True,) * 3
        cycles.append(compile_model(model, design).frame_cycles)
    assert cycles[1] < cycles[0] / 1.5


def test_a_rate_is_reached_with_less_logic_than_the_fastest_design_has():
    model, budget = chain(shape=(1, 20, 20))[0], Budget(luts=12000)
    fastest = size_design([model], budget=budget)
    cycles = 4 * compile_model(model, fastest).frame_cycles
    smallest = size_design([model], budget=budget, cycles=cycles)
    assert compile_model(model, smallest).frame_cycles <= cycles
    assert estimate(smallest).luts < 0.8 * estimate(fastest).luts
    with pytest.raises(OverBudget, match="the fastest design takes"):
        size_design([model], designs.LEAN_ARRAY, budget, cycles=10)


def test_a_refusal_gives_the_memory_by_kind_and_external_memory_mends_it():
    builder, array = Builder(0, (16, 3, 3), BIPOLAR), Array.parse("1x8x16")
    builder.layer(builder.conv(64, (1, 1), BIPOLAR), quantize=BIPOLAR)
    builder.layer(builder.conv(512, (3, 3), BIPOLAR))
    model, budget = builder.model(), Budget(luts=6000, memory_kib=34)
    with pytest.raises(OverBudget, match=r"KiB of weight memory.*layer 'layer1' needs most"):
        size_design([model], array, budget)
    design = size_design([model], array, replace(budget, backing=external_memory()))
    assert design.backing
    assert estimate(design).memory_kib <= budget.memory_kib


def test_a_global_pool_of_wide_values_needs_only_a_few_rows_on_chip():
    builder = Builder(0, (4, 96, 96), unsigned(8), samples=2)
    builder.layer(builder.conv(16, (1, 1), BIPOLAR), affine=WIDE)
    builder.layer(SumPool(kernel=(96, 96), stride=(1, 1)))
    design = size_design([builder.model()], designs.LEAN_ARRAY, Budget(memory_kib=64))
    assert estimate(design).memory_kib <= 64  # The map takes 288 KiB.


def test_the_next_first_layer_overlaps_the_step_that_reads_its_result():
    program = compile_model(lenet := load("pretrained:lenet5-tbn"), size_design([lenet], _LENET))
    reads = [x for x, _ in program.issued if x.layer == "conv2.layer"]
    assert program.plan.head and len(reads) > 1


def test_the_smaller_designs_that_are_listed_can_be_had():
    model, reports = chain(shape=(1, 20, 20))[0], []
    size_design([model], budget=Budget(luts=12000), progress=reports.append)
    for point in reports[-1].alternatives[:1]:
        design = size_design([model], budget=Budget(luts=12000), cycles=point.cycles_per_frame)
        assert estimate(design).luts <= 1.1 * point.luts
    assert len(reports[-1].alternatives) > 1


def test_a_design_for_no_model_takes_every_op():
    design = size_design()
    for seed in range(6):
        assert compile_model(random_models.mixed_graph(seed, 12, 6)[0], design).cycles()


def test_a_small_budget_is_not_refused_for_formats_that_the_model_leaves_out():
    builder = Builder(0, (784, 1, 1), BIPOLAR)
    builder.layer(builder.conv(64, (1, 1), BIPOLAR), quantize=BIPOLAR)
    builder.layer(builder.conv(10, (1, 1), BIPOLAR))
    model, budget = builder.model(), Budget(luts=3500, bus_bits=32)
    chosen, picked = (size_design([model], x, budget) for x in (None, Array.parse("1x8x32")))
    assert compile_model(model, chosen).frame_cycles <= compile_model(model, picked).frame_cycles


def test_a_small_global_pool_runs_in_bands_where_its_map_does_not_fit():
    builder = Builder(0, (64, 10, 10), unsigned(4))
    builder.layer(SumPool(kernel=(10, 10), stride=(1, 1)))
    roomy, tight = (
        size_design((), Array.parse("2x16x32"), Budget(memory_kib=kib)) for kib in (512, 128)
    )
    assert tight.depth(Memory.VALUES) * tight.lanes < 64 * 10 * 10
    quick, slow = (compile_model(builder.model(), x).frame_cycles for x in (roomy, tight))
    assert quick < slow


def test_a_lack_of_block_ram_is_not_blamed_on_luts():
    builder = Builder(0, (784, 1, 1), BIPOLAR)
    builder.layer(builder.conv(256, (1, 1), BIPOLAR), quantize=BIPOLAR)
    builder.layer(builder.conv(10, (1, 1), BIPOLAR))
    budget = Budget("ice40", luts=3400, memory_kib=33, bus_bits=32)
    with pytest.raises(OverBudget, match="KiB of block RAM, and the budget is 33"):
        size_design([builder.model()], Array.parse("1x8x32"), budget)
