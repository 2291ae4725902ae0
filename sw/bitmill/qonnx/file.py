"""Opening an ONNX file: its input, its constants, and the nodes that its outputs need, in order."""

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bitmill.errors import BitmillError
from bitmill.model.encoding import MAX_ELEMENTS
from bitmill.support.record import require

DOMAIN = "qonnx.custom_op.general"
CHANNELS_LAST = "qonnx.custom_op.channels_last"
PRODUCER = "bitmill"
QUANTIZERS = ("Quant", "IntQuant", "BipolarQuant", "Trunc", "MultiThreshold")

_QONNX_DOMAINS = (DOMAIN, "onnx.brevitas", "finn.custom_op.general", "finn")
_INPUT_TYPES: dict[int, str] = {
    TensorProto.FLOAT: "FLOAT32",
    TensorProto.UINT8: "UINT8",
    TensorProto.INT8: "INT8",
}

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class File:
    """What a file holds. Its nodes are unchanged, but for one spelling of each domain."""

    path: str | Path
    input: str
    input_dtype: np.dtype[Any]
    input_type: str
    """The name of a qonnx data type: FINN marks there an input that holds whole numbers."""
    batch: int
    shape: tuple[int, ...]
    """One sample's."""
    constants: Tensors
    nodes: list[NodeProto]
    """Each has a name of its own, and comes after those that it reads."""
    outputs: list[str]
    opset: int
    producer: str
    metadata: dict[str, str]


def read(path: str | Path, size: Sequence[int] = ()) -> File:
    """Read a file. `size` gives the input's free axes, other than the batch."""
    return parse(_load(path), path, size)


