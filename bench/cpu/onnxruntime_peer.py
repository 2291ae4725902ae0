"""A model's int8 twin in ONNX Runtime: the same graph, on random weights.

Batch norms and ReLUs are left out, as if all were folded away, and a curve is a single look-up.
That favours the twin.
"""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bitmill.model import (
    INPUT,
    DepthToSpace,
    Flatten,
    Lookup,
    Multiply,
    Resample,
    Select,
    SpaceToDepth,
    SumPool,
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def _graph(model):
    rng = np.random.default_rng(0)
    nodes, names = [], {}
    constants = {"scale": np.float32(0.05), "zero": np.uint8(128), "none": np.int8(0)}
    grid = ("scale", "zero")

    def node(op, *inputs, **attributes):
        domain = (
            "com.microsoft" if op.endswith(("Add", "AveragePool", "LinearMul", "Sigmoid")) else ""
        )
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], domain=domain, **attributes))
        return nodes[-1].output[0]

    def constant(array):
        constants[f"c{len(constants)}"] = np.asarray(array)
        return f"c{len(constants) - 1}"

    def window(op):
        return {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.padding}

    def resized(x, shape, sizes, mode):
        scales = np.float32([1, 1, *np.divide(sizes, shape[1:])])
        if mode == "linear":  # the size is rounded down
            scales[2:] = np.add(sizes, 0.01) / shape[1:]
        return node("Resize", x, "", constant(scales), mode=mode)

    def select(op, x, shape):
        if op.others:
            x = node("Concat", x, *(names[name] for name in op.others), axis=1)
        axes = {1: op.channels, 2: op.rows, 3: op.columns}
        if op.rows is not None and np.array_equal(op.rows, np.arange(shape[1]).repeat(2)):
            x, axes = (
                resized(x, shape, (len(op.rows), len(op.columns)), "nearest"),
                {1: op.channels},
            )
        for axis, indices in axes.items():
            if indices is not None and (np.diff(indices) == 1).all() and indices[0] >= 0:
                x = node(
                    "Slice", x, *(constant([int(k)]) for k in (indices[0], indices[-1] + 1, axis))
                )
            elif indices is not None:
                x = node("Gather", x, constant(indices.clip(0)), axis=axis)
        return x

    def gather(op, x, shape):
        if isinstance(op, Select):
            return select(op, x, shape)
        if isinstance(op, DepthToSpace | SpaceToDepth):
            return node(type(op).__name__, x, blocksize=op.block[0])
        if isinstance(op, Resample):
            sizes = (len(op.starts), shape[2]) if op.axis == "y" else (shape[1], len(op.starts))
            return resized(x, shape, sizes, "linear")
        if isinstance(op, Multiply):
            return node("QLinearMul", x, *grid, names[op.other], *grid, *grid)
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
        if layer.gather:
            x = gather(layer.gather, x, model.types[layer.source].shape)
        if layer.add:
            x = node("QLinearAdd", x, *grid, names[layer.add.other], *grid, *grid)
        if isinstance(layer.quantize, Lookup):
            x = node("QLinearSigmoid", x, *grid, *grid)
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
