"""Golden's selections, resamplings, products and curves, against torch's own."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import bitmill
from bitmill import golden
from bitmill.model import (
    BIPOLAR,
    FILL,
    INPUT,
    WIDE,
    Conv,
    DepthToSpace,
    Layer,
    Lookup,
    Multiply,
    Output,
    Resample,
    Rounding,
    Select,
    SpaceToDepth,
    TensorType,
    Weights,
    odd,
    signed,
)
from support import random_models

X = np.random.default_rng(0).integers(-128, 128, (2, 8, 4, 6))
OTHER = np.random.default_rng(1).integers(-128, 128, (2, 8, 4, 6))


def run(gather, other=OTHER):
    layer = Layer(name="layer", source=INPUT, gather=gather)
    result = golden.run_layer(layer, {INPUT: X, "other": other})
    types = {
        name: TensorType.spanning(x.shape[1:], signed(8))
        for name, x in ((INPUT, X), ("other", other))
    }
    kind = layer.stage_types(types)[-1]
    assert result.shape[1:] == kind.shape
    assert kind.low <= result.min() <= result.max() <= kind.high
    return result


def same(ours, theirs):
    np.testing.assert_array_equal(ours, theirs.numpy())


def test_select_joins_cuts_repeats_and_pads():
    x, other = torch.tensor(X), torch.tensor(OTHER)
    same(run(Select(others=("other",))), torch.cat([x, other], 1))
    same(run(Select(others=("other",), channels=range(6, 11))), torch.cat([x, other], 1)[:, 6:11])
    doubled = Select(rows=np.arange(4).repeat(2), columns=np.arange(6).repeat(2))
    same(run(doubled), functional.interpolate(x.float(), scale_factor=2))
    padded = Select(channels=[*range(8), FILL], columns=[FILL, *range(6)], fill=[7] * 9)
    same(run(padded), functional.pad(x, (1, 0, 0, 0, 0, 1), value=7))


def test_depth_and_space_are_the_pixel_shuffles():
    same(run(DepthToSpace(block=(2, 2))), functional.pixel_shuffle(torch.tensor(X), 2))
    same(run(SpaceToDepth(block=(2, 2))), functional.pixel_unshuffle(torch.tensor(X), 2))


def test_resample_is_linear_interpolation():
    weights = [[4, 0], *[[3, 1], [1, 3]] * 3, [0, 4]]
    op = Resample(axis="y", starts=[0, 0, 0, 1, 1, 2, 2, 2], weights=weights)
    same(run(op), 4 * functional.interpolate(torch.tensor(X).double(), (8, 6), mode="bilinear"))


def test_multiply_broadcasts_rounds_halves_up_and_saturates():
    gate = OTHER[:, :, :1, :1]
    expected = np.floor(X * gate / 8 + 0.5).clip(-100, 900)
    assert (run(Multiply(other="other", shift=3, low=-100, high=900), gate) == expected).all()


def test_a_convolution_pads_with_its_own_value():
    weights = np.random.default_rng(2).choice([-1, 1], (3, 8, 3, 3))
    conv = Conv(weights=Weights.pack(weights, BIPOLAR), padding=(1, 1, 1, 1), pad_value=-14)
    padded = functional.pad(torch.tensor(X), (1, 1, 1, 1), value=-14)
    same(run(conv), functional.conv2d(padded, torch.tensor(weights)))


def test_a_table_is_indexed_by_code():
    layer = Layer(name="curve", source=INPUT, quantize=Lookup(table=[9, -5, 0, 300], encoding=WIDE))
    types = {INPUT: TensorType.spanning((1, 1, 4), odd(2))}
    result = golden.run_layer(layer, {INPUT: np.reshape([3, -3, 1, -1], (1, 1, 1, 4))}, types)
    assert result.ravel().tolist() == [300, 9, 0, -5]


@pytest.mark.parametrize(
    ("ending", "reference"),
    [
        ({"activation": "sigmoid"}, torch.sigmoid),
        ({"activation": "relu"}, torch.relu),
        ({"activation": "softmax", "axis": 0}, lambda y: y.softmax(1)),
        ({"rounding": Rounding(step=0.5, low=0, high=9)}, lambda y: (2 * y).round().clip(0, 9) / 2),
    ],
)
def test_outputs_end_as_torch_does(ending, reference):
    output = Output(layer="x", scale=[0.125] * 8, bias=[0] * 8, source_shape=X.shape[1:], **ending)
    np.testing.assert_allclose(output.dequantize(X), reference(torch.tensor(X) / 8), atol=2e-6)


@pytest.mark.parametrize("seed", range(30))
def test_mixed_graphs_keep_to_their_ranges_and_survive_a_file(seed, tmp_path):
    model, x = random_models.mixed_graph(seed)
    model.save(tmp_path / "model.bml")
    assert bitmill.load(tmp_path / "model.bml") == model
    names = [layer.name for layer in model.layers]
    for name, values in golden.Engine(model).compute(model.input.quantize(x), names).items():
        kind = model.types[name]
        assert values.shape[1:] == kind.shape
        assert kind.low <= values.min() <= values.max() <= kind.high
