"""Opening a QONNX file: vetting its nodes, cleaning it up, and running qonnx's executor on it."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import NodeProto, helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_node
from qonnx.transformation.fold_constants import FoldConstants, FoldConstantsFiltered
from qonnx.transformation.general import RemoveStaticGraphInputs, SortGraph
from qonnx.transformation.infer_shapes import InferShapes
from qonnx.transformation.qcdq_to_qonnx import QCDQToQuant

from bitmill.errors import BitmillError
from bitmill.fold import blame
from bitmill.model.encoding import MAX_ELEMENTS
from bitmill.record import require

DOMAIN = "qonnx.custom_op.general"
PRODUCER = "bitmill"
QUANTIZERS = ("Quant", "IntQuant", "BipolarQuant", "Trunc", "MultiThreshold")

_QONNX_DOMAINS = (DOMAIN, "onnx.brevitas", "finn.custom_op.general", "finn")
_CUSTOM = (*QUANTIZERS, "DebugMarker")
_QCDQ = ("QuantizeLinear", "DequantizeLinear")
_CONSTANT_FOR_A_FILE = ("Shape", "Size")

Tensors = dict[str, NDArray[Any]]
Step = tuple[NodeProto, onnx.GraphProto]
"""A node, and a graph that declares only its tensors: the executor searches that for each one."""


class Network:
    """A file after clean-up, with every shape known. Nodes keep the names that they had."""

    def __init__(self, path: str | Path, supported: Collection[str]) -> None:
        self.path = path
        proto = _read(path)
        self.input = _the_input(proto.graph, path)
        self.batch, *self.shape = _fix_batch(self.input, path)
        _vet(proto, self.input.name, supported)
        with self._in_qonnx():
            self.model = _clean(proto)
            self.input_type = self.model.get_tensor_datatype(self.input.name)
        # The executor would round tensors to these annotations, and hide what the nodes compute.
        del self.model.graph.quantization_annotation[:]
        self.opset: int = self.model.get_opset_imports()[""]
        with self._in_qonnx():
            self.tensors: Tensors = self.model.make_empty_exec_context()
            """For an input of zeros: every constant's value, and every tensor's shape."""
            steps = list(_steps(self.model.graph))
        self._execute(steps, self.tensors)
        varying, self._varying_steps = {self.input.name}, []
        for node, declarations in steps:
            if varying.intersection(node.input):
                varying.update(node.output)
                self._varying_steps.append((node, declarations))

    def run(self, batch: NDArray[np.float32]) -> Tensors:
        """Every tensor of the file, constants too, by qonnx's executor."""
        tensors = self.tensors | {self.input.name: batch}
        self._execute(self._varying_steps, tensors)
        return tensors

    def _execute(self, steps: Iterable[Step], tensors: Tensors) -> None:
        opsets = self.model.get_opset_imports()
        with self._in_qonnx():
            for node, declarations in steps:
                execute_node(node, tensors, declarations, opsets[node.domain])

    @contextmanager
    def _in_qonnx(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                yield
        except Exception as error:  # qonnx and onnxruntime raise the bare base class.
            raise BitmillError(
                f"qonnx cannot run '{self.path}': {str(error).strip().rstrip('.') or repr(error)}. "
                "The file is damaged or inconsistent: export it again."
            ) from error


def _steps(graph: onnx.GraphProto) -> Iterator[Step]:
    declared = {x.name: x for x in (*graph.value_info, *graph.input, *graph.output)}
    for node in graph.node:
        names = dict.fromkeys(filter(None, [*node.input, *node.output]))
        for name in names:
            require(name in declared, f"the tensor '{name}' has no source, or no known shape")
        yield node, onnx.GraphProto(value_info=[declared[name] for name in names])


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def _read(path: str | Path) -> onnx.ModelProto:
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
            f"'{path}' is not a whole ONNX file. Make one with brevitas.export.export_qonnx."
        ) from error
    try:
        onnx.load_external_data_for_model(proto, str(Path(path).resolve().parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise BitmillError(
            f"'{path}' keeps its weights in another file, which must lie whole in the same folder: "
            f"{error}"
        ) from error
    return proto


def _names(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from (node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
    for named in graph.node, graph.input, graph.output, graph.initializer:
        yield from (item.name for item in named)


def _the_input(graph: onnx.GraphProto, path: str | Path) -> onnx.ValueInfoProto:
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [tensor for tensor in graph.input if tensor.name not in constants]
    if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
        names = ", ".join(f"'{tensor.name}'" for tensor in inputs) or "none"
        raise BitmillError(f"a network takes one float32 input, and '{path}' takes: {names}.")
    return inputs[0]


def _fix_batch(tensor: onnx.ValueInfoProto, path: str | Path) -> list[int]:
    """The input's shape, once a batch axis of free size has been set to 1."""
    axes = tensor.type.tensor_type.shape.dim
    if not 2 <= len(axes) <= 4 or any(axis.dim_value < 1 for axis in axes[1:]):
        raise BitmillError(
            f"the input '{tensor.name}' of '{path}' needs a batch axis and 1 to 3 more of fixed "
            "size. Export it again with an example input."
        )
    axes[0].dim_value = max(1, axes[0].dim_value)
    shape = [axis.dim_value for axis in axes]
    if math.prod(shape) > MAX_ELEMENTS:
        raise BitmillError(f"the input of '{path}', of shape {shape}, is past the size limit.")
    return shape


def _vet(proto: onnx.ModelProto, source: str, supported: Collection[str]) -> None:
    """Refuse unknown ops before qonnx sees them: it imports whatever module a domain names."""
    varying, names = {source}, set()
    for number, node in enumerate(proto.graph.node):
        if not node.name or node.name in names:
            node.name = f"{node.name or node.op_type}_{number}"
        names.add(node.name)
        custom = node.op_type in _CUSTOM and node.domain in _QONNX_DOMAINS
        standard = node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type)
        known = custom or (standard and not any(a.HasField("g") for a in node.attribute))
        if varying.intersection(node.input) and node.op_type not in _CONSTANT_FOR_A_FILE:
            varying.update(node.output)
            known = known and node.op_type in (*supported, *_QCDQ)
        if not known and proto.producer_name == PRODUCER:
            raise BitmillError(
                f"`bitmill export` wrote this file, with fixed-point steps such as '{node.name}' "
                "spelt out as arithmetic, which import does not read back. Use the .bml file that "
                "it was exported from."
            )
        with blame("node", node.name):
            require(
                known,
                f"bitmill has no integer form of {node.op_type}"
                + ("" if custom or standard else f" from the domain '{node.domain}'")
                + ". Build the network from convolutions, dense layers, batch norm, ReLU, pools, "
                "adds and integer quantizers, or cut it before this node",
            )
        node.domain = DOMAIN if custom else ""


def _clean(proto: onnx.ModelProto) -> ModelWrapper:
    graph = proto.graph
    version = max(
        (o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), default=11
    )
    new_trunc = any(node.op_type == "Trunc" and len(node.input) == 6 for node in graph.node)
    # qonnx takes the first entry for ONNX's own.
    del proto.opset_import[:], proto.metadata_props[:], proto.functions[:], graph.value_info[:]
    proto.opset_import.extend(
        [helper.make_opsetid("", version), helper.make_opsetid(DOMAIN, 1 + new_trunc)]
    )
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    for node in [n for n in graph.node if n.op_type == "Constant" and n.attribute[0].HasField("t")]:
        graph.initializer.add().CopyFrom(node.attribute[0].t)
        graph.initializer[-1].name = node.output[0]
        graph.node.remove(node)
    # Weights keep their quantizers, which state their encoding and scale.
    kept = (*QUANTIZERS, *_QCDQ)
    steps = [
        RemoveStaticGraphInputs(),
        SortGraph(),
        InferShapes(),
        # The first folds a whole graph in a pass, but cannot take a node that has no inputs.
        FoldConstantsFiltered(lambda model, node: node.op_type not in kept)
        if all(node.input for node in graph.node)
        else FoldConstants(kept),
    ]
    if any(node.op_type in _QCDQ for node in graph.node):
        steps += [QCDQToQuant(), InferShapes()]
    model = ModelWrapper(proto)
    for step in steps:
        model = model.transform(step, make_deepcopy=False, cleanup=False)
    return model
