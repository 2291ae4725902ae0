"""Running a file as it was given: ONNX's nodes in ONNX Runtime, and QONNX's in qonnx's own code.

This is the oracle of every import, so it rewrites nothing. It runs one node at a time, which shows
every tensor, needs no shape inference, and leaves ONNX Runtime nothing to fuse.
"""

import copy
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from qonnx.custom_op.registry import getCustomOp

from bitmill.errors import BitmillError
from bitmill.qonnx.file import CHANNELS_LAST, DOMAIN, QUANTIZERS, File, Tensors, attributes
from bitmill.support.record import require

Kernel = Callable[[Tensors], Tensors]
"""From a node's operands to its results, by name."""

_MICROSOFT = "com.microsoft"
_FOREIGN = {
    DOMAIN: (*QUANTIZERS, "DebugMarker"),
    CHANNELS_LAST: ("Conv", "MaxPool", "BatchNormalization"),
    _MICROSOFT: ("QuantizeLinear", "DequantizeLinear"),
}
_CONSTANT_FOR_A_FILE = ("Shape", "Size")


def can_run(node: NodeProto) -> bool:
    """Return whether the node is a known one. qonnx would import whatever module a domain names."""
    if (node.domain, node.op_type) == ("", "If"):
        return all(can_run(inner) for branch in node.attribute for inner in branch.g.node)
    if node.domain == "":
        nested = "Sequence" in node.op_type or any(a.HasField("g") for a in node.attribute)
        return onnx.defs.has(node.op_type) and not nested
    return node.op_type in _FOREIGN.get(node.domain, ())


