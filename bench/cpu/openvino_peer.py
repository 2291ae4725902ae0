"""OpenVINO's networks and single layers, built from its own ops with random weights."""

import sys

import numpy as np

# Its model converter, which nothing here needs, sends usage statistics when it is imported.
sys.modules["openvino.tools.ovc"] = None

import openvino  # noqa: E402
import openvino.opset1 as ops  # noqa: E402

rng = np.random.default_rng(0)


def _floats(*shape, scale=1.0):
    return ops.constant(scale * rng.standard_normal(shape, np.float32))


def _quantize(x, low, high, levels=256):
    bounds = [ops.constant(np.float32(bound)) for bound in (low, high, low, high)]
    return ops.fake_quantize(x, *bounds, levels)


def _int8_weights(*shape):
    integers = ops.constant(rng.integers(-127, 128, shape, np.int8))
    scale = np.full((shape[0],) + (1,) * (len(shape) - 1), 1e-3, np.float32)
    return ops.multiply(ops.convert(integers, np.float32), ops.constant(scale))


def _channels(x):
    return x.get_output_shape(0)[1]


def convolution(x, filters, kernel, stride=1, int8=False):
    """With its batch norm folded in. An int8 one needs a quantized `x`."""
    shape = (filters, _channels(x), kernel, kernel)
    weights = _int8_weights(*shape) if int8 else _floats(*shape, scale=0.05)
    margin = [kernel // 2] * 2
    y = ops.convolution(x, weights, [stride] * 2, margin, margin, [1, 1])
    return ops.add(y, _floats(1, filters, 1, 1))


def binary_convolution(x, filters, stride=1):
    """Sign, a 3×3 binary convolution, and batch norm."""
    channels = _channels(x)
    zero, one = (ops.constant(np.full((1, channels, 1, 1), v, np.float32)) for v in (0, 1))
    signs = ops.fake_quantize(x, zero, zero, zero, one, 2)
    weights = openvino.Tensor(openvino.Type.u1, [filters, channels, 3, 3])
    weights.data[:] = rng.integers(256, size=weights.data.shape)
    y = ops.binary_convolution(
        signs,
        openvino.op.Constant(weights),
        [stride] * 2,
        [1, 1],
        [1, 1],
        [1, 1],
        "xnor-popcount",
        0.0,
    )
    return ops.add(
        ops.multiply(y, _floats(1, filters, 1, 1, scale=0.02)), _floats(1, filters, 1, 1)
    )


def _pooled(x):
    return ops.max_pool(x, [2, 2], [1, 1], [1, 1], [3, 3])


def _head(x):
    features = ops.reduce_mean(x, ops.constant(np.array([2, 3])), False)
    y = ops.matmul(_quantize(features, 0, 8), _int8_weights(1000, _channels(x)), False, True)
    return ops.add(y, _floats(1, 1000))


def binary_resnet18(x, int8_shortcuts=False):
    """Bi-Real Net with an int8 stem and classifier."""
    x = convolution(_quantize(x, -4, 3.96875), 64, 7, 2, int8=True)
    x = _pooled(_quantize(x, -4, 3.96875))
    for filters in np.repeat([64, 128, 256, 512], 4).tolist():
        stride, shortcut = filters // _channels(x), x
        if stride == 2:
            shortcut = ops.avg_pool(shortcut, [2, 2], [0, 0], [0, 0], [2, 2], False)
            shortcut = _quantize(shortcut, 0, 8) if int8_shortcuts else shortcut
            shortcut = convolution(shortcut, filters, 1, int8=int8_shortcuts)
        x = ops.add(binary_convolution(x, filters, stride), shortcut)
    return _head(x)


def int8_resnet18(x):
    x = convolution(_quantize(x, -4, 3.96875), 64, 7, 2, int8=True)
    x = _pooled(_quantize(ops.relu(x), 0, 8))
    for filters in np.repeat([64, 128, 256, 512], 2).tolist():
        stride, shortcut = filters // _channels(x), x
        y = _quantize(ops.relu(convolution(x, filters, 3, stride, int8=True)), 0, 8)
        if stride == 2:
            shortcut = _quantize(convolution(x, filters, 1, 2, int8=True), -4, 3.96875)
        x = _quantize(ops.relu(ops.add(convolution(y, filters, 3, int8=True), shortcut)), 0, 8)
    return _head(x)


def _relu6(x):
    return _quantize(ops.clamp(x, 0, 6), 0, 6)


def int8_mobilenet_v2(x):
    x = _relu6(convolution(_quantize(x, -4, 3.96875), 32, 3, 2, int8=True))
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)
    for expansion, filters, blocks, first_stride in *stages, (6, 160, 3, 2), (6, 320, 1, 1):
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = expansion * _channels(x)
            y = _relu6(convolution(x, wide, 1, int8=True)) if expansion > 1 else x
            weights = ops.reshape(_int8_weights(wide, 1, 3, 3), np.array([wide, 1, 1, 3, 3]), False)
            y = ops.group_convolution(y, weights, [stride] * 2, [1, 1], [1, 1], [1, 1])
            y = convolution(_relu6(ops.add(y, _floats(1, wide, 1, 1))), filters, 1, int8=True)
            x = _quantize(ops.add(x, y) if filters == _channels(x) else y, -4, 3.96875)
    return _head(_relu6(convolution(x, 1280, 1, int8=True)))


def compiled(build, x):
    """A call that runs the graph on `x`, on one thread, without copying its input or output."""
    parameter = ops.parameter(x.shape, np.float32)
    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Model([build(parameter)], [parameter])
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)
