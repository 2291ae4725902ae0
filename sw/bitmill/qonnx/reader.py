"""What each node of a QONNX file adds to the fold's graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from bitmill.fold import Builder, View, blame
from bitmill.fold.graph import Node
from bitmill.fold.steps import Clip, Column, Curve, Floats, Linear, Rectifier, Step, column
from bitmill.qonnx import quantizers, weights, windows
from bitmill.qonnx.file import Network, attributes
from bitmill.record import require

_AT_THE_END = "can only be a network's last step, along its last axis. Cut the network before it"


@dataclass(frozen=True)
class Site:
    """Where a quantizer of the graph lies in the file."""

    view: View
    input: str
    output: str


class Reader:
    """Describes a network to a builder, and remembers which of its tensors are which nodes."""

    def __init__(self, network: Network) -> None:
        self.network, self.tensors = network, network.tensors

    def describe(self, builder: Builder) -> list[View]:
        self.builder = builder
        self.views = {self.network.input.name: self._annotated(builder.input)}
        self.sites: dict[Node, Site] = {}
        self.grids: dict[str, weights.Grid] = {}
        self.dropped: dict[str, str] = {}
        """The outputs of a closing TopK or ArgMax, and the scores that stand in for each."""
        for node in self.network.model.graph.node:
            builder.name = node.name
            with blame("node", node.name):
                require(not self.dropped.keys() & node.input, f"a TopK or ArgMax {_AT_THE_END}")
                if self.views.keys() & node.input:
                    self._read(node)
                elif grid := weights.follow(node, self.tensors, self.grids):
                    self.grids[node.output[0]] = grid
        names = (self.dropped.get(y.name, y.name) for y in self.network.model.graph.output)
        self.outputs = list(dict.fromkeys(names))
        require(set(self.outputs) <= self.views.keys(), "an output does not depend on the input")
        return [self.views[name] for name in self.outputs]

    def _annotated(self, x: View) -> View:
        """FINN marks an input as whole numbers, where others put a quantizer."""
        kind = self.network.input_type
        if not kind.is_integer():
            return x
        low, count = kind.min(), kind.get_num_possible_values()
        step = (kind.max() - low) / (count - 1)
        require(count <= 256, f"its input is {kind.name}, and bitmill takes at most 8 bits")
        levels = low + step * (np.arange(count - 1) + 0.5)
        return self.builder.step(x, quantizers.multithreshold(levels[None], step, low))

    def _read(self, node: NodeProto) -> None:
        if node.op_type in ("TopK", "ArgMax"):
            options, rank = attributes(node), self.tensors[node.input[0]].ndim
            axis = options.get("axis", -1 if node.op_type == "TopK" else 0)
            require(axis % rank == rank - 1, f"a {node.op_type} {_AT_THE_END}")
            require(options.get("largest", 1), "it picks the smallest scores. Negate them instead")
            self.dropped |= dict.fromkeys(node.output, node.input[0])
            return
        require(
            node.op_type in HANDLERS,
            f"{node.op_type} is not part of a pair that qonnx can turn into a Quant node. Export "
            "with brevitas.export.export_qonnx",
        )
        varying = [name in self.views for name in node.input]
        require(
            node.op_type in _ARITHMETIC or not any(varying[1:]),
            "its weights or parameters depend on the network's input. They must be constants",
        )
        operands = [self.views.get(name, self.tensors.get(name)) for name in node.input]
        y = HANDLERS[node.op_type](self, node, *operands)
        shape = self.tensors[node.output[0]].shape
        require(
            shape == (self.network.batch, *y.index.shape),
            f"its result has shape {shape}, and the batch axis must stay first and apart",
        )
        self.views[node.output[0]] = y

    def columns(self, x: View, *constants: NDArray[Any]) -> tuple[View, list[Column]]:
        """`Builder.columns`, for constants that broadcast against a batch."""
        rank = x.index.ndim
        require(
            all(c.ndim <= rank or c.shape[:-rank] == (1,) for c in constants),
            "its constant has a batch axis",
        )
        return self.builder.columns(x, *(c[0] if c.ndim > rank else c for c in constants))

    def quantize(self, node: NodeProto, x: View, step: Step) -> View:
        y = self.builder.step(x, step)
        self.sites[y.node] = Site(y, node.input[0], node.output[0])
        return y

    def product(self, node: NodeProto, transposed: bool = False) -> Any:
        name = node.input[1]
        return weights.integer_weights(self.tensors[name], self.grids.get(name), transposed)


def _float32(*columns: Column) -> list[Any]:
    return [numbers.astype(np.float32) for numbers in columns]


def _arithmetic(reader: Reader, node: NodeProto, a: Any, b: Any) -> View:
    builder, kind = reader.builder, node.op_type
    if isinstance(a, View) and isinstance(b, View):
        require(kind in ("Add", "Sub"), "two tensors can only be added or subtracted")
        return builder.add(a, b if kind == "Add" else builder.linear(b, scale=-1))
    swapped = isinstance(b, View)
    x, (c,) = reader.columns(*((b, a) if swapped else (a, b)))
    if kind == "Div":
        require(not swapped and c.all(), "it divides by a tensor or by zero")
        (divisor,) = _float32(c)
        return builder.step(x, Linear(lambda x: x / divisor, 1 / c, column(0)))
    if kind == "Mul":
        return builder.step(x, Linear.of(scale=c))
    sign = -1 if kind == "Sub" else 1
    return builder.step(x, Linear.of(sign, c) if swapped else Linear.of(1, sign * c))


def _batch_norm(reader: Reader, node: NodeProto, x: View, *vectors: NDArray[Any]) -> View:
    options = attributes(node)
    require(not options.get("training_mode"), "it is in training mode. Call eval() before export")
    x, columns = reader.columns(x, *(v.reshape(-1, *[1] * (x.index.ndim - 1)) for v in vectors))
    weight, bias, mean, variance = _float32(*columns)
    variance = variance + np.float32(options.get("epsilon", 1e-5))
    require((variance > 0).all(), "a variance is not positive")
    # In onnxruntime's order, which decides the last bit.
    scale = 1 / np.sqrt(variance) * weight
    shift = bias - mean * scale
    return reader.builder.step(x, Linear(lambda x: x * scale + shift, column(scale), column(shift)))


def _bias(reader: Reader, y: View, bias: NDArray[Any] | None) -> View:
    if bias is None:
        return y
    y, (numbers,) = reader.columns(y, bias)
    return reader.builder.step(y, Linear.of(bias=numbers))


def _conv(reader: Reader, node: NodeProto, x: View, w: Any, bias: Any = None) -> View:
    op, options = reader.product(node), attributes(node)
    window = windows.read(options, x.index.shape[1:], w.shape[2:])
    op = replace(
        op,
        weights=op.weights.reshape(*w.shape[:2], *window.kernel),
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        groups=options.get("group", 1),
    )
    y = reader.builder.convolve(x, op)
    return _bias(reader, y, None if bias is None else bias.reshape(-1, *[1] * (w.ndim - 2)))


def _dense(reader: Reader, node: NodeProto, x: View, w: Any, bias: Any = None) -> View:
    options = attributes(node)
    require(w.ndim == 2 and not options.get("transA"), "it must multiply its input by one matrix")
    op = reader.product(node, transposed=not options.get("transB"))
    y = reader.builder.dense(x, replace(op, scale=op.scale * options.get("alpha", 1)))
    return _bias(reader, y, None if bias is None else bias * np.float32(options.get("beta", 1)))


def _quantizer(reader: Reader, node: NodeProto, x: View, *parameters: NDArray[Any]) -> View:
    x, columns = reader.columns(x, *parameters)
    return reader.quantize(node, x, quantizers.quantizer(node.op_type, attributes(node), *columns))


def _multithreshold(reader: Reader, node: NodeProto, x: View, levels: NDArray[Any]) -> View:
    options, rank = attributes(node), x.index.ndim
    layout = options.get("data_layout") or {2: "NWC"}.get(rank, "NC")
    after = rank - (layout.index("C") if "C" in layout else 1)
    x, (rows,) = reader.columns(x, np.arange(len(levels)).reshape(-1, *[1] * after))
    scale, bias = options.get("out_scale", 1.0), options.get("out_bias", 0.0)
    step = quantizers.multithreshold(levels[rows.ravel().astype(int)], scale, bias)
    return reader.quantize(node, x, step)


def _clip(reader: Reader, node: NodeProto, x: View, low: Any = None, high: Any = None) -> View:
    options = attributes(node)
    low = options.get("min", -np.inf) if low is None else low.item()
    high = options.get("max", np.inf) if high is None else high.item()
    return reader.builder.step(x, Clip.of(low, high))


def _rectifier(reader: Reader, node: NodeProto, x: View, slope: Any = None) -> View:
    slope = np.float32(attributes(node).get("alpha", 0.01)) if slope is None else slope
    x, (slopes,) = reader.columns(x, slope)
    return reader.builder.step(x, Rectifier.of(slopes))


def _sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def _softmax(reader: Reader, node: NodeProto, x: View) -> View:
    axis = attributes(node).get("axis", -1 if reader.network.opset >= 13 else 1)
    require(axis in (-1, x.index.ndim) and x.activation == "none", f"a softmax {_AT_THE_END}")
    return replace(x, activation="softmax" if node.op_type == "Softmax" else "log_softmax")


def _reshape(reader: Reader, node: NodeProto, x: View, *_: Any) -> View:
    shape = reader.tensors[node.output[0]].shape
    require(
        shape[:1] == (reader.network.batch,),
        f"its result has shape {shape}. Keep the batch axis first, as in x.view(x.size(0), -1)",
    )
    return x if shape[1:] == x.index.shape else x.arranged(x.index.reshape(shape[1:]))


def _transpose(reader: Reader, node: NodeProto, x: View) -> View:
    first, *order = attributes(node).get("perm", [-1])
    require(first == 0, "it moves the batch axis. Keep that first")
    return x.arranged(x.index.transpose([axis - 1 for axis in order]))


def _cast(reader: Reader, node: NodeProto, x: View) -> View:
    require(attributes(node)["to"] == TensorProto.FLOAT, "tensors must stay float32")
    return x


def _window(describe: Callable[..., View]) -> Callable[..., View]:
    return lambda reader, node, *operands: describe(reader.builder, attributes(node), *operands)


_ARITHMETIC = ("Add", "Sub", "Mul", "Div")

HANDLERS: dict[str, Callable[..., View]] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Quant", "IntQuant", "BipolarQuant", "Trunc"), _quantizer),
    **dict.fromkeys(("Gemm", "MatMul"), _dense),
    **dict.fromkeys(("PRelu", "LeakyRelu"), _rectifier),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(weights.RESHAPES, _reshape),
    **{op_type: _window(describe) for op_type, describe in windows.HANDLERS.items()},
    "MultiThreshold": _multithreshold,
    "Conv": _conv,
    "BatchNormalization": _batch_norm,
    "Neg": lambda reader, node, x: reader.builder.linear(x, scale=-1),
    "Relu": lambda reader, node, x: reader.builder.step(x, Clip.of(0)),
    "Clip": _clip,
    "Sigmoid": lambda reader, node, x: reader.builder.step(x, Curve(_sigmoid)),
    "Tanh": lambda reader, node, x: reader.builder.step(x, Curve(np.tanh)),
    "Transpose": _transpose,
    "Cast": _cast,
}
SUPPORTED = (*HANDLERS, "TopK", "ArgMax")
