"""Hand-written files, whose scales are powers of two, so that the outputs must be equal."""

import dataclasses
import sys

import numpy as np
import onnx
import pytest
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.util.cleanup import cleanup
from qonnx.util.to_channels_last import to_channels_last

from bitmill import BitmillError, MismatchError, Preprocessing, golden, qonnx
from bitmill.fold import staircase
from bitmill.model import BIPOLAR, TERNARY, Threshold, odd
from bitmill.qonnx import importer
from support.onnx_graphs import Graph, execute

PADDED = {"pads": [1, 1, 1, 1]}
WINDOW = PADDED | {"kernel_shape": [3, 2], "dilations": [1, 1]}


def stem(g, filters=5, **options):
    return g("Conv", g.quant("x"), g.weights(filters, g.shape[1], 3, 3), **options)


@pytest.mark.parametrize("mode", ["ROUND", "FLOOR", "CEIL", "UP", "DOWN", "HALF_UP", "HALF_DOWN"])
def test_rounding_modes(same, mode):
    g = Graph(2, 5, 6)
    x = g.quant("x", rounding_mode=mode, op="IntQuant")
    y = g("Conv", x, g.weights(3, 2, 2, 2, rounding_mode=mode))
    g.quant(y, scale=0.5, narrow=1, rounding_mode=mode)
    same(g)


@pytest.mark.parametrize("domain", ["onnx.brevitas", "finn.custom_op.general", "finn"])
def test_old_domains(same, domain):
    g = Graph(2, 5, 6, domain=domain)
    g("BipolarQuant", stem(g), 0.5)
    same(g)


def test_quantizers_with_no_domain(same, path):
    def network(**options):
        g = Graph(2, 5, 6, **options)
        g("BipolarQuant", stem(g), 0.5)
        return g

    assert same(network()) == qonnx.load(network(domain="").save(path))


@pytest.mark.parametrize("make_input_channels_last", [False, True])
def test_the_channels_last_ops_of_qonnx(path, make_input_channels_last):
    g = Graph(3, 9, 8)
    y = g("Conv", g.quant("x"), g.weights(4, 3, 3, 2), strides=[1, 2], group=1, **WINDOW)
    y = g("BatchNormalization", y, *g.random.integers(-2, 3, (3, 4)), np.full(4, 4), epsilon=0.0)
    y = g("MaxPool", g.quant(y), kernel_shape=[3, 2], strides=[2, 1], pads=[0] * 4)
    g("MatMul", g("Flatten", y), g.weights(64, 3))
    cleanup(str(g.save(path)), out_file=str(path))
    to_channels_last(str(path), make_input_channels_last=make_input_channels_last, out_file=path)
    assert sum(node.domain.endswith("channels_last") for node in onnx.load(path).graph.node) == 3
    model = qonnx.load(path)
    x = g.random.normal(size=(4, *model.input.source_shape)).astype("f4")
    assert model.input.channels_last == make_input_channels_last
    assert np.array_equal(golden.Engine(model)(x), execute(path, x)[0])


@pytest.mark.parametrize("bipolar", ["BipolarQuant", "Quant"])
def test_a_sign_after_a_relu_is_refused(path, bipolar):
    g = Graph(2, 5, 6)
    y = g("MaxPool", g("Relu", stem(g)), kernel_shape=[2, 2])
    g.quant(y, bits=1) if bipolar == "Quant" else g(bipolar, y, 1)
    with pytest.raises(BitmillError, match=r"one value whatever the input.* 1-bit QuantReLU"):
        qonnx.load(g.save(path))


@pytest.mark.parametrize(
    ("bits", "zero", "layers"), [(3, 2, 2), (8, 128, 2), (8, 37, 2), (2, 1.5, 2)]
)
def test_zero_points_next_to_padding(same, bits, zero, layers):
    g = Graph(2, 5, 6)
    y = g.quant(stem(g), scale=0.125, bits=bits, zero=zero, signed=0)
    g("Conv", y, g.weights(4, 5, 3, 3, zero=5, signed=0), **PADDED)
    assert len(same(g).layers) == layers


def test_per_channel_scales_of_weights_and_activations(same):
    g = Graph(3, 5, 6)
    scales = 2.0 ** -np.arange(1, 4).reshape(3, 1, 1)
    y = g("Conv", g.quant("x", scale=scales), g.weights(3, 3, 3, 3, scale=scales[:, None]))
    y = g.quant(g("Div", g("Sub", scales, y), -scales[None]), scale=scales * 8)
    g("Conv", y, g.weights(6, 1, 2, 2), np.arange(6), group=3, dilations=[2, 1], **PADDED)
    same(g)


