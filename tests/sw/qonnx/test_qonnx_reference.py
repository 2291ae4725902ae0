"""A slice of the models that others trained. bench/qonnx_models.py runs all their images."""

import numpy as np
import onnx
import pytest

import bitmill_hw
import bitmill_sim
from bitmill import BitmillError, Preprocessing, golden, qonnx
from support.onnx_graphs import execute, in_onnxruntime

NAMES = ["TFC_1W1A", "TFC_2W2A", "mnist_lfcW1A1", "cifar10_cnvW1A1", "cifar10_cnvW1A2"]


@pytest.fixture(scope="module")
def references(reference_data):
    """By name: an imported model, some test images and qonnx's outputs for them."""
    found = {}
    for name in NAMES:
        stem = reference_data / "models" / name
        data = "cifar10.npz" if "cifar10" in name else "mnist.npz"
        images = np.load(reference_data / data)["x_test"][:40]
        path, rule = f"{stem}.onnx", Preprocessing()
        model, report = qonnx.load_with_report(path, preprocessing=rule, samples=images[:4])
        assert report.exact and report.samples == 4
        found[name] = model, images, np.load(f"{stem}.outputs.npy")[:40]
    return found


@pytest.fixture(params=NAMES)
def reference(request, references):
    return references[request.param]


def test_golden_gives_the_reference_outputs(reference):
    model, images, outputs = reference
    np.testing.assert_allclose(golden.Engine(model)(images), outputs, rtol=0, atol=1e-4)
    assert all(layer.gather for layer in model.layers)


def test_export_and_import_again(reference, tmp_path):
    model, images, outputs = reference
    path = tmp_path / "net.onnx"
    qonnx.export(model, path)
    x = (images / np.float32(255)).reshape(*images.shape[:3], -1).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(execute(path, x[:3])[0], outputs[:3], rtol=0, atol=1e-4)
    bare = onnx.load(path)
    bare.ClearField("metadata_props")  # Thresholds and weights are read back from the graph alone.
    onnx.save(bare, path)
    again = qonnx.load(path)
    assert len(again.layers) == len(model.layers)
    np.testing.assert_allclose(golden.Engine(again)(x[:10]), outputs[:10], rtol=0, atol=1e-4)


def test_all_are_bit_exact_on_one_design(references):
    models = [model for model, _, _ in references.values()]
    design = bitmill_hw.size_design(models, array=bitmill_hw.Array.parse("2x16x64"))
    for model, images, _ in references.values():
        assert bitmill_sim.simulate(model, design, inputs=images[:2]).bit_exact


def test_a_float_model_is_refused_with_all_its_layers_and_the_option(reference_data):
    with pytest.raises(BitmillError, match=r"'Convolution28', .* floats.\n.* --calibration"):
        qonnx.load(reference_data / "models/mnist_conv_float.onnx")


def test_a_float_model_keeps_its_accuracy_with_calibration(reference_data):
    path, data = reference_data / "models/mnist_conv_float.onnx", reference_data / "mnist.npz"
    model = qonnx.load(path, preprocessing=Preprocessing(pixel_scale=1), calibration=data)
    with np.load(data) as stored:
        images = stored["x_test"][:200]
    theirs = in_onnxruntime(path, images.reshape(-1, 1, 28, 28).astype("f4")).argmax(axis=1)
    assert (golden.Engine(model)(images).argmax(axis=1) == theirs).mean() >= 0.99
