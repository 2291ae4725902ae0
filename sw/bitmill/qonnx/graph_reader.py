"""Describing a file to the fold, a node at a time, and listing all that cannot be described."""

import math
import re
from collections import ChainMap, defaultdict
from typing import Any

import numpy as np
from onnx import NodeProto
from qonnx.core.datatype import DataType

from bitmill.errors import BitmillError
from bitmill.fold import Builder, NeedsCalibration, View, Watch
from bitmill.fold.float_steps import Floats, Quantizer
from bitmill.fold.following import Scrambled
from bitmill.fold.graph import Node
from bitmill.fold.refusals import cause_of
from bitmill.qonnx import activations, elementwise, moves, products, quantizers, windows
from bitmill.qonnx.context import Context, Handlers, Site
from bitmill.qonnx.executor import Executor, can_run, varying_nodes
from bitmill.qonnx.file import CHANNELS_LAST, QUANTIZERS, File, attributes
from bitmill.support.record import require

_HANDLERS: Handlers = {
    **activations.HANDLERS,
    **elementwise.HANDLERS,
    **moves.HANDLERS,
    **products.HANDLERS,
    **windows.HANDLERS,
}
_RANKINGS = ("TopK", "ArgMax")
_AT_THE_END = "can only be a network's last step, along its last axis. Cut the network before it"
_SCRAMBLED = "the batch axis has been moved or merged. Keep it first, as in x.view(x.size(0), -1)"

Problems = list[tuple[str, str]]
"""Pairs of a node's name and what is wrong with it."""