def test_encodings_follow_the_quantizers(same):
    g = Graph(9)
    y = g("MatMul", g.quant("x", bits=2, narrow=1), g.weights(9, 7, bits=1))
    g("MatMul", g.quant(y, bits=1), g.weights(7, 3, bits=2, zero=1.5, signed=0))
    model = same(g)
    first, second = model.layers
    assert model.input.encoding == TERNARY
    assert first.gather.weights.encoding == first.quantize.encoding == BIPOLAR
    assert second.gather.weights.encoding == odd(2)


@pytest.mark.parametrize(("scale", "bias"), [(1.0, 0.0), (1.0, -1.0), (2.0, -3.0), (0.5, 0.25)])
def test_multithreshold_and_whole_weights_with_no_quantizer(same, scale, bias):
    g = Graph(2, 5, 6)
    x = g("MultiThreshold", "x", [[0.0]], out_dtype="BINARY")
    x = g("Add", g("Mul", x, 2), -1)
    y = g("Conv", x, g.random.integers(-2, 3, (4, 2, 3, 3)), **PADDED)
    levels = [[-2, 0, 3], [-900, 1, 900], [4, -4, 0], [1, 1, 1]]
    y = g("MultiThreshold", y, levels, out_dtype="INT4", out_scale=scale, out_bias=bias)
    g("Conv", y, g.random.choice([-1, 1], (3, 4, 2, 2)), **PADDED)
    same(g)


def test_channels_last_as_qkeras_and_finn_write_it(same):
    g = Graph(7, 6, 3)
    x = g("Transpose", g.quant(g("Mul", "x", [1, -2, 0.5])), perm=[0, 3, 1, 2])
    w = g("Transpose", g("Mul", 0.5, g.weights(3, 3, 3, 4)), perm=[3, 2, 0, 1])
    y = g("Transpose", g("Conv", x, w), perm=[0, 2, 3, 1])
    levels = np.sort(g.random.normal(0, 2, (4, 3)))
    y = g(
        "MultiThreshold", g("Add", y, [1, 2, -3, 0]), levels, out_dtype="UINT2", data_layout="NHWC"
    )
    y = g.quant(g("MatMul", y, g.weights(4, 5)), scale=1)
    flat = g(
        "Gemm", g("Reshape", y, (1, -1)), g.weights(2, 100), [1, 2], transB=1, alpha=0.5, beta=2.0
    )
    assert same(g, flat, y).input.channels_last


def test_one_dimensional_convolution_and_pools(same):
    g = Graph(3, 19)
    y = g("Conv", g.quant("x"), g.weights(4, 3, 4), strides=[2], auto_pad="SAME_LOWER")
    y = g("MaxPool", g.quant(y), kernel_shape=[3], strides=[2], ceil_mode=1)
    g("AveragePool", y, kernel_shape=[2], pads=[1, 0], count_include_pad=1)
    same(g)


def test_pad_clip_prelu_and_a_step_for_each_feature(same):
    g = Graph(2, 5, 6)
    x = g("Pad", g("Clip", g.quant("x"), "", 1.0), (0, 0, 1, 0, 0, 0, 0, 2))
    y = g("PRelu", g("Conv", x, g.weights(3, 2, 3, 3)), np.reshape([-0.5, 0, 0.25], (3, 1, 1)))
    y = g("Flatten", g("MaxPool", g.quant(y), kernel_shape=[2, 2], strides=[2, 2]))
    y = g("BatchNormalization", y, *g.random.normal(size=(3, 18)), g.random.uniform(1, 2, 18))
    g("MatMul", g.quant(g("LeakyRelu", y, alpha=0.5)), g.weights(18, 4))
    same(g)


@pytest.mark.parametrize("parameters", [(6, 3), (6, 0.5, 3)])
def test_both_versions_of_trunc(same, parameters):
    g = Graph(2, 6, 6)
    y = g("AveragePool", g.quant(stem(g), signed=0), kernel_shape=[2, 2], strides=[2, 2])
    y = g("Trunc", y, 1 / 16, 0, *parameters, rounding_mode="FLOOR")
    g("Conv", y, g.weights(3, 5, 1, 1))
    same(g)


@pytest.mark.parametrize("whole", [True, False])
def test_an_average_with_no_quantizer_after_it(same, whole):
    g = Graph(2, 10, 6 + (not whole))
    y = g.quant(stem(g), scale=1 / 16, bits=8)
    if whole:
        g("MatMul", g("Flatten", g("GlobalAveragePool", y)), g.weights(5, 3))
    else:
        g("Conv", g("AveragePool", y, kernel_shape=[2, 2], strides=[2, 2]), g.weights(3, 5, 2, 1))
    assert len(same(g).layers) == 2