def parse(proto: onnx.ModelProto, path: str | Path, size: Sequence[int] = ()) -> File:
    graph = proto.graph
    source = _the_input(graph, path)
    batch, *shape = _input_shape(source, path, size)
    try:
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        nodes = _needed(graph, {source.name, *constants})
    except (ValueError, TypeError, KeyError) as error:
        raise BitmillError(
            f"'{path}' is not a whole ONNX file: {error}. Export it again."
        ) from None
    _name(nodes)
    for node in nodes:
        # Early versions of Brevitas gave their quantizers no domain.
        if node.domain in ("", *_QONNX_DOMAINS) and node.op_type in (*QUANTIZERS, "DebugMarker"):
            node.domain = DOMAIN
        elif node.domain == "ai.onnx":
            node.domain = ""
    element = source.type.tensor_type.elem_type
    marks = {
        (note.tensor_name, entry.key): entry.value
        for note in graph.quantization_annotation
        for entry in note.quant_parameter_tensor_names
    }
    versions = (entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    return File(
        path=path,
        input=source.name,
        input_dtype=helper.tensor_dtype_to_np_dtype(element),
        input_type=marks.get((source.name, "finn_datatype"), _INPUT_TYPES[element]),
        batch=batch,
        shape=tuple(shape),
        constants=constants,
        nodes=nodes,
        outputs=[output.name for output in graph.output],
        opset=max(versions, default=11),
        producer=proto.producer_name,
        metadata={entry.key: entry.value for entry in proto.metadata_props},
    )


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def _load(path: str | Path) -> onnx.ModelProto:
    if not Path(path).is_file():
        raise BitmillError(f"there is no file '{path}'.")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        require(proto.graph.node and proto.graph.output and proto.opset_import, "it is empty")
        # protobuf gives bytes for a string that is not UTF-8.
        require(all(isinstance(name, str) for name in _names(proto.graph)), "a name is damaged")
        for attribute in (a for node in proto.graph.node for a in node.attribute):
            if not (attribute.HasField("t") or attribute.HasField("g")):
                onnx.checker.check_attribute(attribute)
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise BitmillError(
            f"'{path}' is not a whole ONNX file. Make one with torch.onnx.export or "
            "brevitas.export.export_qonnx."
        ) from error
    try:
        onnx.load_external_data_for_model(proto, str(Path(path).resolve().parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise BitmillError(
            f"'{path}' keeps its weights in another file, which must lie whole in the same folder: "
            f"{error}"
        ) from error
    own = [(f.domain, f.name) for f in proto.functions if f.domain not in _QONNX_DOMAINS]
    return onnx.inliner.inline_selected_functions(proto, own) if own else proto


def _names(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from (node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
    for named in graph.node, graph.input, graph.output, graph.initializer:
        yield from (item.name for item in named)


def _the_input(graph: onnx.GraphProto, path: str | Path) -> onnx.ValueInfoProto:
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [tensor for tensor in graph.input if tensor.name not in constants]
    if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type not in _INPUT_TYPES:
        given = ", ".join(helper.printable_value_info(tensor)[1:] for tensor in inputs) or "none"
        raise BitmillError(
            f"a network takes one input, of float32 or 8-bit integers, and '{path}' takes: "
            f"{given}. Export it in float32, with any other inputs joined or made constants."
        )
    return inputs[0]


def _input_shape(tensor: onnx.ValueInfoProto, path: str | Path, size: Sequence[int]) -> list[int]:
    """Return the input's shape. A batch axis of free size counts as 1."""
    shape = [axis.dim_value for axis in tensor.type.tensor_type.shape.dim]
    if not 2 <= len(shape) <= 4:
        raise BitmillError(
            f"the input '{tensor.name}' of '{path}' needs a batch axis and 1 to 3 more. Export it "
            "again with such an example input."
        )
    free = [axis for axis in range(1, len(shape)) if shape[axis] < 1]
    if len(size) != len(free) or min(size, default=1) < 1:
        sample = "×".join(str(extent) if extent > 0 else "?" for extent in shape[1:])
        example = "x".join(["224"] * len(free))
        advice = f"Give each ? with --size, as in --size {example}" if free else "Leave --size out"
        raise BitmillError(f"a model has one size, and '{path}' takes {sample}. {advice}.")
    for axis, extent in zip(free, size, strict=True):
        shape[axis] = int(extent)
    shape[0] = max(1, shape[0])
    if math.prod(shape) > MAX_ELEMENTS:
        raise BitmillError(f"the input of '{path}', of shape {shape}, is past the size limit.")
    return shape


def _needed(graph: onnx.GraphProto, given: set[str]) -> list[NodeProto]:
    """Return the nodes that lead to an output, in the file's order wherever that is a valid one."""
    makers = {name: number for number, node in enumerate(graph.node) for name in node.output}
    needed, wanted = set(), [output.name for output in graph.output]
    while wanted:
        if (name := wanted.pop()) and name not in given:
            require(name in makers, f"nothing makes the tensor '{name}'")
            if makers[name] not in needed:
                needed.add(makers[name])
                wanted += _reads(graph.node[makers[name]])
    ordered, made, waiting = [], {"", *given}, [graph.node[number] for number in sorted(needed)]
    while waiting:
        later = []
        for node in waiting:
            if made.issuperset(_reads(node)):
                made.update(node.output)
                ordered.append(node)
            else:
                later.append(node)
        require(len(later) < len(waiting), "its nodes form a loop")
        waiting = later
    return ordered


def _reads(node: NodeProto) -> list[str]:
    """Return a node's operands, and the outer tensors that its branches use."""
    names = list(node.input)
    for branch in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in (*branch.input, *branch.initializer)}
        own.update(name for inner in branch.node for name in inner.output)
        names += [name for inner in branch.node for name in _reads(inner) if name not in own]
    return names


def _name(nodes: list[NodeProto]) -> None:
    """Give each node a name of its own, which shows its PyTorch module where the file does."""
    names = set()
    for number, node in enumerate(nodes):
        if not node.name or node.name in names:
            node.name = f"{node.name or node.op_type}_{number}"
        names.add(node.name)
        if module := _module_path(node):
            node.name = f"{module}/{node.name}"


def _module_path(node: NodeProto) -> str:
    """torch's dynamo exporter lists the enclosing modules, and then the call."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    try:
        return str(ast.literal_eval(notes["pkg.torch.onnx.name_scopes"])[-2])
    except (LookupError, ValueError, SyntaxError, TypeError):
        return ""
