"""Hand-written files that join, slice, scale and multiply tensors, and their endings."""

import numpy as np
import pytest

from bitmill import MismatchError, qonnx
from bitmill.fold import staircase
from bitmill.model import Threshold
from support.onnx_graphs import Graph


def stem(g, filters=8):
    return g("Conv", g.quant("x"), g.weights(filters, g.shape[1], *[1] * (len(g.shape) - 2)))


def head(g, y, channels):
    return g("Conv", y, g.weights(3, channels, 2, 2), pads=[1, 0, 0, 1])


def resize(g, y, *scales, **options):
    return g("Resize", y, "", [1, 1, *scales], **options)


MOVES = {
    "slice": (3, lambda g, y: g("Slice", y, (6, 1), (0, 9), (1, -1), (-2, 2))),
    "gather": (3, lambda g, y: g("Gather", y, (5, -1, 5), axis=1)),
    "split and swap": (8, lambda g, y: g("Concat", *g("Split", y, (3, 5), axis=1)[::-1], axis=1)),
    "join rows": (8, lambda g, y: g("Concat", y, g("Gather", y, (1, 0), axis=2), axis=2)),
    "join zeros": (10, lambda g, y: g("Concat", np.zeros((g.shape[0], 2, 4, 6)), y, axis=1)),
    "shuffle": (8, lambda g, y: g("Reshape", g("Transpose", g("Reshape", y, (0, 2, 4, 4, 6)),
                                               perm=[0, 2, 1, 3, 4]), (0, 8, 4, 6))),
    "through the batch axis": (4, lambda g, y: g("Transpose", g("Transpose", y, perm=[1, 0, 2, 3]),
                                                 perm=[1, 2, 0, 3])),
    "depth to space": (2, lambda g, y: g("DepthToSpace", y, blocksize=2)),
    "pixel shuffle": (2, lambda g, y: g("DepthToSpace", y, blocksize=2, mode="CRD")),
    "space to depth": (32, lambda g, y: g("SpaceToDepth", y, blocksize=2)),
    "tile": (16, lambda g, y: g("Tile", y, (1, 2, 1, 2))),
    "pad with one": (9, lambda g, y: g("Pad", y, (0, 1, 1, 0, 0, 0, 2, -1), 1)),
    "reflect": (8, lambda g, y: g("Pad", y, (0, 0, 1, 2, 0, 0, 2, 1), mode="reflect")),
    "nearest": (8, lambda g, y: resize(g, y, 1.5, 2)),
    "dilated pool": (8, lambda g, y: g("MaxPool", y, kernel_shape=[2, 2], dilations=[2, 3])),
}  # fmt: skip


@pytest.mark.parametrize("quantized_first", [True, False])
@pytest.mark.parametrize("name", MOVES)
def test_moves(same, name, quantized_first):
    g, (channels, move) = Graph(3, 4, 6, batch=1 + quantized_first), MOVES[name]
    y = move(g, g.quant(stem(g))) if quantized_first else g.quant(move(g, stem(g)))
    head(g, y, channels)
    same(g)


@pytest.mark.parametrize("kind", ["Max", "Min"])
def test_the_extreme_of_several_tensors(same, kind):
    g = Graph(3, 4, 6)
    head(g, g(kind, *(g.quant(stem(g, 4)) for _ in range(3))), 4)
    same(g)


def test_the_check_sees_a_quantizer_that_was_moved_before_a_slice(path, monkeypatch):
    def one_off(*arguments, right=staircase.thresholds):
        op = right(*arguments)
        return Threshold(**dict(op) | {"levels": op.levels + 1})

    g = Graph(3, 4, 6)
    g.quant(MOVES["slice"][1](g, stem(g)), name="activation")
    monkeypatch.setattr(staircase, "thresholds", one_off)
    with pytest.raises(MismatchError, match="node 'activation', channel"):
        qonnx.load(g.save(path))


@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric"])
@pytest.mark.parametrize("shape", [(3, 5, 2), (3, 7)])
def test_linear_upsampling(same, mode, shape):
    g = Graph(*shape)
    options = {"mode": "linear", "coordinate_transformation_mode": mode}
    g.quant(resize(g, g.quant(stem(g, 2)), *(2, 4)[: len(shape) - 1], **options), bits=6)
    same(g)


@pytest.mark.parametrize(
    "options",
    [
        {"strides": [2, 3]},
        {"strides": [2, 2], "pads": [1, 0, 2, 1], "output_padding": [1, 0], "group": 2},
        {"strides": [2, 1], "dilations": [1, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [3, 2], "output_shape": [11, 12]},
    ],
)
def test_transposed_convolutions(same, options):
    g = Graph(4, 4, 6)
    bias = np.arange(3 * options.get("group", 1))
    g("ConvTranspose", g.quant("x"), g.weights(4, 3, 3, 2), bias, **options)
    same(g)


def test_squeeze_and_excite(same):
    g = Graph(3, 4, 4)
    y = g.quant(stem(g))
    gate = g("MatMul", g.quant(g("ReduceMean", y, axes=[2, 3], keepdims=0)), g.weights(8, 8))
    gate = g.quant(g("HardSigmoid", gate, alpha=0.25), scale=1 / 16, signed=0)
    y = g.quant(g("Mul", y, g("Unsqueeze", gate, (2, 3))))
    same(g, g("ReduceMax", y, axes=[2]), g("ReduceSum", y, (3,), keepdims=0))


@pytest.mark.parametrize(
    "curve",
    [
        lambda g, y: g("Mul", y, g("Sigmoid", y)),
        lambda g, y: g("Mul", y, g("Tanh", g("Softplus", y))),
        lambda g, y: g("Mul", g.quant(y, 1 / 16, 6), g.quant(g("Sigmoid", y), 1 / 8, signed=0)),
        lambda g, y: g("Max", y, g("Mul", y, 0.25)),
        lambda g, y: g("HardSwish", y),
        lambda g, y: g("Elu", y, alpha=0.5),
    ],
)
def test_curves_before_a_quantizer(same, curve):
    g = Graph(3, 4, 6, opset=14)
    head(g, g.quant(curve(g, stem(g)), scale=1 / 16, bits=6), 8)
    same(g)


@pytest.mark.parametrize(
    ("opset", "ending"),
    [
        (13, lambda g, y: g("Sigmoid", y)),
        (13, lambda g, y: g("LogSoftmax", y, axis=1)),
        (11, lambda g, y: g("Transpose", g("Softmax", g("Transpose", y, perm=[0, 2, 3, 1]), axis=3),
                            perm=[0, 3, 1, 2])),
        (13, lambda g, y: g("Flatten", g.quant(g("Relu", y), 1 / 128, 10, signed=0))),
        (13, lambda g, y: g.quant(g("Softmax", y, axis=2), 1 / 15, zero=-8)),
    ],
)  # fmt: skip
def test_endings(same, opset, ending):
    g = Graph(3, 4, 6, opset=opset)
    ending(g, g("Conv", g.quant("x", 1 / 64, 8), g.weights(4, 3, 3, 3, scale=1 / 128, bits=8)))
    assert len(same(g, atol=2e-6).layers) == 1


def test_a_dense_layer_on_each_row_of_the_input(same):
    g = Graph(5, 6)
    g("MatMul", g.quant(g("MatMul", g.quant("x"), g.weights(6, 8))), g.weights(8, 3))
    assert len(same(g).layers) == 2