def test_residual_adds_stay_exact(same):
    g = Graph(3, 6, 6)
    x = g.quant("x", scale=0.375)
    y = g("Relu", g("Add", x, g.quant(g("Conv", x, g.weights(3, 3, 3, 3), **PADDED), scale=0.5)))
    z = g("Sub", g("Conv", y, g.weights(3, 3, 1, 1, bits=2), [0.3, 1, -2]), y)
    g("ReduceMean", g.quant(z, scale=1), axes=[2, 3], keepdims=0)
    same(g, atol=1e-6)


def test_a_sum_that_two_quantizers_read(same):
    g = Graph(40, 5, 5)
    y = g("Conv", g.quant("x", 1 / 64, 8), g.weights(3, 40, 3, 3, scale=1 / 64, bits=8))
    same(g, g.quant(y, scale=2), g("BipolarQuant", y, 1))


def test_a_wide_quantizer_folds_into_the_next(same):
    g = Graph(2, 5, 6)
    g.quant(g("Relu", g.quant(stem(g), scale=0.125, bits=12)), signed=0)
    assert len(same(g).layers) == 1


@pytest.mark.parametrize("batch", [3, "N"])
def test_other_batch_sizes(path, batch):
    def network(batch):
        g = Graph(2, 5, 6, batch=batch)
        y = g.quant(stem(g))
        rows = g("Concat", g("Gather", g("Shape", y), (0,)), (-1,), axis=0)
        g("MatMul", g("Reshape", y, rows), g.weights(60, 3))
        return qonnx.load(g.save(path))

    assert network(batch) == network(1)


def test_closing_softmax_and_top_k(same, path):
    g = Graph(8)
    scores = g("Softmax", g("MatMul", g.quant("x"), g.weights(8, 5)))
    expected = same(g, atol=1e-6)
    g("TopK", scores, (1,))
    model, report = qonnx.load_with_report(g.save(path))
    assert model == expected and "TopK" in report.notes[0]


def test_weights_in_an_external_file(same, path):
    g = Graph(2, 5, 6)
    stem(g)
    same(g, save_as_external_data=True, location="weights.bin", size_threshold=100)
    (path.parent / "weights.bin").write_bytes(b"short")
    with pytest.raises(BitmillError, match="another file"):
        qonnx.load(path)
    (path.parent / "weights.bin").unlink()
    with pytest.raises(BitmillError, match=r"weights\.bin"):
        qonnx.load(path)


def test_an_input_without_a_quantizer_needs_the_pixel_mapping(path):
    g = Graph(3, 5, 6)
    g("Conv", "x", g.weights(4, 3, 3, 3), **PADDED)
    with pytest.raises(BitmillError, match=r"'Conv1' .* --pixel-scale"):
        qonnx.load(g.save(path))
    rule = Preprocessing(pixel_scale=1, mean=(100, 128, 90), std=(64,))
    model, report = qonnx.load_with_report(path, preprocessing=rule)
    images = g.random.integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    (wanted,) = execute(path, rule(images).transpose(0, 3, 1, 2))
    assert np.array_equal(golden.Engine(model)(images), wanted) and "pixel" in report.notes[0]


def test_an_input_annotated_as_finn_does(path):
    g = Graph(12)
    g("MatMul", "x", g.weights(12, 4))
    annotated = ModelWrapper(str(g.save(path)))
    annotated.set_tensor_datatype("x", DataType["BIPOLAR"])
    annotated.save(path)
    model, x = qonnx.load(path), g.random.choice([-1, 1], (5, 12)).astype("f4")
    assert model.input.encoding == BIPOLAR
    assert np.array_equal(golden.Engine(model)(x), execute(path, x)[0])


def test_float_noise_at_a_threshold_is_counted_and_allowed(path):
    g = Graph(300)
    w = g("BipolarQuant", g.random.normal(size=(300, 200)), 0.1)
    g("BipolarQuant", g("MatMul", g("BipolarQuant", "x", 1), w), 1)
    _, report = qonnx.load_with_report(g.save(path))
    assert not report.exact and 0 < report.differing_share < 0.05


def test_the_check_refuses_a_threshold_that_is_one_off(path, monkeypatch):
    def one_off(*arguments, right=staircase.thresholds):
        op = right(*arguments)
        return Threshold(**dict(op) | {"levels": op.levels + 1})

    g = Graph(2, 7, 7)
    g.quant(stem(g), name="activation")
    monkeypatch.setattr(staircase, "thresholds", one_off)
    with pytest.raises(MismatchError, match="node 'activation', channel"):
        qonnx.load(g.save(path))


