"""QuantizeLinear and DequantizeLinear, against ONNX Runtime's run of the whole file."""

import numpy as np
import onnx
import pytest
import torch
from ml_dtypes import int4, uint4
from onnx import TensorProto
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

from bitmill import BitmillError, MismatchError, golden, qonnx
from bitmill.qonnx import quantizers
from support.onnx_graphs import Graph, Typed, in_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")


def imported(path, x):
    """The model of a file. A float32 tie at a threshold may move one sample."""
    model = qonnx.load(path)
    ours, theirs = golden.Engine(model)(x.astype("f4")), in_onnxruntime(path, x)
    errors = np.abs(ours - theirs).reshape(len(x), -1).max(axis=1) / np.abs(theirs).max()
    assert len(np.unique(theirs)) > 2 and (errors > 1e-5).sum() <= 1
    return model


def pair(g, x, scale, zero, dtype=np.int8, bounds=(), **options):
    codes = g("QuantizeLinear", x, scale, Typed(zero, dtype), **options)
    if bounds:
        codes = g("Clip", codes, *(Typed(bound, dtype) for bound in bounds))
    return g("DequantizeLinear", codes, scale, Typed(zero, dtype), **options)


def noise(g):
    return g.random.normal(size=(12, *g.shape[1:])).astype("f4")


@pytest.mark.parametrize(
    ("dtype", "zero", "bounds", "bits"),
    [
        (np.uint8, 0, (0, 2), 2),
        (np.uint8, 3, (1, 6), 3),
        (np.int8, 0, (-1, 1), 2),
        (np.int8, -14, (), 8),
        (np.uint8, 200, (), 8),
        (int4, 0, (), 4),
        (uint4, 8, (), 4),
    ],
)
def test_ranges_and_zero_points_of_activations(path, dtype, zero, bounds, bits):
    g = Graph(2, 5, 6, opset=21)
    w = pair(g, g.random.normal(size=(3, 2, 3, 3)), 0.03, 0)
    g("Conv", pair(g, "x", 2.9 / 2**bits, zero, dtype, bounds), w, pads=[1] * 4)
    assert imported(g.save(path), noise(g)).input.encoding.bits == bits


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(np.uint8, 60, 180), (np.int8, -50, 70), (int4, -8, 8)]
)
def test_weights_with_a_scale_and_a_zero_point_for_each_filter(path, dtype, low, high, axis):
    g = Graph(5, opset=21)
    w, zero = (Typed(g.random.integers(low, high, shape), dtype) for shape in ((5, 5), 5))
    w = g("DequantizeLinear", w, g.random.uniform(0.01, 0.1, 5), zero, axis=axis)
    bias = g("DequantizeLinear", Typed([900, -70000, 3, 0, 5], np.int32), 1e-4)
    g("Gemm", pair(g, "x", 0.02, 5), w, bias)
    imported(g.save(path), noise(g))


def test_weights_that_need_nine_bits_are_refused_by_their_zero_point(path):
    g = Graph(2)
    w = g("DequantizeLinear", Typed([[0, 255], [7, 9]], np.uint8), 0.1, Typed(100, np.uint8))
    g("MatMul", pair(g, "x", 0.02, 0), w)
    with pytest.raises(BitmillError, match="zero point"):
        qonnx.load(g.save(path))


def test_a_pool_of_the_integers_and_a_dequantizer_with_its_own_scale(path):
    g = Graph(2, 6, 6)
    codes = g("QuantizeLinear", "x", [0.03, 0.06], Typed([9, 9], np.uint8))
    y = g("DequantizeLinear", g("MaxPool", codes, kernel_shape=[2, 2]), 0.7, Typed(4, np.uint8))
    g("Conv", y, g.random.integers(-3, 4, (3, 2, 2, 2)))
    imported(g.save(path), noise(g))


def test_the_check_does_not_share_the_reading_of_a_quantizer(path, monkeypatch):
    def one_wider(scale, zero, low, high, right=quantizers.linear):
        return right(scale, zero, low, high + 1)

    g = Graph(40)
    g("MatMul", pair(g, "x", 0.5, 0, np.uint8, (0, 2)), g.random.integers(-3, 4, (40, 3)))
    monkeypatch.setattr(quantizers, "linear", one_wider)
    with pytest.raises(MismatchError):
        qonnx.load(g.save(path))


def quantized(path, net, x, **options):
    class Samples(quantization.CalibrationDataReader):
        rest = iter(x)

        def get_next(self):
            return next(({"x": sample[None]} for sample in self.rest), None)

    plain = path.with_name("float.onnx")
    torch.onnx.export(net.eval(), torch.from_numpy(x[:1]), plain, input_names=["x"], dynamo=False)
    quantization.quantize_static(plain, path, Samples(), **options)
    return path


@pytest.fixture
def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 6, 3, padding=1)]
    net = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(54, 4))
    return net, torch.randn(12, 3, 8, 8).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": QuantType.QUInt8},
        {
            "reduce_range": True,
            "activation_type": QuantType.QUInt8,
            "weight_type": QuantType.QUInt8,
        },
        {"per_channel": True, "weight_type": QuantType.QInt4},
        {"extra_options": {"AddQDQPairToWeight": True, "QDQKeepRemovableActivations": True}},
        {"extra_options": {"UseQDQContribOps": True}},
    ],
)
def test_files_from_the_quantizer_of_onnxruntime(path, network, options):
    model = imported(quantized(path, *network, **options), network[1])
    assert "QDQKeepRemovableActivations" in str(options) or len(model.layers) == 3


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
def test_calibration_turns_8_bit_thresholds_into_affines(path, network, ending):
    net, x = network
    net[0].weight.data[1] *= 1e-4  # Pretrained networks have such nearly dead filters.
    net[0].bias.data[1] = 0.01
    quantized(path, nn.Sequential(net[:4], net[5:], ending), x, per_channel=True)
    assert "much faster" in qonnx.load_with_report(path)[1].notes[0]
    model, report = qonnx.load_with_report(path, calibration=x)
    assert not any(layer.quantize for layer in model.layers) and len(model.layers) == 3
    ours, theirs = golden.Engine(model)(x), in_onnxruntime(path, x)
    step = np.diff(np.unique(theirs)).min()
    assert not report.exact and np.abs(ours - theirs).max() < 1.01 * step
    assert np.isclose(ours, theirs, atol=1e-6).mean() > 0.8


def test_a_dynamically_quantized_file_is_refused_for_that_alone(path, network):
    quantized(path, *network)
    quantization.quantize_dynamic(path.with_name("float.onnx"), path)
    with pytest.raises(BitmillError, match="operator form") as refusal:
        qonnx.load(path)
    assert len(str(refusal.value).splitlines()) == 2


def test_integers_in_and_out_and_the_casts_of_torchs_quantized_export(path):
    g = Graph(5)
    x = g("DequantizeLinear", g("Cast", "x", to=TensorProto.UINT8), 0.1, Typed(3, np.uint8))
    g("QuantizeLinear", g("MatMul", x, g.random.integers(-3, 4, (5, 4))), 0.71, Typed(9, np.int8))
    proto = onnx.load(g.save(path))
    proto.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    proto.graph.output[0].type.tensor_type.elem_type = TensorProto.INT8
    onnx.save(proto, path)
    imported(path, g.random.integers(256, size=(12, 5), dtype=np.uint8))


def test_the_operator_form_is_refused_with_a_way_out(path, network):
    with pytest.raises(BitmillError, match=r"operator form.*QuantFormat\.QDQ"):
        qonnx.load(quantized(path, *network, quant_format=QuantFormat.QOperator))
