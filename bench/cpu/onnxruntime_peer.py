"""A model's int8 twin in ONNX Runtime: the same convolutions, pools and adds, on random weights.

Batch norms and activations are left out, as if all were folded away, which favours the twin.
"""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bitmill.model import INPUT, Conv, Flatten, SumPool

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def _graph(model):
    rng = np.random.default_rng(0)
    nodes, names = [], {}
    constants = {"scale": np.float32(0.05), "zero": np.uint8(128), "none": np.int8(0)}
    grid = ("scale", "zero")

    def node(op, *inputs, **attributes):
        domain = "com.microsoft" if op.endswith(("Add", "AveragePool")) else ""
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], domain=domain, **attributes))
        return nodes[-1].output[0]

    def constant(array):
        constants[f"c{len(constants)}"] = np.asarray(array)
        return f"c{len(constants) - 1}"

    def window(op):
        return {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.padding}

    def gather(op, x, shape):
        if isinstance(op, Flatten):
            return node("Reshape", x, constant([0, -1, 1, 1]))
        if isinstance(op, SumPool):
            if op.kernel == shape[1:]:
                return node("QLinearGlobalAveragePool", x, *grid, *grid)
            return node("QLinearAveragePool", x, *grid, *grid, **window(op))
        weights = rng.integers(-64, 64, op.weights.shape, np.int8)
        if op.kernel == shape[1:] and not any(op.padding) and op.groups == 1:
            matrix = constant(weights.reshape(len(weights), -1).T)
            x = node("QLinearMatMul", node("Flatten", x), *grid, matrix, "scale", "none", *grid)
            return node("Reshape", x, constant([0, -1, 1, 1]))
        operands = (x, *grid, constant(weights), "scale", "none", *grid)
        return node("QLinearConv", *operands, dilations=op.dilation, group=op.groups, **window(op))

    names[INPUT] = node("QuantizeLinear", "x", *grid)
    for layer in model.layers:
        x = names[layer.source]
        if isinstance(layer.gather, Conv | SumPool | Flatten):
            x = gather(layer.gather, x, model.types[layer.source].shape)
        if layer.add:
            x = node("QLinearAdd", x, *grid, names[layer.add.other], *grid, *grid)
        names[layer.name] = node("MaxPool", x, **window(layer.pool)) if layer.pool else x
    outputs = [node("DequantizeLinear", names[output.layer], *grid) for output in model.outputs]
    return helper.make_graph(
        nodes,
        "twin",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", *model.input.shape])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )


def int8_twin(model):
    """A function of a float32 batch, which runs on one thread."""
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    twin = helper.make_model(_graph(model), opset_imports=opsets, ir_version=9)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(twin.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x.reshape(-1, *model.input.shape)})