def test_the_check_refuses_a_wrong_output_scale(path, monkeypatch):
    def wrong(graph, right=importer.fold):
        folded = right(graph)
        (output,) = folded.model.outputs
        output = output.model_copy(update={"scale": output.scale * np.float32(1.001)})
        return dataclasses.replace(folded, model=folded.model.replace(outputs=(output,)))

    g = Graph(2, 7, 7)
    stem(g, name="scores")
    monkeypatch.setattr(importer, "fold", wrong)
    with pytest.raises(MismatchError, match="output 'scores' differs"):
        qonnx.load(g.save(path))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda g, y: g("Sin", y, name="it"), "no integer form of Sin"),
        (lambda g, y: g("Concat", y, y, axis=0, name="it"), "batch axis"),
        (lambda g, y: g("ReduceMean", y, axes=[0], name="it"), "samples of a batch"),
        (lambda g, y: g("Conv", y, g.weights(2, 5, 1, 1), name="it"), "no quantizer"),
        (lambda g, y: g("Conv", g.quant(y), g.random.random((2, 5, 1, 1)), name="it"), "floats"),
        (
            lambda g, y: g(
                "Conv", g.quant(y), g.weights(2, 5, 1, 1, scale=1e-3, bits=12), name="it"
            ),
            "at most 8 bits",
        ),
        (lambda g, y: g("Add", g("Mul", y, np.pi), g.quant(y), name="it"), "shared quantizer"),
        (lambda g, y: g("Tanh", y, name="it"), "End the network before this step"),
        (lambda g, y: g("Neg", g("Softmax", y), name="it"), "last step"),
        (lambda g, y: g("Reshape", y, (5, -1), name="it"), "batch axis"),
        (lambda g, y: g("Add", y, np.nan, name="it"), "NaN"),
        (lambda g, y: g.quant(y, scale=0, name="it"), "scale must be positive"),
    ],
)
def test_refusals_name_the_node(path, last, message):
    g = Graph(2, 5, 6)
    last(g, stem(g))
    with pytest.raises(BitmillError, match=f"node 'it' .*{message}"):
        qonnx.load(g.save(path))


def test_one_refusal_lists_every_node_by_its_module(path):
    g = Graph(2, 5, 6)
    y = g("Cos", g("Sin", g("Sin", stem(g), name="a"), name="b"), name="c")
    g.nodes[-1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'head.3', 'cos']")
    g("ReduceMax", g.quant(y), axes=[0], name="d")
    with pytest.raises(BitmillError) as refusal:
        qonnx.load(g.save(path))
    first, *lines = str(refusal.value).splitlines()
    assert first == "4 nodes cannot be deployed."
    assert [line.split(":")[0].strip() for line in lines] == ["'a', 'b'", "'head.3/c'", "'d'"]


def test_a_domain_is_never_imported(path, monkeypatch):
    (path.parent / "planted_module.py").write_text("")
    monkeypatch.syspath_prepend(path.parent)
    g = Graph(4)
    g("Add", g.quant("x"), g.quant([1.0], domain="planted_module"))
    with pytest.raises(BitmillError, match="from the domain 'planted_module'"):
        qonnx.load(g.save(path))
    assert "planted_module" not in sys.modules


def test_damaged_files_are_refused(path):
    g = Graph(2, 5, 6)
    g("MatMul", g("Flatten", g.quant(stem(g))), g.weights(60, 3))
    whole = g.save(path).read_bytes()
    mistyped = onnx.load(path)
    mistyped.graph.node[0].attribute[0].type = onnx.AttributeProto.FLOAT
    for content in b"", b"not a network", whole[: len(whole) // 2], mistyped.SerializeToString():
        path.write_bytes(content)
        with pytest.raises(BitmillError, match="not a whole ONNX file"):
            qonnx.load(path)
    g("MatMul", g.nodes[-1].output[0], g.weights(4, 4))
    with pytest.raises(BitmillError, match=r"cannot run node 'MatMul8'.* dimension mismatch"):
        qonnx.load(g.save(path))


def test_a_flipped_bit_gives_a_model_or_a_refusal(path):
    g = Graph(2, 5, 6)
    g("MatMul", g("Flatten", g.quant(stem(g))), g.weights(60, 3))
    whole, refused = g.save(path).read_bytes(), 0
    rng = np.random.default_rng(0)
    flips = [(whole.index(b"MatMul", whole.index(b'"\x06MatMul')), 7)]
    for place, bit in flips + rng.integers((len(whole), 8), size=(80, 2)).tolist():
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            qonnx.load(path)
        except BitmillError as error:
            assert not isinstance(error, MismatchError)
            refused += 1
    assert 10 < refused < 80
