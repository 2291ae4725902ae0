"""Imports that round, on files that an exact import refuses."""

import numpy as np
import pytest

from bitmill import BitmillError, MismatchError, Preprocessing, golden, qonnx
from bitmill.qonnx import products
from support.onnx_graphs import Graph, execute

PADDED = {"pads": [1, 1, 1, 1]}


def floats(g, *shape):
    return g.random.normal(0, 0.3, shape)


def no_quantization(g):
    y = g("Relu", g("Conv", "x", floats(g, 4, 3, 3, 3), floats(g, 4), name="first"))
    g("MatMul", g("Flatten", y), floats(g, 48, 3), name="last")
    return ("first", "last"), 8


def weights_alone(g):
    g("Conv", g("Tanh", g("Conv", "x", g.weights(4, 3, 1, 1))), g.weights(2, 4, 3, 3), **PADDED)
    return (), 8


def twelve_bits(g):
    w = g.weights(4, 3, 3, 3, scale=1e-3, bits=12)
    g("Conv", g.quant("x", scale=2e-3, bits=12), w, name="wide")
    return ("wide",), 8


def add_with_two_scales(g):
    x = g.quant("x", scale=0.03, bits=8)
    y = g("Conv", x, g.weights(3, 3, 3, 3, scale=0.017, bits=8), **PADDED)
    g("Relu", g("Add", x, g("Mul", y, floats(g, 3, 1, 1))))
    return (), 16


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("make", [no_quantization, weights_alone, twelve_bits, add_with_two_scales])
def test_it_rounds_only_when_asked_and_says_what(path, make, batch):
    g = Graph(3, 5, 6, batch=batch)
    weights, bits = make(g)
    with pytest.raises(BitmillError, match="--calibration"):
        qonnx.load(g.save(path))
    x, fresh = np.split(g.random.uniform(-2, 2, (43, 3, 5, 6)).astype("f4"), [33])
    model, report = qonnx.load_with_report(path, calibration=x)
    assert report.rounded_weights == weights and set(report.rounded_tensors.values()) == {bits}
    ours, (theirs,) = golden.Engine(model)(fresh), execute(path, fresh)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert not report.exact and error < 0.02 and error / 2 < report.error < 2 * error


def test_what_can_be_exact_stays_so(path):
    g = Graph(3, 5, 6)
    g("Conv", g.quant("x", zero=37, bits=8, signed=0), g.weights(4, 3, 3, 3), **PADDED)
    model, report = qonnx.load_with_report(g.save(path), calibration=floats(g, 4, 3, 5, 6))
    assert report.exact and model == qonnx.load(path)


def test_normalized_pixels_with_no_input_quantizer(path):
    g = Graph(3, 5, 6)
    g("Conv", "x", g.weights(4, 3, 3, 3), **PADDED)
    rule = Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    with pytest.raises(BitmillError, match="--calibration"):
        qonnx.load(g.save(path), preprocessing=rule)
    images = g.random.integers(256, size=(16, 5, 6, 3), dtype=np.uint8)
    ours = golden.Engine(qonnx.load(path, preprocessing=rule, calibration=images))(images)
    (theirs,) = execute(path, rule(images).transpose(0, 3, 1, 2))
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)
    with pytest.raises(BitmillError, match="divided by 255"):
        qonnx.load(path, preprocessing=rule, calibration=images / 255)


def test_a_layer_that_was_misread_is_named(path, monkeypatch):
    def mirrored(context, node, weights, right=products._weights):
        return right(context, node, weights[..., ::-1] if node.name == "first" else weights)

    g = Graph(3, 5, 6)
    no_quantization(g)
    monkeypatch.setattr(products, "_weights", mirrored)
    with pytest.raises(MismatchError, match="node 'first' does not match"):
        qonnx.load(g.save(path), calibration=floats(g, 16, 3, 5, 6))


def test_quantizers_that_are_spelt_out_keep_their_bits(path):
    g = Graph(12)
    y = g("MatMul", g("Sign", "x"), np.sign(floats(g, 12, 9)) * 0.37)
    y = g("Div", g("Round", g("Mul", g("Min", g("Max", g("Add", y, 0.1), 0), 1), 3)), 3)
    g("MatMul", y, g.random.integers(-3, 4, (9, 4)) / 7)
    model, x = qonnx.load(g.save(path)), floats(g, 8, 12).astype("f4")
    assert [kind.encoding.bits for kind in model.types.values()] == [1, 2, 32]
    np.testing.assert_allclose(golden.Engine(model)(x), execute(path, x)[0], atol=1e-6)


def test_a_sign_that_gives_zero_is_not_taken_for_a_binary_one(path):
    g = Graph(12)
    y = g("Sign", g("MatMul", g("Sign", "x"), np.sign(floats(g, 12, 9))))
    g("MatMul", y, g.random.integers(-3, 4, (9, 4)))
    with pytest.raises(BitmillError, match=r"sometimes gives 0 is.\n.*--calibration"):
        qonnx.load(g.save(path))
    x = floats(g, 32, 12).astype("f4")
    assert np.array_equal(golden.Engine(qonnx.load(path, calibration=x))(x), execute(path, x)[0])
