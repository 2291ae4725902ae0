"""Writing an integer model as a QONNX file that computes the same integers, held in floats."""

import copy
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, shape_inference

from bitmill.model import (
    INPUT,
    Input,
    Model,
    Output,
)
from bitmill.qonnx import origin
from bitmill.qonnx.file import DOMAIN, PRODUCER, parse
from bitmill.qonnx.graph_writer import Tensor, Writer, per_channel
from bitmill.qonnx.integer_ops import write_op
from bitmill.support import files
from bitmill.support.arguments import checked

_OPSET, _IR_VERSION = 13, 8


_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
}


@checked
def export(model: Model, path: str | Path) -> None:
    """Write a file, for batches of one, that qonnx's executor runs to the model's own outputs."""
    writer = Writer()
    stored = {INPUT: _input(writer, model.input)}
    for layer in model.layers:
        writer.prefix, x = layer.name, stored[layer.source]
        for op, given in zip(layer.ops, layer.stage_types(model.types), strict=False):
            x = write_op(writer, op, x, given, stored)
        stored[layer.name] = writer.cast(x, np.float32)
    outputs = [
        _declare(
            _output(writer, y, stored[y.layer], f"output_{i}" if i else "output"), y.source_shape
        )
        for i, y in enumerate(model.outputs)
    ]
    source = _declare(INPUT, model.input.source_shape)
    declared = [
        helper.make_tensor_value_info(c.name, c.data_type, c.dims) for c in writer.constants
    ]
    graph = helper.make_graph(
        writer.nodes, "bitmill", [source], outputs, writer.constants, value_info=declared
    )
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(DOMAIN, 1)]
    proto = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name=PRODUCER
    )
    proto.graph.value_info.extend(_shapes(proto)[len(declared) :])
    helper.set_model_props(proto, origin.metadata(model, parse(proto, path)))
    files.write(path, proto.SerializeToString())


def _shapes(proto: ModelProto) -> list[ValueInfoProto]:
    """qonnx's executor needs every tensor's shape. Its own inference takes quadratic time."""
    plain = copy.deepcopy(proto)
    for node in plain.graph.node:
        if node.domain == DOMAIN:
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
    return list(shape_inference.infer_shapes(plain, strict_mode=True).graph.value_info)


def _declare(name: str, shape: tuple[int, ...]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, *shape))


def _input(writer: Writer, edge: Input) -> Tensor:
    x, rank = Tensor(INPUT), len(edge.source_shape)
    if edge.channels_last:
        x = writer.node("Transpose", x, perm=[0, rank, *range(1, rank)])
    if edge.channels_last or edge.shape != edge.source_shape:
        x = writer.reshape(x, edge.shape)
    if edge.levels is not None:
        return writer.count(x, edge.levels, edge.encoding)
    assert edge.multiplier is not None
    x = writer.node("Mul", x, per_channel(edge.multiplier))
    # This one encoding needs a zero point, which would move the ties.
    return writer.quant(writer.node("Round", x) if edge.encoding.high == 0 else x, edge.encoding)


def _output(writer: Writer, edge: Output, x: Tensor, name: str) -> str:
    writer.prefix = name
    y = writer.node("Add", writer.node("Mul", x, per_channel(edge.scale)), per_channel(edge.bias))
    if edge.channels_last:
        y = writer.node("Transpose", y, perm=[0, 2, 3, 1])
    y = writer.reshape(y, edge.source_shape)
    if edge.activation != "none":
        axis = -1 if edge.axis is None else 1 + edge.axis
        options = {"axis": axis} if "softmax" in edge.activation else {}
        y = writer.node(_ACTIVATIONS[edge.activation], y, **options)
    if rule := edge.rounding:
        codes = writer.node("Round", writer.node("Div", y, rule.step))
        writer.node("Mul", writer.clip(codes, rule.low, rule.high), rule.step)
    writer.nodes[-1].output[0] = name
    return name
