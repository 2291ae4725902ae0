"""Export, which also makes qonnx's executor an independent judge of golden."""

import numpy as np
import onnx
import pytest
from qonnx.util.cleanup import cleanup

import bitmill
from bitmill import BitmillError, MismatchError, golden, qonnx
from bitmill.model import (
    Conv,
    Input,
    Layer,
    Model,
    Output,
    Rounding,
    Select,
    Weights,
    signed,
    unsigned,
)
from bitmill.model.file import PRETRAINED
from support import random_models
from support.onnx_graphs import execute


def assert_same_outputs(model, x, path):
    qonnx.export(model, path)
    ours = golden.Engine(model)(x)
    ours = ours if isinstance(ours, tuple) else (ours,)
    for output, a, b in zip(model.outputs, ours, execute(path, x), strict=True):
        if output.activation == "none":
            assert np.array_equal(a, b)
        else:
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    "make", [random_models.threshold_network, random_models.graph, random_models.mixed_graph]
)
def test_random_models(make, seed, tmp_path):
    model, x = make(seed, channels=12, size=9)
    assert_same_outputs(model, x[:2], tmp_path / "net.onnx")


@pytest.mark.parametrize(
    "ending",
    [
        {"activation": "sigmoid"},
        {"activation": "softmax", "axis": 0},
        {"activation": "log_softmax"},
        {"activation": "relu", "rounding": Rounding(step=0.3, low=0, high=5)},
    ],
)
def test_upsampling_and_each_kind_of_ending(ending, tmp_path):
    builder = random_models.Builder(0, (4, 2, 3), signed(3))
    builder.layer(Select(rows=np.arange(2).repeat(3), columns=np.arange(3).repeat(2)))
    model = builder.model()
    model = model.replace(outputs=[Output(**dict(model.outputs[0]) | ending)])
    assert_same_outputs(model, builder.x, path := tmp_path / "net.onnx")
    assert "Resize" in {node.op_type for node in onnx.load(path).graph.node}
    assert qonnx.load(path) == model


def test_sums_past_float32(tmp_path):
    random = np.random.default_rng(0)
    weights = Weights.pack(random.integers(100, 128, (8, 3000, 1, 1)), signed(8))
    model = Model(
        input=Input(
            source_shape=(3000,), shape=(3000, 1, 1), encoding=unsigned(8), multiplier=np.ones(3000)
        ),
        layers=(Layer(name="dense", source="input", gather=Conv(weights=weights)),),
        outputs=(Output(layer="dense", scale=np.ones(8), bias=np.zeros(8), source_shape=(8,)),),
    )
    x = random.integers(200, 256, (4, 3000)).astype(np.float32)
    assert_same_outputs(model, x, tmp_path / "net.onnx")


@pytest.mark.parametrize("name", sorted(file.stem for file in PRETRAINED.glob("*.bml")))
def test_pretrained_models(name, tmp_path):
    model = bitmill.load(f"pretrained:{name}")
    channels, height, width = model.input.source_shape
    images = np.random.default_rng(0).integers(256, size=(1, height, width, channels), dtype="u1")
    x = model.preprocessing(images).transpose(0, 3, 1, 2)
    qonnx.export(model, tmp_path / "net.onnx")
    # This runs the file's nodes, in seconds less than qonnx's executor takes on so many.
    again, report = qonnx.load_with_report(tmp_path / "net.onnx", samples=x)
    assert again == model and report.codes == np.prod(model.outputs[0].source_shape)


@pytest.fixture
def exported(tmp_path):
    """A model with an affine, and its file."""
    builder = random_models.Builder(0, (2, 3, 3), unsigned(4))
    builder.layer(affine=signed(4))
    qonnx.export(builder.model(), tmp_path / "net.onnx")
    return builder.model(), tmp_path / "net.onnx"


@pytest.mark.parametrize("seed", range(4))
def test_an_export_comes_back_even_after_qonnx_has_tidied_it(seed, tmp_path):
    model, _ = (random_models.graph, random_models.mixed_graph)[seed % 2](seed, channels=12, size=9)
    qonnx.export(model, path := tmp_path / "net.onnx")
    assert qonnx.load(path) == model
    cleanup(str(path), out_file=str(path))
    assert qonnx.load(path) == model


def test_an_edited_export_is_not_taken_for_its_model(exported):
    _, path = exported
    proto = onnx.load(path)
    last = next(tensor for tensor in proto.graph.initializer if tensor.data_type == tensor.DOUBLE)
    last.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(last) + 1, last.name))
    onnx.save(proto, path)
    with pytest.raises(BitmillError, match="graph has been changed"):
        qonnx.load(path)


def test_the_model_that_an_export_carries_is_checked(exported, tmp_path):
    model, path = exported
    shifted = model.outputs[0].model_copy(update={"bias": model.outputs[0].bias + 1})
    qonnx.export(model.replace(outputs=(shifted,)), tmp_path / "other.onnx")
    proto = onnx.load(path)
    proto.metadata_props[0].CopyFrom(onnx.load(tmp_path / "other.onnx").metadata_props[0])
    onnx.save(proto, path)
    with pytest.raises(MismatchError, match="the model which the file carries"):
        qonnx.load(path)