class Reader:
    """Describes a file to a builder, and remembers which of its tensors are which nodes."""

    def __init__(self, file: File) -> None:
        if not all(map(can_run, file.nodes)):
            varying = {node.name for node in varying_nodes(file.input, file.nodes)}
            unknown = [
                (node.name, _unknown(node))
                for node in file.nodes
                if not can_run(node)
                or (node.name in varying and node.op_type not in (*_HANDLERS, *_RANKINGS, "If"))
            ]
            raise BitmillError(_listing(unknown))
        self.file, self.executor = file, Executor(file)

    def describe(self, builder: Builder, rounds: bool) -> list[View]:
        self.context = Context(self.executor, builder, rounds)
        self.scrambled: dict[str, Scrambled] = {}
        self.views = {self.file.input: self._annotated(builder.input)}
        self.dropped: dict[str, str] = {}
        """The outputs of a closing TopK or ArgMax, and the scores that stand in for each."""
        problems: Problems = []
        unknowable: set[str] = set()
        for node in self.executor.varying:
            builder.name = node.name
            try:
                self._read(node)
            except ValueError as error:
                if node.op_type not in _HANDLERS or unknowable.isdisjoint(node.input):
                    problems.append((node.name, cause_of(error)))
                unknowable |= self._stand_in(node)
        if problems:
            raise BitmillError(_listing(problems))
        self.outputs = list(dict.fromkeys(self.dropped.get(y, y) for y in self.file.outputs))
        require(set(self.outputs) <= self.views.keys(), "an output does not depend on the input")
        return [self.views[name] for name in self.outputs]

    def require_integer_weights(self) -> None:
        """Refuse all the nodes whose weights would have to be rounded."""
        quantized: set[str] = set()
        for node in self.executor.nodes:
            if node.op_type in (*QUANTIZERS, "DequantizeLinear") or quantized & set(node.input):
                quantized.update(node.output)
        floats = "its weights are floats"
        wide = (
            "its weights, less their zero point, are not one scale times integers of at most 8 bits"
        )
        weights = self.context.float_weights
        if problems := [(name, wide if w in quantized else floats) for name, w in weights.items()]:
            raise NeedsCalibration(_listing(problems, most=12))

    def site(self, node: Node) -> Site | None:
        """Return where a quantizer lies in the file, even if it is spelt out as arithmetic."""
        node = node.twin.origin if node.twin else node
        if node in self.context.sites or node is self.views[self.file.input].node:
            return self.context.sites.get(node)
        for after, y in self.views.items():
            if y.node is node and y.whole:
                operands = (
                    name
                    for name, x in self.views.items()
                    if isinstance(node.op, Quantizer)
                    and x.node is node.inputs[0]
                    and np.array_equal(x.index, y.index)
                )
                return Site(y, next(operands, None), after)
        return None

    def run(self, batch: Floats, watch: Watch) -> list[Floats]:
        """Return the file's outputs for a batch.

        `watch` is shown each tensor that a node stands for.
        """
        context, outputs = self.context, {}
        sites = {site.output: site for site in context.sites.values()}
        watch(context.builder.input, batch)
        for name, y in self.executor.run(batch):
            if name in sites:
                watch(sites[name].view, sites[name].values(y))
            if view := self.views.get(name):
                codes = context.codes.get(view.node)
                if codes is None or codes.output == name:
                    watch(view, y.astype(np.float32, copy=False))
            if name in self.outputs:
                outputs[name] = y.astype(np.float32, copy=False)
        return [outputs[name] for name in self.outputs]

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
        require(not self.dropped.keys() & node.input, f"a TopK or ArgMax {_AT_THE_END}")
        if node.op_type in _RANKINGS:
            return self._drop(node)
        require(node.op_type in _HANDLERS, _unknown(node))
        tensors, varying = self.context.tensors, ChainMap[str, Any](self.views, self.scrambled)
        require(
            node.op_type in (*elementwise.OF_SEVERAL_TENSORS, "Concat")
            or not any(name in varying for name in node.input[1:]),
            "its weights or parameters depend on the network's input. They must be constants",
        )
        require(node.op_type in moves.MOVES or not self.scrambled.keys() & node.input, _SCRAMBLED)
        operands: list[Any] = [varying.get(name, tensors.get(name)) for name in node.input]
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
            if isinstance(y, Scrambled):
                require(name not in self.file.outputs, _SCRAMBLED)
                self.scrambled[name] = y
                continue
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
        require(axis % rank == rank - 1, f"a {node.op_type} {_AT_THE_END}")
        require(options.get("largest", 1), "it picks the smallest scores. Negate them instead")
        self.dropped |= dict.fromkeys(node.output, node.input[0])

    def _stand_in(self, node: NodeProto) -> set[str]:
        """Give a refused node results of the right shape, so that the rest can still be read.

        Returns those that have no batch axis: what goes wrong in reading them is only an echo.
        """
        given = [self.views[name] for name in node.input if name in self.views]
        for name in filter(None, node.output):
            shape = self.context.tensors[name].shape[1:] or (1,)
            alike = next((x for x in given if x.index.shape == shape), None)
            if alike is None:
                planar = shape if len(shape) <= 3 else (math.prod(shape),)
                alike = self.context.builder.unknown(planar)
            self.views[name] = View(alike.node, alike.index.reshape(shape))
        tensors, batch = self.context.tensors, (self.file.batch,)
        return {
            name
            for name in filter(None, node.output)
            if tensors[name].shape[:1] != batch or tensors[name].ndim < 2
        }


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


def _listing(problems: Problems, most: int | None = None) -> str:
    """Return one message for all, with a line for each cause that shows at `most` so many names."""
    if len(problems) == 1:
        return "node '{}' cannot be deployed: {}.".format(*problems[0])
    by_cause = defaultdict(list)
    for name, cause in problems:
        by_cause[cause].append(f"'{name}'")
    lines = [f"{len(problems)} nodes cannot be deployed."]
    for cause, names in by_cause.items():
        shown = names[:most]
        more = f" and {len(names) - len(shown)} more" if shown != names else ""
        lines.append(f"  {', '.join(shown)}{more}: {cause}.")
    return "\n".join(lines)
