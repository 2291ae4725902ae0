"""Describing a file to the fold, a node at a time, and listing all that cannot be described."""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np
from onnx import NodeProto
from pydantic import ValidationError
from qonnx.core.datatype import DataType

from bitmill.errors import BitmillError
from bitmill.fold import Builder, View
from bitmill.fold.graph import Node, Sum
from bitmill.qonnx import activations, elementwise, grids, layout, products, quantizers, windows
from bitmill.qonnx.context import Context, Handlers
from bitmill.qonnx.executor import Executor, can_run, varying_nodes
from bitmill.qonnx.file import CHANNELS_LAST, File, attributes
from bitmill.record import first_problem, require

_HANDLERS: Handlers = {
    **activations.HANDLERS,
    **elementwise.HANDLERS,
    **layout.HANDLERS,
    **products.HANDLERS,
    **windows.HANDLERS,
}
_RANKINGS = ("TopK", "ArgMax")
_NAMES_SHOWN = 12

Problems = list[tuple[str, str]]
"""Pairs of a node's name and what is wrong with it."""


class Reader:
    """Describes a file to a builder, and remembers which of its tensors are which nodes."""

    def __init__(self, file: File) -> None:
        if not all(map(can_run, file.nodes)):
            varying = {node.name for node in varying_nodes(file)}
            raise _refusal(
                [
                    (node.name, _unknown(node))
                    for node in file.nodes
                    if not can_run(node)
                    or (node.name in varying and node.op_type not in (*_HANDLERS, *_RANKINGS))
                ]
            )
        self.file, self.executor = file, Executor(file)

    def describe(self, builder: Builder) -> list[View]:
        self.context = context = Context(self.executor, builder)
        self.views = {self.file.input: self._annotated(builder.input)}
        self.dropped: dict[str, str] = {}
        """The outputs of a closing TopK or ArgMax, and the scores that stand in for each."""
        varying = {node.name for node in self.executor.varying}
        problems: Problems = []
        for node in self.file.nodes:
            builder.name = node.name
            try:
                if node.name in varying:
                    self._read(node)
                elif grid := grids.follow(node, context.tensors, context.grids):
                    context.grids[node.output[0]] = grid
            except ValueError as error:
                cause = first_problem(error) if isinstance(error, ValidationError) else error
                problems.append((node.name, str(cause)))
                if node.name in varying:
                    self._stand_in(node)
        if problems:
            raise _refusal(problems)
        self.outputs = list(dict.fromkeys(self.dropped.get(y, y) for y in self.file.outputs))
        require(set(self.outputs) <= self.views.keys(), "an output does not depend on the input")
        return [self.views[name] for name in self.outputs]

    def _annotated(self, x: View) -> View:
        """An input whose type is whole numbers needs no quantizer of the file's."""
        if not re.fullmatch(r"U?INT[1-8]|BINARY|BIPOLAR|TERNARY", self.file.input_type):
            return x
        kind = DataType[self.file.input_type]
        low, count = kind.min(), kind.get_num_possible_values()
        step = (kind.max() - low) / (count - 1)
        levels = low + step * (np.arange(count - 1) + 0.5)
        return self.context.builder.step(x, quantizers.multithreshold(levels[None], step, low))

    def _read(self, node: NodeProto) -> None:
        require(not self.dropped.keys() & node.input, f"a TopK or ArgMax {elementwise.AT_THE_END}")
        if node.op_type in _RANKINGS:
            return self._drop(node)
        require(node.op_type in _HANDLERS, _unknown(node))
        require(
            node.op_type in elementwise.ARITHMETIC or not self.views.keys() & node.input[1:],
            "its weights or parameters depend on the network's input. They must be constants",
        )
        tensors = self.context.tensors
        operands: list[Any] = [self.views.get(name, tensors.get(name)) for name in node.input]
        if last := node.domain == CHANNELS_LAST:
            operands[0] = operands[0].arranged(np.moveaxis(operands[0].index, -1, 0))
        results = _HANDLERS[node.op_type](self.context, node, *operands)
        results = results if isinstance(results, list) else [results]
        require(
            not any(
                self.context.readers[name] or name in self.file.outputs
                for name in filter(None, node.output[len(results) :])
            ),
            "only its first result can be used",
        )
        for name, y in zip(node.output, results, strict=False):
            y = y.arranged(np.moveaxis(y.index, 0, -1)) if last else y
            require(
                tensors[name].shape == (self.file.batch, *y.index.shape),
                f"its result has shape {tensors[name].shape}, and the batch axis must stay first "
                "and apart",
            )
            self.views[name] = y

    def _drop(self, node: NodeProto) -> None:
        options, rank = attributes(node), self.context.tensors[node.input[0]].ndim
        axis = options.get("axis", -1 if node.op_type == "TopK" else 0)
        require(axis % rank == rank - 1, f"a {node.op_type} {elementwise.AT_THE_END}")
        require(options.get("largest", 1), "it picks the smallest scores. Negate them instead")
        self.dropped |= dict.fromkeys(node.output, node.input[0])

    def _stand_in(self, node: NodeProto) -> None:
        """Give a refused node results of the right shape, so that the rest can still be read."""
        given = [self.views[name] for name in node.input if name in self.views]
        for name in filter(None, node.output):
            shape = self.context.tensors[name].shape[1:] or (1,)
            if alike := next((x for x in given if x.index.shape == shape), None):
                planar, index = alike.node.shape, alike.index
            else:
                width = shape[-1] if len(shape) > 1 else 1
                planar = shape[0], math.prod(shape[1:-1]), width
                index = np.arange(math.prod(shape)).reshape(shape)
            self.views[name] = View(Node(node.name, Sum(), (), planar), index)


def _unknown(node: NodeProto) -> str:
    kind = node.op_type
    if kind.startswith(("QLinear", "QGemm", "DynamicQuantize")) or kind.endswith("Integer"):
        return (
            "it is in ONNX Runtime's operator form. Quantize with quantize_static and "
            "QuantFormat.QDQ, or import the float file with --calibration"
        )
    if "fpgadataflow" in node.domain:
        return "it is one of FINN's hardware layers. Import the file that the build started from"
    domain = f" from the domain '{node.domain}'" if node.domain else ""
    return (
        f"bitmill has no integer form of {kind}{domain}. Replace it with a step that "
        "docs/brevitas.md lists, or end the network before it with onnx.utils.extract_model"
    )


def _refusal(problems: Problems) -> BitmillError:
    """One message for all, with a line for each cause."""
    if len(problems) == 1:
        return BitmillError("node '{}' cannot be deployed: {}.".format(*problems[0]))
    by_cause = defaultdict(list)
    for name, cause in problems:
        by_cause[cause].append(f"'{name}'")
    lines = [f"{len(problems)} nodes cannot be deployed."]
    for cause, names in by_cause.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {', '.join(names[:_NAMES_SHOWN])}{more}: {cause}.")
    return BitmillError("\n".join(lines))
