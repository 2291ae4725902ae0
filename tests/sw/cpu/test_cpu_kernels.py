"""The engine gives golden's integers in every layer, with the kernels that it chooses."""

import numpy as np
import pytest

from bitmill import cpu, golden
from bitmill.cpu.codegen.isa import PORTABLE
from bitmill.cpu.kernels.thresholds import ThresholdStage
from bitmill.model import BIPOLAR, WIDE, Affine, Layer, Ternarize, signed
from support import kernel_cases, random_models


def assert_same(model, x, instruction_set, trace=True):
    engine, reference = cpu.Engine(model, 1, instruction_set), golden.Engine(model)
    if trace:
        np.testing.assert_equal(engine.trace(x), reference.trace(x))
    np.testing.assert_equal(engine(x), reference(x))


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize(
    "make", [random_models.threshold_network, random_models.graph, random_models.mixed_graph]
)
def test_random_models(make, seed):
    model, x = make(seed, channels=(40, 70, 140)[seed % 3], size=(5, 9, 12, 20, 30)[seed // 3])
    assert_same(model, x, cpu.supported()[seed % len(cpu.supported())])


@pytest.mark.parametrize("name", ["bireal", "tbn-sample", "dense", "flattened"])
def test_layers_that_are_not_stored_and_samples_that_share_weights(name):
    builder = kernel_cases.CASES[name]()
    assert_same(builder.model(), builder.x[builder.rng.integers(len(builder.x), size=19)], None)


def test_evenly_spaced_levels_take_the_line():
    model, x = kernel_cases.case("even-levels")
    for layer in model.layers:
        sums = layer.stage_types(model.types)[1]
        assert ThresholdStage(layer.quantize, sums, PORTABLE)._even
    x = np.random.default_rng(0).integers(-128, 128, (200, *x.shape[1:])).astype(np.float32)
    assert_same(model, x, None, trace=False)


def test_outputs_with_channels_last_and_softmax():
    builder = kernel_cases.CASES["curve"]()
    model = builder.model()
    change = {"channels_last": True, "source_shape": (30, 37), "activation": "softmax"}
    assert_same(
        model.replace(outputs=[model.outputs[0].model_copy(update=change)]), builder.x, None
    )


@pytest.mark.parametrize("multiplier, shift", [(0, 0), (1, 7), (32767, 0), (32767, 62)])
def test_delta_at_the_ends_of_the_wide_range(multiplier, shift, instruction_set):
    builder = random_models.Builder(0, (5, 4, 6), signed(3))
    zeros, steep = np.zeros(5), np.full(5, 16384)
    affine = Affine(
        offset=zeros, pre_shift=zeros, positive=steep, negative=steep, bias=zeros, shift=0,
        encoding=WIDE, low=WIDE.low, high=WIDE.high,
    )  # fmt: skip
    builder.layer(quantize=BIPOLAR)
    quantize = Ternarize(multiplier=multiplier, shift=shift)
    layer = Layer(name=builder.last, source="input", affine=affine, quantize=quantize)
    assert_same(builder.model().replace(layers=[layer]), builder.x, instruction_set, trace=False)
