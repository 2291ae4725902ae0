"""Adding nodes and constants to an ONNX graph."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from bitmill.model import BIPOLAR, INPUT, TERNARY, Encoding
from bitmill.qonnx.file import DOMAIN, QUANTIZERS


class Tensor(NamedTuple):
    name: str
    dtype: type = np.float32


def per_channel(vector: ArrayLike) -> NDArray[Any]:
    return np.reshape(vector, (1, -1, 1, 1))


class Writer:
    """Collects nodes, whose names start with `prefix`. Tensors are batches of one sample."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.prefix = INPUT

    def constant(self, values: ArrayLike, dtype: type) -> Tensor:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return Tensor(name, dtype)

    def node(self, op_type: str, x: Tensor, *others: Any, **attributes: Any) -> Tensor:
        """Add a node on `x`. Operands that are not tensors become constants of x's type."""
        inputs = [y if isinstance(y, Tensor) else self.constant(y, x.dtype) for y in (x, *others)]
        name = f"{self.prefix}/{op_type}_{len(self.nodes)}"
        domain = DOMAIN if op_type in QUANTIZERS else None
        names = [tensor.name for tensor in inputs]
        self.nodes.append(
            helper.make_node(op_type, names, [name], name, domain=domain, **attributes)
        )
        return Tensor(name, x.dtype)

    def cast(self, x: Tensor, dtype: type) -> Tensor:
        if x.dtype is dtype:
            return x
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return Tensor(self.node("Cast", x, to=to).name, dtype)

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.node("Reshape", x, self.constant((1, *shape), np.int64))

    def clip(self, x: Tensor, low: int, high: int) -> Tensor:
        return self.node("Clip", x, low, high)

    def shift(self, x: Tensor, bits: ArrayLike) -> Tensor:
        return self.node("Floor", self.node("Mul", x, np.ldexp(1.0, -np.array(bits, int))))

    def quant(self, x: Tensor, encoding: Encoding) -> Tensor:
        if encoding == BIPOLAR:
            return self.node("BipolarQuant", x, 1)
        signed = encoding.low < 0 and encoding.step == 1 and encoding.bits > 1
        zero = 0 if signed else -encoding.low / encoding.step
        options = {"signed": int(signed), "narrow": int(encoding == TERNARY)}
        return self.node(
            "Quant", x, encoding.step, zero, encoding.bits, rounding_mode="ROUND", **options
        )

    def count(self, x: Tensor, levels: ArrayLike, encoding: Encoding) -> Tensor:
        """Return the value of `encoding` whose code is the number of levels that x reaches."""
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

    def gather(self, x: Tensor, indices: ArrayLike, axis: int) -> Tensor:
        return self.node("Gather", x, self.constant(indices, np.int64), axis=axis)
