"""What the handlers of all kinds of node share while a file is read."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from bitmill.fold import Builder, View
from bitmill.fold.float_steps import Column
from bitmill.fold.graph import Node
from bitmill.qonnx.executor import Executor
from bitmill.support.record import require

Handlers = dict[str, Any]
"""Functions by op type. Each takes a `Context`, the node and its operands: views, arrays or None.
It gives the view of the node's result, or a list of several."""


@dataclass(frozen=True)
class Site:
    """Where a quantizer of the graph lies in the file."""

    view: View
    input: str | None
    output: str
    scale: NDArray[Any] | int = 1
    zero: NDArray[Any] | int = 0

    def values(self, output: NDArray[Any]) -> NDArray[np.float32]:
        """Return what the quantizer gives. The output of a QuantizeLinear is only its integers."""
        return (output.astype(np.float32) - self.zero) * self.scale


class Context:
    def __init__(self, executor: Executor, builder: Builder, rounds: bool) -> None:
        self.executor, self.builder = executor, builder
        self.file, self.tensors = executor.file, executor.tensors
        self.rounds = rounds
        """Whether the graph will be calibrated."""
        self.absorbed: set[str] = set()
        """The nodes whose work a quantizer before them has done."""
        self.sites: dict[Node, Site] = {}
        self.float_weights: dict[str, str] = {}
        """The nodes whose weights are not integers of at most 8 bits, with those weights' names."""
        self.codes: dict[Node, Site] = {}
        """The nodes that hold a QuantizeLinear's integers, each with what they stand for."""
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in executor.varying:
            for name in node.input:
                self.readers[name].append(node)

    def columns(self, x: View, *constants: NDArray[Any]) -> tuple[View, list[Column]]:
        """Call `Builder.columns`, for constants that broadcast against a batch."""
        rank = x.index.ndim
        require(
            all(c.ndim <= rank or c.shape[:-rank] == (1,) for c in constants),
            "its constant has a batch axis",
        )
        samples = [c[0] if c.ndim > rank else c for c in constants]
        shape = np.broadcast_shapes(x.index.shape, *(c.shape for c in samples))
        if shape != x.index.shape:
            x = x.arranged(np.broadcast_to(x.index, shape))
        return self.builder.columns(x, *samples)
