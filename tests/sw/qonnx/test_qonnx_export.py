"""Export, which also makes qonnx's executor an independent judge of golden."""

import numpy as np
import pytest

import bitmill
from bitmill import golden, qonnx
from bitmill.model import Conv, Input, Layer, Model, Output, Weights, signed, unsigned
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


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("make", [random_models.threshold_network, random_models.graph])
def test_random_models(make, seed, tmp_path):
    model, x = make(seed, channels=12, size=9)
    assert_same_outputs(model, x[:2], tmp_path / "net.onnx")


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
    assert_same_outputs(model, x, tmp_path / "net.onnx")
