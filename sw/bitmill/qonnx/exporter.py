"""Writing an integer model as a QONNX file that computes the same integers, held in floats."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.infer_shapes import InferShapes

from bitmill import files
from bitmill.arguments import checked
from bitmill.model import (
    BIPOLAR,
    INPUT,
    TERNARY,
    WIDE,
    Add,
    Affine,
    Conv,
    Encoding,
    Flatten,
    Input,
    MaxPool,
    Model,
    Op,
    Output,
    SumPool,
    TensorType,
    Ternarize,
    Threshold,
    unsigned,
)
from bitmill.qonnx import origin
from bitmill.qonnx.file import DOMAIN, PRODUCER, QUANTIZERS, parse

_EXACT_SUM = 2**24 - 2**16
"""Sums that float32 holds exactly, less room for the largest single product."""
_OPSET, _IR_VERSION = 13, 8


class _Tensor(NamedTuple):
    name: str
    dtype: type = np.float32


@checked
def export(model: Model, path: str | Path) -> None:
    """Write a file, for batches of one, that qonnx's executor runs to the model's own outputs."""
    writer = _Writer()
    stored = {INPUT: writer.input(model.input)}
    for layer in model.layers:
        writer.prefix, x = layer.name, stored[layer.source]
        for op, given in zip(layer.ops, layer.stage_types(model.types), strict=False):
            x = writer.op(op, x, given, stored)
        stored[layer.name] = writer.cast(x, np.float32)
    outputs = [
        _declare(
            writer.output(y, stored[y.layer], f"output_{i}" if i else "output"), y.source_shape
        )
        for i, y in enumerate(model.outputs)
    ]
    source = _declare(INPUT, model.input.source_shape)
    graph = helper.make_graph(writer.nodes, "bitmill", [source], outputs, writer.constants)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(DOMAIN, 1)]
    proto = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name=PRODUCER
    )
    shaped = ModelWrapper(proto).transform(InferShapes(), make_deepcopy=False, cleanup=False)
    helper.set_model_props(shaped.model, origin.metadata(model, parse(shaped.model, path)))
    files.write(path, shaped.model.SerializeToString())


def _declare(name: str, shape: tuple[int, ...]) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, *shape))


def _channels(vector: ArrayLike) -> NDArray[Any]:
    return np.reshape(vector, (1, -1, 1, 1))


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.prefix = INPUT

    def constant(self, values: ArrayLike, dtype: type) -> _Tensor:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return _Tensor(name, dtype)

    def node(self, op_type: str, x: _Tensor, *others: Any, **attributes: Any) -> _Tensor:
        """A node on `x`. Operands that are not tensors become constants of x's type."""
        inputs = [y if isinstance(y, _Tensor) else self.constant(y, x.dtype) for y in (x, *others)]
        name = f"{self.prefix}/{op_type}_{len(self.nodes)}"
        domain = DOMAIN if op_type in QUANTIZERS else None
        names = [tensor.name for tensor in inputs]
        self.nodes.append(
            helper.make_node(op_type, names, [name], name, domain=domain, **attributes)
        )
        return _Tensor(name, x.dtype)

    def cast(self, x: _Tensor, dtype: type) -> _Tensor:
        if x.dtype is dtype:
            return x
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return _Tensor(self.node("Cast", x, to=to).name, dtype)

    def reshape(self, x: _Tensor, shape: tuple[int, ...]) -> _Tensor:
        return self.node("Reshape", x, self.constant((1, *shape), np.int64))

    def clip(self, x: _Tensor, low: int, high: int) -> _Tensor:
        return self.node("Clip", x, low, high)

    def shift(self, x: _Tensor, bits: ArrayLike) -> _Tensor:
        return self.node("Floor", self.node("Mul", x, np.ldexp(1.0, -np.array(bits, int))))

    def quant(self, x: _Tensor, encoding: Encoding) -> _Tensor:
        if encoding == BIPOLAR:
            return self.node("BipolarQuant", x, 1)
        signed = encoding.low < 0 and encoding.step == 1 and encoding.bits > 1
        zero = 0 if signed else -encoding.low / encoding.step
        options = {"signed": int(signed), "narrow": int(encoding == TERNARY)}
        return self.node(
            "Quant", x, encoding.step, zero, encoding.bits, rounding_mode="ROUND", **options
        )

    def count(self, x: _Tensor, levels: ArrayLike, encoding: Encoding) -> _Tensor:
        """The value of `encoding` whose code is the number of levels that x reaches."""
        name = f"INT{encoding.bits + (encoding.step == 2)}"
        name = f"UINT{encoding.bits}" if encoding.low == 0 else name
        return self.node(
            "MultiThreshold",
            x,
            levels,
            out_dtype={BIPOLAR: "BIPOLAR", TERNARY: "TERNARY"}.get(encoding, name),
            out_scale=float(encoding.step),
            out_bias=float(encoding.low),
            data_layout="NCHW",
        )

    def input(self, edge: Input) -> _Tensor:
        x, rank = _Tensor(INPUT), len(edge.source_shape)
        if edge.channels_last:
            x = self.node("Transpose", x, perm=[0, rank, *range(1, rank)])
        if edge.channels_last or edge.shape != edge.source_shape:
            x = self.reshape(x, edge.shape)
        if edge.levels is not None:
            return self.count(x, edge.levels, edge.encoding)
        assert edge.multiplier is not None
        x = self.node("Mul", x, _channels(edge.multiplier))
        # This one encoding needs a zero point, which would move the ties.
        return self.quant(self.node("Round", x) if edge.encoding.high == 0 else x, edge.encoding)

    def output(self, edge: Output, x: _Tensor, name: str) -> str:
        self.prefix = name
        y = self.node("Add", self.node("Mul", x, _channels(edge.scale)), _channels(edge.bias))
        if edge.channels_last:
            y = self.node("Transpose", y, perm=[0, 2, 3, 1])
        y = self.reshape(y, edge.source_shape)
        if edge.activation != "none":
            self.node("Softmax" if edge.activation == "softmax" else "LogSoftmax", y, axis=-1)
        self.nodes[-1].output[0] = name
        return name

    def op(self, op: Op, x: _Tensor, given: TensorType, stored: dict[str, _Tensor]) -> _Tensor:
        match op:
            case Conv():
                options = {"dilations": op.dilation, "group": op.groups}
                return self.sum(x, given, op, op.weights.values(), op.weights.encoding, options)
            case SumPool():
                ones = np.ones((given.channels, 1, *op.kernel), np.int16)
                return self.sum(x, given, op, ones, unsigned(1), {"group": given.channels})
            case Flatten():
                return self.reshape(x, (given.size, 1, 1))
            case Affine():
                return self.affine(x, op)
            case Add():
                return self.clip(self.node("Add", x, stored[op.other]), op.low, op.high)
            case Threshold():
                return self.cast(self.threshold(x, given, op), np.float32)
            case Ternarize():
                return self.ternarize(x, op)
            case MaxPool():
                return self.max_pool(x, op)
        raise NotImplementedError(type(op).__name__)

    def sum(
        self,
        x: _Tensor,
        given: TensorType,
        op: Conv | SumPool,
        weights: NDArray[np.int16],
        encoding: Encoding,
        options: dict[str, Any],
    ) -> _Tensor:
        """A convolution, in as many parts as float32 needs to sum each exactly."""
        options |= {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.padding}
        magnitudes, largest = np.abs(weights).reshape(len(weights), -1), max(-given.low, given.high)
        if magnitudes.sum(axis=1, dtype=np.int64).max() * largest < _EXACT_SUM:
            quantized = self.quant(self.constant(weights, np.float32), encoding)
            return self.node("Conv", x, quantized, **options)
        running = magnitudes.cumsum(axis=1, dtype=np.int64)
        part = (running * largest // _EXACT_SUM).reshape(weights.shape)
        total, *others = (
            self.cast(self.node("Conv", x, weights * (part == number), **options), np.float64)
            for number in range(part.max() + 1)
        )
        for other in others:
            total = self.node("Add", total, other)
        return total

    def affine(self, x: _Tensor, op: Affine) -> _Tensor:
        t = self.node("Add", self.cast(x, np.float64), _channels(op.offset))
        t = self.shift(t, _channels(op.pre_shift))
        above = self.node("Mul", self.clip(t, 0, WIDE.high), _channels(op.positive))
        below = self.node("Mul", self.clip(t, WIDE.low, 0), _channels(op.negative))
        y = self.node("Add", self.node("Add", above, below), _channels(op.bias) + op.half)
        return self.cast(self.clip(self.shift(y, op.shift), op.low, op.high), np.float32)

    def threshold(self, x: _Tensor, given: TensorType, op: Threshold) -> _Tensor:
        never = max(-given.low, given.high) + 1
        levels, base = op.levels.astype(np.int64).clip(-never, never), op.base.astype(int)[:, None]
        rising, falling = op.steps > 0, op.steps < 0
        falls = falling.any(axis=1, keepdims=True)
        if (falls & rising).any():
            up, down = (
                self.count(x, np.where(m, levels, never), unsigned(8)) for m in (rising, falling)
            )
            code = self.node("Add", self.node("Sub", up, down), _channels(base))
            return self.node("Add", self.node("Mul", code, op.encoding.step), op.encoding.low)
        # A falling channel rises in -x: it is above a step while -x >= 1 - level.
        if falls.any():
            x = self.node("Mul", x, _channels(np.where(falls, -1, 1)))
        rungs = np.arange(op.encoding.count - 1)
        always = np.where(rungs < base - falling.sum(axis=1, keepdims=True), -never, never)
        steps = np.where(op.steps == 0, never, np.where(falls, 1 - levels, levels))
        return self.count(x, np.sort(np.hstack([always, steps]))[:, : len(rungs)], op.encoding)

    def ternarize(self, x: _Tensor, op: Ternarize) -> _Tensor:
        x = self.cast(x, np.float64)
        size = self.node("Abs", x)
        total = self.node("ReduceSum", size, self.constant((1, 2, 3), np.int64))
        delta = self.shift(self.node("Mul", total, op.multiplier), op.shift)
        beyond = self.clip(self.node("Sub", size, delta), 0, 1)
        return self.cast(self.node("Mul", beyond, self.clip(x, -1, 1)), np.float32)

    def max_pool(self, x: _Tensor, op: MaxPool) -> _Tensor:
        options = {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.padding}
        if op.minimum is None:
            return self.node("MaxPool", x, **options)
        sign = _channels(np.where(op.minimum, -1, 1))
        return self.node("Mul", self.node("MaxPool", self.node("Mul", x, sign), **options), sign)
