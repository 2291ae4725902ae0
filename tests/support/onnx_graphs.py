"""Small QONNX files written by hand, and qonnx's own way of running a file."""

import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.infer_shapes import InferShapes

DOMAIN = "qonnx.custom_op.general"
CUSTOM = ("Quant", "IntQuant", "BipolarQuant", "Trunc", "MultiThreshold")


class Typed(NamedTuple):
    values: object
    dtype: type


class Graph:
    """Call it with an op's type and operands to add a node. The input is "x"."""

    def __init__(self, *shape, batch=1, opset=13, domain=DOMAIN):
        self.shape, self.opset, self.domain = (batch, *shape), opset, domain
        self.nodes, self.constants = [], []
        self.random = np.random.default_rng(0)

    def __call__(self, op_type, *operands, name=None, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        name = name or f"{op_type}{len(self.nodes)}"
        outputs = [name, *{"TopK": [f"{name}.indices"], "Split": [f"{name}.1"]}.get(op_type, [])]
        attributes.setdefault("domain", self.domain if op_type in CUSTOM else "")
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs if op_type == "Split" else outputs[-1]

    def constant(self, values):
        """A float32 constant, unless it is given as a tuple of integers or is `Typed`."""
        dtype = np.int64 if isinstance(values, tuple) else np.float32
        array = np.array(*values) if isinstance(values, Typed) else np.array(values, dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def quant(self, x, scale=0.25, bits=4, zero=0, signed=1, narrow=0, op="Quant", **options):
        return self(op, x, scale, zero, bits, signed=signed, narrow=narrow, **options)

    def weights(self, *shape, **options):
        return self.quant(self.random.normal(0, 0.7, shape), **options)

    def save(self, path, *outputs, **options):
        def declare(name, shape=None):
            kind = TensorProto.INT64 if name.endswith("indices") else TensorProto.FLOAT
            return helper.make_tensor_value_info(name, kind, shape)

        ends = [declare(name) for name in outputs or self.nodes[-1].output[-1:]]
        graph = helper.make_graph(self.nodes, "g", [declare("x", self.shape)], ends, self.constants)
        new_trunc = any(n.op_type == "Trunc" and len(n.input) == 6 for n in self.nodes)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(DOMAIN, 1 + new_trunc)]
        onnx.save(
            helper.make_model(graph, opset_imports=opsets, ir_version=8 if self.opset < 19 else 10),
            path,
            **options,
        )
        return path


def execute(model, x):
    """Each output of a path or a ModelWrapper for a batch, by qonnx's executor."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not isinstance(model, ModelWrapper):
            model = ModelWrapper(str(model))
            if model.model.producer_name != "bitmill":  # An export must run as it is.
                model = model.transform(InferShapes())
        source = model.graph.input[0].name
        batches = np.split(x, len(x) // model.get_tensor_shape(source)[0])
        runs = [execute_onnx(model, {source: batch}).values() for batch in batches]
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]


def in_onnxruntime(path, x):
    """The first output of a whole file, one sample at a time, with no node fused."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: sample[None]})[0] for sample in x])