def varying_nodes(source: str, nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """Return the nodes whose results depend on the input's values."""
    found, varying = [], {source}
    for node in nodes:
        if varying.intersection(node.input) and node.op_type not in _CONSTANT_FOR_A_FILE:
            varying.update(filter(None, node.output))
            found.append(node)
    return found


class Executor:
    """Runs a file, a batch at a time."""

    def __init__(self, file: File) -> None:
        self.file = file
        zeros = np.zeros((file.batch, *file.shape), file.input_dtype)
        self.tensors: Tensors = file.constants | {file.input: zeros}
        """For an input of zeros: every constant's value, and every tensor's shape."""
        self._kernels: dict[str, Kernel] = {}
        self.nodes: list[NodeProto] = []
        """The file's, with each If replaced by the branch that it always takes."""
        for node in file.nodes:
            self._add(node)
        self.varying = varying_nodes(file.input, self.nodes)

    def run(self, batch: NDArray[np.float32]) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the input and then each tensor that depends on it, for a batch of any size.

        A tensor that has no batch axis is given for the first sample only.
        """
        file, count = self.file, len(batch)
        if file.input_dtype.kind != "f":
            limits = np.iinfo(file.input_dtype)
            batch = np.rint(batch).clip(limits.min, limits.max)
        yield file.input, batch
        parts = -(-count // file.batch)
        whole = np.resize(batch, (parts, file.batch, *file.shape)).astype(file.input_dtype)
        runs = [ChainMap({file.input: part}, self.tensors) for part in whole]
        last_reader = {name: node for node in self.varying for name in node.input}
        for node in self.varying:
            self._execute(node, *runs)
            for name in filter(None, node.output):
                ys = [tensors[name] for tensors in runs]
                batched = ys[0].shape[:1] == (file.batch,)
                yield name, np.concatenate(ys)[:count] if batched else ys[0]
            for tensors, name in product(runs, node.input):
                if last_reader[name] is node:
                    tensors.maps[0].pop(name, None)

    def function(self, node: NodeProto) -> Callable[..., NDArray[Any]]:
        """Return the arithmetic of an elementwise node, on arrays of any shapes that broadcast."""
        kernel = self._kernels[node.name]
        return lambda *arrays: kernel(dict(zip(node.input, arrays, strict=True)))[node.output[0]]

    def on_floats(self, node: NodeProto) -> Callable[[NDArray[Any]], list[NDArray[Any]]]:
        """Return a node's results, as a function of float32 values for its first operand."""
        operands = {name: self.tensors[name] for name in node.input if name}
        kernel = _kernel(node, operands | {node.input[0]: np.zeros(0, np.float32)}, self.file.opset)
        return lambda x: list(kernel(operands | {node.input[0]: x.astype(np.float32)}).values())

    def _add(self, node: NodeProto) -> None:
        if node.op_type != "If":
            with self._blame(node):
                self._kernels[node.name] = _kernel(node, self.tensors, self.file.opset)
            self._execute(node, self.tensors)
            self.nodes.append(node)
            return
        # torch writes an If for a squeeze of an axis whose size it does not know.
        if any(node.input[0] in x.output for x in varying_nodes(self.file.input, self.nodes)):
            raise BitmillError(
                f"node '{node.name}' cannot be deployed: it branches on the input's values. "
                "Export the branch that you need."
            )
        with self._blame(node):
            branch = attributes(node)[
                "then_branch" if self.tensors[node.input[0]] else "else_branch"
            ]
            self.tensors |= {x.name: numpy_helper.to_array(x) for x in branch.initializer}
            pairs = zip(branch.output, node.output, strict=True)
            copies = [helper.make_node("Identity", [y.name], [name]) for y, name in pairs]
        for number, inner in enumerate([*branch.node, *copies]):
            inner.name = f"{node.name}/{inner.op_type}_{number}"
            self._add(inner)

    def _execute(self, node: NodeProto, *runs: MutableMapping[str, NDArray[Any]]) -> None:
        with self._blame(node):
            for tensors in runs:
                operands = {name: tensors[name] for name in node.input if name}
                tensors.update(self._kernels[node.name](operands))

    @contextmanager
    def _blame(self, node: NodeProto) -> Iterator[None]:
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                yield
        except Exception as error:  # qonnx and onnxruntime raise the bare base class.
            runner = "qonnx" if node.domain == DOMAIN else "ONNX Runtime"
            raise BitmillError(
                f"{runner} cannot run node '{node.name}' of '{self.file.path}', so an import could "
                f"not be checked: {str(error).strip().rstrip('.') or repr(error)}."
            ) from error


def _kernel(node: NodeProto, tensors: Tensors, opset: int) -> Kernel:
    require(can_run(node), f"{node.op_type} from the domain '{node.domain}' is unknown")
    if node.domain == DOMAIN:
        return _in_qonnx(node)
    if node.domain == CHANNELS_LAST:
        return _channels_last(node, tensors, opset)
    return _in_onnx(node, tensors, opset)


def _in_qonnx(node: NodeProto) -> Kernel:
    # Files with the second version of Trunc, which has one more operand, do not all say so.
    op = getCustomOp(
        node, onnx_opset_version=1 + (node.op_type == "Trunc" and len(node.input) == 6)
    )

    def kernel(operands: Tensors) -> Tensors:
        op.execute_node(operands, None)
        return {node.output[0]: operands[node.output[0]]}

    return kernel


def _channels_last(node: NodeProto, tensors: Tensors, opset: int) -> Kernel:
    """qonnx defines these as ONNX's ops on data, and weights, whose channels have been moved."""
    inner = _in_onnx(_standard(node), tensors, opset)
    moved = node.input[: 1 + (node.op_type == "Conv")]

    def kernel(operands: Tensors) -> Tensors:
        results = inner(operands | {name: np.moveaxis(operands[name], -1, 1) for name in moved})
        return {name: np.moveaxis(y, 1, -1) for name, y in results.items()}

    return kernel


def _in_onnx(node: NodeProto, tensors: Tensors, opset: int) -> Kernel:
    types = {name: tensors[name].dtype for name in node.input if name}
    outputs = [name for name in node.output if name]
    made = attributes(node).get("output_dtype") or TensorProto.FLOAT
    if any(t.isbuiltin == 2 for t in (*types.values(), helper.tensor_dtype_to_np_dtype(made))):
        # ONNX Runtime cannot pass a type such as int4 to or from NumPy.
        run = ReferenceEvaluator(_standard(node)).run
    else:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
            for name, dtype in types.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        opsets = [helper.make_opsetid("", opset)]
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, results),
            opset_imports=[*opsets, helper.make_opsetid(_MICROSOFT, 1)],
            ir_version=helper.find_min_ir_version_for(opsets),
        )
        run = _session(model).run

    def kernel(operands: Tensors) -> Tensors:
        feed = {name: np.asarray(x, order="C") for name, x in operands.items()}
        return dict(zip(outputs, run(outputs, feed), strict=True))

    return kernel


def _standard(node: NodeProto) -> NodeProto:
    """Return the node of the same name in ONNX's own domain."""
    copied = copy.deepcopy(node)
    copied.domain = ""
    return copied


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # There is a session for each node, so none may keep threads or memory of its own.
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
